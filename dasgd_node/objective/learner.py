"""A model and one peer's data, as a function from a flat vector to a gradient and to scores."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from dasgd_node.data.batches import Batch, Samples
from dasgd_node.data.seeds import derive, seed_torch
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import blaming
from dasgd_node.objective.batchnorm import (
    enter_training,
)
from dasgd_node.objective.losses import Measure
from dasgd_node.objective.preparation import Pass, PreparedModel, Setting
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
    ) -> None:
        # How much this peer's gradient counts in the network's average.
        self.weight = 1.0
        self.samples, self.spec = samples, spec
        self.model = PreparedModel(model, measures, device)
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
        total = sum(len(batch.rows) for batch in batches)
        gradient, loss = self._backward(batches[0], len(batches[0].rows) / total)
        for batch in batches[1:]:
            more, part = self._backward(batch, len(batch.rows) / total)
            gradient, loss = gradient.add_(more), loss + part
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
        """The number of samples and each measure's mean. A final score uses full precision."""
        self.flat.write(x)
        self.model.module.eval()
        count, sums = 0, dict.fromkeys(self.model.measures, 0.0)
        with blaming("cannot evaluate the model"):
            for batch in batches:
                batch = self.model.placed(batch)
                with self.model.isolated():
                    output = self.model.output(batch, self.model.bfloat16 and not final)
                count += len(batch.rows)
                for name, measure in self.model.measures.items():
                    sums[name] += float(measure(output, batch.target)) * len(batch.rows)
                if not math.isfinite(sums["loss"]) and not self.model.private:
                    batch.require_finite()
        enter_training(self.model.module)
        return count, {name: total / count for name, total in sums.items() if count}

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
        """The model at x, as plain PyTorch loads it."""
        self.flat.write(x)
        folded = self.model.rescaling.folded() if self.model.rescaling else {}
        return {
            name: folded.get(tensor, tensor)
            .detach()
            .to("cpu", self.model.saved_widths.get(name))
            .clone(memory_format=torch.contiguous_format)
            for name, tensor in self.model.module.state_dict(keep_vars=True).items()
        }

    def _backward(self, batch: Batch, share: float) -> tuple[Tensor, float]:
        with blaming("cannot compute a gradient"):
            gradient, loss = self.model.gradient(batch, share, self.model.bfloat16)
        if not math.isfinite(loss) and not self.model.private:
            batch.require_finite()
        return gradient, loss
