"""A model and one peer's data, as a function from a flat vector to a gradient and to scores."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dasgd_node.data.batches import Batch, Samples
from dasgd_node.data.seeds import derive, seed_torch
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import blaming
from dasgd_node.models.weights import saved_names
from dasgd_node.objective.batchnorm import enter_training
from dasgd_node.objective.losses import Measure
from dasgd_node.objective.preparation import Pass, PreparedModel, Setting
from dasgd_node.objective.steps import Step
from dasgd_node.topology.settings import Training

CALIBRATION_BATCHES, FINAL_CALIBRATION_BATCHES = 4, 16


class Learner:
    """Owns the model, which `passes` prepare in place, and the latest batch."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        measures: Mapping[str, Measure],
        spec: DataSpec,
        training: Training,
        device: torch.device,
        passes: Sequence[Pass],
        seed: int,
        step: Step | None = None,
    ) -> None:
        # How much this peer's gradient counts in the network's average.
        self.weight = 1.0
        # The labels that count, for each row of the latest batch.
        self.labels_a_row = 1.0
        self.samples, self.spec = samples, spec
        self.model = PreparedModel(model, measures, device, step)
        setting = Setting(samples, spec, training, seed)
        for prepare in passes:
            prepare(self.model, setting)
        self.flat, self.norms = self.model.flat, self.model.norms
        self.running_statistics = self.model.running_statistics
        self._l2, self._seed = training.l2, seed
        self._exact_gradients = spec.batch_size is None
        self._batches: tuple[int, list[Batch]] = (-1, [])

    @property
    def precision(self) -> torch.dtype:
        return torch.bfloat16 if self.model.bfloat16 else self.model.dtype

    def gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor]:
        """This peer's weighted gradient, its loss and its weighted BatchNorm moments."""
        key = 0 if self._exact_gradients else iteration
        if self._batches[0] != key:
            batches = self.samples.training(iteration)
            self._batches = key, [self.model.placed(batch) for batch in batches]
        batches = self._batches[1]
        self.flat.write(x)
        # Both gradients of an iteration must see the same dropout masks.
        seed_torch(derive(self._seed, "model", key), self.model.device)
        gradient, loss = self._mean_gradient(batches)
        if self._l2:
            gradient.add_(x, alpha=self._l2)
            loss += self._l2 / 2 * torch.dot(x, x).item()
        moments = self.norms.moments()
        if self.weight != 1:
            gradient, moments = gradient.mul_(self.weight), moments * self.weight
        return gradient, loss, moments

    @torch.no_grad()
    def evaluate(
        self, x: Tensor, batches: Iterable[Batch], final: bool = False
    ) -> tuple[int, dict[str, float]]:
        """The number of samples, or of labels that count, and each score's mean over them.

        A final score uses full precision.
        """
        self.flat.write(x)
        self.model.enter_scoring()
        counts: dict[str, int] = defaultdict(int)
        sums: dict[str, float] = defaultdict(float)
        with blaming("cannot evaluate the model"):
            for batch in batches:
                count, scores = self._scores(self.model.bfloat16 and not final, batch)
                for name, score in scores.items():
                    counts[name] += count
                    sums[name] += score * count
        enter_training(self.model.module)
        return counts["loss"], {name: total / counts[name] for name, total in sums.items()}

    @torch.no_grad()
    def calibrate(self, x: Tensor, iteration: int, final: bool = False) -> None:
        """Measure BatchNorm's statistics at x. A final measure uses full precision."""
        self.flat.write(x)
        count = FINAL_CALIBRATION_BATCHES if final else CALIBRATION_BATCHES
        batches = (batch for t in range(count) for batch in self.samples.training(iteration + t))
        bfloat16 = self.model.bfloat16 and not final
        self.norms.measure(self.model.output(self.model.placed(b), bfloat16) for b in batches)

    @contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Undo whatever happens to the model's buffers meanwhile."""
        # An expanded buffer cannot be written to, by the model or here.
        kept = {n: b.clone() for n, b in self.model.module.named_buffers() if 0 not in b.stride()}
        try:
            yield
        finally:
            for name, buffer in self.model.module.named_buffers():
                if name in kept and kept[name].shape == buffer.shape:
                    buffer.detach().copy_(kept[name])

    def state_dict(self, x: Tensor) -> dict[str, Tensor]:
        """The model at x, under the keys that it has without wrappers, each parameter once."""
        self.flat.write(x)
        tensors = self.model.module.state_dict(keep_vars=True)
        folded = self.model.rescaling.folded() if self.model.rescaling else {}
        return {
            name: folded.get(tensors[key], tensors[key])
            .detach()
            .to("cpu", self.model.saved_widths.get(key))
            .clone(memory_format=torch.contiguous_format)
            for key, name in saved_names(self.model.module).items()
        }

    def _mean_gradient(self, batches: list[Batch]) -> tuple[Tensor, float]:
        """The gradient and the loss over all the batches' labels.

        Where samples hold different numbers of labels, the gradient is scaled by these batches'
        number over the usual one. The peers' average then weighs every label alike.
        """
        usual = self.spec.labels_a_sample
        if len(batches) == 1 and not usual:
            return self._backward(batches[0], 1.0)
        counts = list(map(self.model.count, batches))
        gradient, loss = self.flat.read().zero_(), 0.0
        for batch, count in zip(batches, counts, strict=True):
            # A mean over no labels is not a number.
            if count:
                more, part = self._backward(batch, count / sum(counts))
                gradient, loss = gradient.add_(more), loss + part
        if usual:
            self.labels_a_row = sum(counts) / sum(len(batch.rows) for batch in batches)
            gradient.mul_(self.labels_a_row / usual)
        return gradient, loss

    def _backward(self, batch: Batch, share: float) -> tuple[Tensor, float]:
        with blaming("cannot compute a gradient"):
            gradient, loss = self.model.gradient(batch, share, self.model.bfloat16)
        if not math.isfinite(loss) and not self.model.private:
            batch.require_finite()
        return gradient, loss

    def _scores(self, bfloat16: bool, batch: Batch) -> tuple[int, dict[str, float]]:
        model, batch = self.model, self.model.placed(batch)
        if not (count := model.count(batch)):
            return 0, {}
        output, found = model.scores(batch, bfloat16)
        found |= {name: measure(output, batch.target) for name, measure in model.measures.items()}
        scores = {name: float(value) for name, value in found.items()}
        if not math.isfinite(scores["loss"]) and not model.private:
            batch.require_finite()
        return count, scores
