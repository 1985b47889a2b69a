"""A model and one peer's data, as a function from a flat vector to a gradient and to scores."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from dasgd_node.collectives.codecs import LARGEST_NORM
from dasgd_node.data.batches import Batch, Samples, Splitter, in_chunks
from dasgd_node.data.card import COX, RECONSTRUCTION
from dasgd_node.data.seeds import derive, seed_torch
from dasgd_node.data.source import Arrays
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import blaming
from dasgd_node.models.devices import has_narrow_layers
from dasgd_node.models.weights import saved_names
from dasgd_node.objective.batchnorm import enter_training
from dasgd_node.objective.flat import digest
from dasgd_node.objective.losses import Gathered, Measure, users_metrics
from dasgd_node.objective.preparation import Pass, PreparedModel, Setting, made_up
from dasgd_node.objective.steps import Step
from dasgd_node.objective.tracing import Fingerprint
from dasgd_node.topology.settings import LOSSES, Training

CALIBRATION_BATCHES, FINAL_CALIBRATION_BATCHES = 4, 16
# The final scores take up to this many rows at once, within this many multiplications and inputs.
MOST_SCORED_ROWS, MOST_SCORED_WORK = 4096, 2**25
# A fingerprint's rows, its tokens a row where true lengths are secret, and its most input values.
MADE_UP_ROWS, MADE_UP_TOKENS, MOST_MADE_UP = 8, 4, 2**28
# The weights are shaken this far for it, so that a layer that starts at zero hides nothing.
SHAKE = 0.01
# The relative error of outputs: on a CPU, with a GPU's shortened products, and at 16 bits.
CPU_ERROR, GPU_ERROR, NARROW_ERROR = 1e-3, 2e-2, 1e-1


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
        self.metrics = users_metrics(self.model.measures, spec.scored_as)
        inputs = sum(leaf.numel() for leaf in setting.few_rows.leaves if isinstance(leaf, Tensor))
        work = int(setting.multiplications_a_sample) + inputs + 1
        # Another loss may depend on the batch, and tokens on the longest row.
        plain = spec.loss in (*LOSSES, COX, RECONSTRUCTION) and all(
            t.is_floating_point() for t in _inputs(setting.few_rows)
        )
        self._rows_scored = min(MOST_SCORED_WORK // work, MOST_SCORED_ROWS) if plain else 0
        self._l2, self._seed = training.l2, seed
        self._exact_gradients = spec.batch_size is None
        self._batches: tuple[int, list[Batch]] = (-1, [])
        # BatchNorm has no statistics of one row.
        fewest = 2 if self.running_statistics.widths else 1
        self._training_parts, self._scoring_parts = Splitter(fewest), Splitter()
        self._unsaved_at_start = self._unsaved_state()
        self._untouched: dict[str, Fingerprint | None] = {}
        if self.model.private:
            x = self.flat.read()
            self._untouched[self._digest(x)] = self.fingerprint(x)

    @property
    def precision(self) -> torch.dtype:
        return torch.bfloat16 if self.model.bfloat16 else self.model.dtype

    def gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor]:
        """This peer's weighted gradient, its loss and its weighted BatchNorm moments."""
        return self._gradient(x, iteration)[:3]

    def sound_gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor]:
        """The same, but the loss is NaN if x, the gradient or the moments may not be sent."""
        gradient, loss, moments, sound = self._gradient(x, iteration)
        return gradient, loss if sound else math.nan, moments

    @torch.no_grad()
    def evaluate(
        self,
        x: Tensor,
        batches: Iterable[Batch],
        final: bool = False,
        watch: Callable[[Any, Batch], None] = lambda output, batch: None,
    ) -> tuple[int, dict[str, float]]:
        """The number of samples, or of labels that count, and each score's mean over them.

        A final score uses full precision. `watch` is shown each output with its batch.
        """
        self.flat.write(x)
        self.model.enter_scoring()
        counts: dict[str, int] = defaultdict(int)
        sums: dict[str, float] = defaultdict(float)
        scored = partial(self._scores, self.model.bfloat16 and not final)
        parts = (part for batch in batches for part in self._scoring_parts.run(scored, batch))
        metrics = Gathered({name: self.model.measures[name] for name in self.metrics})
        with blaming("cannot evaluate the model"):
            for part, output, count, scores in filter(None, parts):
                watch(output, part)
                metrics.add(output, part.target, len(part.rows), count)
                for name, score in scores.items():
                    counts[name] += count
                    sums[name] += score * count
            means = {name: total / counts[name] for name, total in sums.items()} | metrics.means()
        enter_training(self.model.module)
        return counts["loss"], means

    def final_test(self) -> Iterator[Batch]:
        """All test samples, in larger batches where a row is little work."""
        usual = self.samples.batch_size
        self.samples.resize(max(usual, self._rows_scored))
        batches = self.samples.test()
        self.samples.resize(usual)
        return batches

    @torch.no_grad()
    def calibrate(self, x: Tensor, iteration: int, final: bool = False) -> None:
        """Measure BatchNorm's statistics at x. A final measure uses full precision."""
        self.flat.write(x)
        count = FINAL_CALIBRATION_BATCHES if final else CALIBRATION_BATCHES
        batches = (batch for t in range(count) for batch in self.samples.training(iteration + t))
        bfloat16 = self.model.bfloat16 and not final

        def passed(batch: Batch) -> None:
            self.model.output(self.model.placed(batch), bfloat16)

        self.norms.measure(_ for b in batches for _ in self._training_parts.run(passed, b))

    def fingerprint(self, x: Tensor) -> Fingerprint | None:
        """None if the outputs are random, or rest on something that no checkpoint holds."""
        if self._template is None or self._unsaved_state() != self._unsaved_at_start:
            return None
        shapes = [list(leaf.shape) for leaf in self._template.leaves]
        first, second = (self._fingerprint(x, shapes, seed) for seed in (0, 1))
        return first if first and second and first.matches(second) else None

    def fingerprint_to_tell(self, x: Tensor) -> Fingerprint | None:
        """Under privacy, only one that was taken before the model saw any row may leave."""
        return self._untouched.get(self._digest(x)) if self.model.private else self.fingerprint(x)

    def contradicts(self, x: Tensor, theirs: Fingerprint) -> bool:
        """Whether this model answers otherwise than the one that gave a fingerprint at x."""
        own = self._fingerprint(x, theirs.shapes, 0)
        return own is not None and not own.matches(theirs)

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

    def _gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor, bool]:
        key = 0 if self._exact_gradients else iteration
        if self._batches[0] != key:
            batches = self.samples.training(iteration)
            self._batches = key, [self.model.placed(batch) for batch in batches]
        batches = self._batches[1]
        self.flat.write(x)
        # Both gradients of an iteration must see the same dropout masks.
        seed_torch(derive(self._seed, "model", key), self.model.device)
        gradient, loss = self._mean_gradient(batches, key)
        if self._l2:
            gradient.add_(x, alpha=self._l2)
        moments = self.norms.moments()
        if self.weight != 1:
            gradient, moments = gradient.mul_(self.weight), moments * self.weight
        # The one point of an iteration at which the host waits for a GPU's work.
        read = [loss, *(torch.dot(vector, vector) for vector in (x, gradient, moments))]
        value, *squares = torch.stack(read).tolist()
        if not math.isfinite(value) and not self.model.private:
            for batch in batches:
                batch.require_finite()
        value += self._l2 / 2 * squares[0] if self._l2 else 0
        return gradient, value, moments, all(square < LARGEST_NORM**2 for square in squares)

    def _mean_gradient(self, batches: list[Batch], key: int) -> tuple[Tensor, Tensor]:
        """The gradient and the loss over all the batches' labels.

        Where samples hold different numbers of labels, the gradient is scaled by these batches'
        number over the usual one. The peers' average then weighs every label alike.
        """
        model, usual = self.model, self.spec.labels_a_sample
        # One whole batch of plain samples needs no counting.
        total = sum(map(model.count, batches)) if usual or len(batches) > 1 else None

        def backward(part: Batch) -> tuple[Tensor, Tensor]:
            share = 1.0
            if not any(part is batch for batch in batches):
                part = model.placed(part)
                seed_torch(derive(self._seed, "part", key, int(part.rows[0])), model.device)
            if total is not None or part is not batches[0]:
                share = model.count(part) / max(total or model.count(batches[0]), 1)
            if not share and model.step:
                # A mean over no labels is not a number.
                return (zeros := self.flat.read().zero_()), zeros.new_zeros(())
            return model.queued_gradient(part, share, model.bfloat16)

        parts = (part for batch in batches for part in self._training_parts.run(backward, batch))
        with blaming("cannot compute a gradient"):
            gradient, loss = next(parts)
            for more, part in parts:
                gradient, loss = gradient.add_(more), loss + part
        if usual:
            self.labels_a_row = (total or 0) / sum(len(batch.rows) for batch in batches)
            gradient.mul_(self.labels_a_row / usual)
        return gradient, loss

    @cached_property
    def _template(self) -> Batch | None:
        """A made-up batch whose shapes may be told to the other peers."""
        examples = self.samples.examples
        rows = np.arange(min(len(examples), MADE_UP_ROWS, self.spec.batch_size or MADE_UP_ROWS))
        batch = made_up(next(in_chunks(examples, rows, len(rows))))
        batch = batch if self.model.step else replace(batch, target=None)
        if not batch.is_plain:
            return None
        stacked = getattr(examples, "collate", None) is default_collate
        if not self.model.private or stacked or isinstance(examples, Arrays):
            return batch
        # Padding would tell a person's length.
        if any(leaf.ndim > 1 and leaf.is_floating_point() for leaf in batch.leaves):
            fixed = [list(leaf.shape[1:]) for leaf in batch.leaves] == [self.spec.shape]
            return batch if fixed else None
        return batch.mapped(lambda t: t.new_ones([len(rows), *[MADE_UP_TOKENS] * (t.ndim - 1)]))

    @torch.no_grad()
    def _fingerprint(self, x: Tensor, shapes: list[list[int]], seed: int) -> Fingerprint | None:
        model, template, sizes = self.model, self._template, iter(shapes)
        if template is None or len(shapes) != len(template.leaves):
            return None
        if sum(map(math.prod, shapes)) > MOST_MADE_UP:
            return None
        shake = torch.rand(len(x), generator=torch.Generator().manual_seed(0)).to(x)
        self.flat.write(shake.sub_(0.5).mul_(2 * SHAKE).add_(x))
        error = CPU_ERROR if model.device.type == "cpu" else GPU_ERROR
        error = NARROW_ERROR if has_narrow_layers(model.module) else error
        seed_torch(seed, model.device)
        model.enter_scoring()
        try:
            batch = model.placed(made_up(template.mapped(lambda t: t.new_empty(next(sizes)))))
            with self.buffers_kept():
                output = model.output(batch) if model.step else batch.through(model.module)
            return Fingerprint.of(shapes, output, error)
        except Exception:
            # Not every model takes made-up values.
            return None
        finally:
            enter_training(model.module)
            self.flat.write(x)

    def _digest(self, x: Tensor) -> str:
        return digest([x, *(buffer.detach() for buffer in self.flat.buffers().values())])

    def _unsaved_state(self) -> str:
        """A digest of the numbers and buffers that the model keeps outside its state_dict."""
        module, saved = self.model.module, self.flat.buffers()
        numbers = [
            value
            for layer in module.modules()
            for value in vars(layer).values()
            if type(value) in (int, float)
        ]
        buffers = (b.detach().to_dense() for n, b in module.named_buffers() if n not in saved)
        return f"{numbers} {digest(buffers)}"

    def _scores(
        self, bfloat16: bool, batch: Batch
    ) -> tuple[Batch, Any, int, dict[str, float]] | None:
        model, batch = self.model, self.model.placed(batch)
        if not (count := model.count(batch)):
            return None
        output, found = model.scores(batch, bfloat16)
        for name, measure in model.measures.items():
            if name not in self.metrics:
                found[name] = measure(output, batch.target)
        scores = {name: float(value) for name, value in found.items()}
        if not math.isfinite(scores["loss"]) and not model.private:
            batch.require_finite()
        return batch, output, count, scores


def _inputs(batch: Batch) -> list[Tensor]:
    return [leaf for leaf in replace(batch, target=None).leaves if isinstance(leaf, Tensor)]
