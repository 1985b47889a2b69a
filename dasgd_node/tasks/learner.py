"""A model and one peer's data, as a function from a flat vector to a gradient and to scores."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dasgd_node.errors import blaming
from dasgd_node.tasks.anatomy import examine, prefer_channels_last
from dasgd_node.tasks.batches import Batch
from dasgd_node.tasks.batchnorm import NetworkNorms, batch_norms, is_frozen
from dasgd_node.tasks.devices import has_native_bfloat16
from dasgd_node.tasks.flat import FlatModel
from dasgd_node.tasks.losses import Measure
from dasgd_node.tasks.rescaling import Rescaling
from dasgd_node.tasks.samples import Samples
from dasgd_node.tasks.seeds import derive, seed_torch
from dasgd_node.tasks.terms import Terms
from dasgd_node.tasks.widths import narrow_tensors, widen
from dasgd_node.topology.settings import Training

# Below this many multiplications a batch, converting to bfloat16 costs more than it saves.
BFLOAT16_WORK = 2e8
BFLOAT16_COSINE = 0.98


class Learner:
    """`plain` keeps the arithmetic as written: no bfloat16, shifted BatchNorm or rescaling."""

    def __init__(
        self,
        model: nn.Module,
        samples: Samples,
        measures: Mapping[str, Measure],
        terms: Terms,
        training: Training,
        device: torch.device,
        plain: bool,
        seed: int,
    ) -> None:
        # How much this peer's gradient counts in the network's average.
        self.weight = 1.0
        self.samples = samples
        self._measures, self._l2, self._seed = measures, training.l2, seed
        self._narrow = narrow_tensors(model)
        self._device, self._dtype = device, widen(model, getattr(torch, training.dtype))
        self._model = model.to(device)
        self._exact_gradients = terms.batch_size is None
        self._batches: tuple[int, list[Batch]] = (-1, [])
        self._bfloat16 = False
        trial = samples.trial().to(device, self._dtype)
        trial.require_finite()
        with blaming("the model cannot take a batch"):
            prefer_channels_last(model, trial)
            anatomy = examine(model, trial)
        self.flat = FlatModel(model, anatomy.hidden)
        trained = [layer for layer in batch_norms(model) if not is_frozen(layer)]
        self.norms = NetworkNorms(trained, self.flat.parameters[0].detach(), shifted=not plain)
        self._rescaling: Rescaling | None = None
        if terms.loss == "mse" and not plain:
            self._rescale(anatomy.output_layer, terms, trial)
        self._train_mode()
        self._bfloat16 = (
            not plain
            and (training.precision, self._dtype) == ("auto", torch.float32)
            and terms.loss != "mse"
            and anatomy.multiplications > BFLOAT16_WORK
            and has_native_bfloat16(device)
            and self._bfloat16_is_faithful(trial)
        )

    @property
    def precision(self) -> torch.dtype:
        return torch.bfloat16 if self._bfloat16 else self._dtype

    def gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor]:
        """This peer's weighted gradient, its loss and its weighted BatchNorm moments."""
        key = 0 if self._exact_gradients else iteration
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
        self._train_mode()
        return count, {name: total / count for name, total in sums.items() if count}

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
        unit = self._rescaling.scale**2 if self._rescaling else 1.0
        with blaming("cannot compute a gradient"):
            loss = self._measures["loss"](self._output(batch, self._bfloat16), batch.target)
            gradient = self.flat.gradient(loss if share == unit else loss * (share / unit))
        if not math.isfinite(value := loss.item()):
            batch.require_finite()
        return gradient, value * share

    def _train_mode(self) -> None:
        self._model.train()
        # A frozen backbone keeps its statistics too.
        for layer in filter(is_frozen, batch_norms(self._model)):
            layer.eval()

    def _rescale(self, layer: nn.Linear | None, terms: Terms, trial: Batch) -> None:
        x = self.flat.read()
        as_given = self.evaluate(x, [trial])[1]["loss"]
        self._rescaling = Rescaling.fitting(layer, terms.target_mean, terms.target_scale)
        # A model that was trained before already answers in the target's units.
        if self._rescaling and as_given < 0.5 * self._rescaling.scale**2:
            self._rescaling.unfold()

    def _bfloat16_is_faithful(self, trial: Batch) -> bool:
        gradients = []
        for self._bfloat16 in (False, True):
            seed_torch(self._seed, self._device)
            try:
                gradients.append(self._backward(trial, 1.0)[0])
            except Exception:
                # If full precision fails as well, the first iteration reports it.
                return False
        return bool(torch.cosine_similarity(gradients[0], gradients[1], dim=0) > BFLOAT16_COSINE)
