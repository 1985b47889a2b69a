"""A model and one peer's data, as a function from a flat vector to a gradient and to scores."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dasgd_node.data.batches import Batch
from dasgd_node.data.samples import Samples
from dasgd_node.data.seeds import derive, seed_torch
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import blaming
from dasgd_node.models.devices import has_native_bfloat16, narrow_tensors, widen
from dasgd_node.objective.batchnorm import (
    NetworkNorms,
    RunningStatistics,
    batch_norms,
    can_take_over,
    enter_training,
)
from dasgd_node.objective.flat import FlatModel
from dasgd_node.objective.losses import Measure, mse, with_classes_last
from dasgd_node.objective.rescaling import Rescaling
from dasgd_node.objective.tracing import examine, prefer_channels_last
from dasgd_node.topology.settings import Training

# Below this many multiplications a batch, converting to bfloat16 costs more than it saves.
BFLOAT16_WORK = 2e8
BFLOAT16_COSINE = 0.98
CALIBRATION_BATCHES, FINAL_CALIBRATION_BATCHES = 4, 16
# With this many multiplications for each sample and trained value, a step and its exchange cost
# little beside a gradient. Smaller batches then learn more in the same time.
HEAVY_WORK = 128
HEAVY_BATCH = 32


class Learner:
    """`plain` keeps the arithmetic as written: no bfloat16, shifted BatchNorm or rescaling."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        measures: Mapping[str, Measure],
        spec: DataSpec,
        training: Training,
        device: torch.device,
        plain: bool,
        seed: int,
    ) -> None:
        # How much this peer's gradient counts in the network's average.
        self.weight = 1.0
        # The time spent on gradients in all, and on the last one.
        self.seconds = self.last_seconds = 0.0
        self.samples = samples
        self._measures, self._l2, self._seed = measures, training.l2, seed
        self._narrow = narrow_tensors(model)
        self._device, self._dtype = device, widen(model, getattr(torch, training.dtype))
        self._model = model.to(device)
        self._exact_gradients = spec.batch_size is None
        self._batches: tuple[int, list[Batch]] = (-1, [])
        self._bfloat16 = False
        trial = samples.trial().to(device, self._dtype)
        trial.require_finite()
        with blaming("the model cannot take a batch"):
            prefer_channels_last(model, trial)
            anatomy = examine(model, trial)
        self.flat = FlatModel(model, anatomy.hidden)
        work = anatomy.multiplications / len(trial.rows)
        if training.batch_size == "auto" and not plain and work >= HEAVY_WORK * self.flat.size:
            samples.resize(min(samples.batch_size, HEAVY_BATCH))
            trial = samples.trial().to(device, self._dtype)
        self._rescaling: Rescaling | None = None
        if spec.loss == "cross_entropy" and anatomy.features_last:
            self._measures = with_classes_last(measures)
        # What the loss is divided by, so that gradients have the size they have at unit scale.
        self._loss_unit = 1.0
        if spec.target_mean and not plain:
            self._rescale(anatomy.output_layer, spec, trial)
        enter_training(model)
        like, live = self.flat.parameters[0].detach(), [n for n in batch_norms(model) if n.training]
        self.running_statistics = RunningStatistics(live, like)
        taken = [layer for layer in live if layer in anatomy.norms and can_take_over(layer)]
        self.norms = NetworkNorms(taken, like, shifted=not plain)
        for layer in [] if plain else taken:
            if (bias := anatomy.norms[layer]) is not None and bias.requires_grad:
                self._cancel(bias, layer)
        self._bfloat16 = (
            not plain
            and (training.precision, self._dtype) == ("auto", torch.float32)
            and not spec.target_mean
            and work * len(trial.rows) > BFLOAT16_WORK
            and has_native_bfloat16(device)
            and self._bfloat16_is_faithful(trial)
        )

    @property
    def precision(self) -> torch.dtype:
        return torch.bfloat16 if self._bfloat16 else self._dtype

    def gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor]:
        """This peer's weighted gradient, its loss and its weighted BatchNorm moments."""
        began, key = time.monotonic(), 0 if self._exact_gradients else iteration
        if self._batches[0] != key:
            batches = self.samples.training(iteration)
            self._batches = key, [batch.to(self._device, self._dtype) for batch in batches]
        batches = self._batches[1]
        self.flat.write(x)
        # Both gradients of an iteration must see the same dropout masks.
        seed_torch(derive(self._seed, "model", key), self._device)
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
        self.last_seconds = time.monotonic() - began
        self.seconds += self.last_seconds
        return gradient, loss, moments

    @torch.no_grad()
    def evaluate(
        self, x: Tensor, batches: Iterable[Batch], final: bool = False
    ) -> tuple[int, dict[str, float]]:
        """The number of samples and each measure's mean. A final score uses full precision."""
        self.flat.write(x)
        self._model.eval()
        count, sums = 0, dict.fromkeys(self._measures, 0.0)
        with blaming("cannot evaluate the model"):
            for batch in batches:
                batch = batch.to(self._device, self._dtype)
                output = self._output(batch, self._bfloat16 and not final)
                count += len(batch.rows)
                for name, measure in self._measures.items():
                    sums[name] += float(measure(output, batch.target)) * len(batch.rows)
                if not math.isfinite(sums["loss"]):
                    batch.require_finite()
        enter_training(self._model)
        return count, {name: total / count for name, total in sums.items() if count}

    @torch.no_grad()
    def calibrate(self, x: Tensor, iteration: int, final: bool = False) -> None:
        """Measure BatchNorm's statistics at x. A final measure uses full precision."""
        self.flat.write(x)
        count = FINAL_CALIBRATION_BATCHES if final else CALIBRATION_BATCHES
        batches = (batch for t in range(count) for batch in self.samples.training(iteration + t))
        bfloat16 = self._bfloat16 and not final
        self.norms.measure(self._output(b.to(self._device, self._dtype), bfloat16) for b in batches)

    @contextmanager
    def buffers_kept(self) -> Iterator[None]:
        """Undo whatever happens to the model's buffers meanwhile."""
        # An expanded buffer cannot be written to, by the model or here.
        kept = {n: b.clone() for n, b in self._model.named_buffers() if 0 not in b.stride()}
        try:
            yield
        finally:
            for name, buffer in self._model.named_buffers():
                if name in kept and kept[name].shape == buffer.shape:
                    buffer.detach().copy_(kept[name])

    def state_dict(self, x: Tensor) -> dict[str, Tensor]:
        """The model at x, as plain PyTorch loads it."""
        self.flat.write(x)
        folded = self._rescaling.folded() if self._rescaling else {}
        return {
            name: folded.get(tensor, tensor)
            .detach()
            .to("cpu", self._narrow.get(name))
            .clone(memory_format=torch.contiguous_format)
            for name, tensor in self._model.state_dict(keep_vars=True).items()
        }

    def _output(self, batch: Batch, bfloat16: bool) -> Any:
        if bfloat16:
            with torch.autocast(self._device.type, torch.bfloat16):
                output = batch.through(self._model)
            return output.float() if isinstance(output, Tensor) else output
        output = batch.through(self._model)
        return self._rescaling.restored(output) if self._rescaling else output

    def _backward(self, batch: Batch, share: float) -> tuple[Tensor, float]:
        factor = share / self._loss_unit
        with blaming("cannot compute a gradient"):
            loss = self._measures["loss"](self._output(batch, self._bfloat16), batch.target)
            gradient = self.flat.gradient(loss if factor == 1 else loss * factor)
        if not math.isfinite(value := loss.item()):
            batch.require_finite()
        return gradient, value * share

    @torch.no_grad()
    def _cancel(self, bias: nn.Parameter, norm: Any) -> None:
        """Hold at zero a bias that BatchNorm subtracts again.

        Its gradient is rounding noise, which Adam's scaling turns into full steps. It would
        wander until it swamped the signal in bfloat16 and outran the running mean.
        """
        norm.running_mean -= bias
        self.flat.hold(bias.zero_())

    @torch.no_grad()
    def _rescale(self, layer: nn.Linear | None, spec: DataSpec, trial: Batch) -> None:
        rescaling = Rescaling.fitting(layer, spec.target_mean, spec.target_scale)
        output = trial.through(self._model)
        if rescaling and output.numel() == trial.target.numel():
            self._rescaling = rescaling
            self._loss_unit = rescaling.scale ** (2 if spec.loss == "mse" else 1)
            # A model that was trained before already answers in the target's units.
            if mse(output, trial.target) < 0.5 * rescaling.scale**2:
                rescaling.unfold()

    def _bfloat16_is_faithful(self, trial: Batch) -> bool:
        gradients = []
        for self._bfloat16 in (False, True):
            seed_torch(self._seed, self._device)
            try:
                gradients.append(self._backward(trial, 1.0)[0])
            except Exception:
                # If full precision fails as well, the first iteration reports it.
                return False
        full, coarse = gradients
        return bool(full.dot(coarse) > BFLOAT16_COSINE * full.norm() * coarse.norm())
