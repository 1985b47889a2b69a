"""Losses, the scores that are reported beside them, and the scale of a regression's target."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dasgd_node.data.factories import load_function

Measure = Callable[[Any, Any], Any]


def _like(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape. Broadcasting (N,) against (N, 1) is never meant."""
    if output.numel() != target.numel():
        raise ValueError(f"the output is {tuple(output.shape)}, the target {tuple(target.shape)}")
    return target.reshape(output.shape).to(output.dtype)


def _classes_second(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Take sequence outputs as (N, classes, T) or (N, T, classes), and labels of any type."""
    if output.shape == target.shape and target.is_floating_point():
        return output, target
    if target.ndim == output.ndim:
        target = target.squeeze(1)
    if output.ndim > 2 and output.shape[2:] != target.shape[1:]:
        output = output.movedim(-1, 1)
    return output, target.long()


def cross_entropy(output: Tensor, target: Tensor) -> Tensor:
    output, target = _classes_second(output, target)
    if target.is_floating_point():
        return functional.cross_entropy(output, target)
    # PyTorch's own mean is NaN for a batch whose labels are all the ignored -100.
    counted = (target >= 0).sum().clamp_min(1)
    return functional.cross_entropy(output, target, reduction="sum") / counted


def mse(output: Tensor, target: Tensor) -> Tensor:
    return functional.mse_loss(output, _like(output, target))


def bce(output: Tensor, target: Tensor) -> Tensor:
    return functional.binary_cross_entropy_with_logits(output, _like(output, target))


def class_accuracy(output: Tensor, target: Tensor) -> Tensor:
    output, target = _classes_second(output, target)
    labels = target.argmax(1) if target.is_floating_point() else target
    return (output.argmax(1) == labels).sum() / (labels >= 0).sum().clamp_min(1)


def sign_accuracy(output: Tensor, target: Tensor) -> Tensor:
    return ((output > 0) == (_like(output, target) > 0.5)).float().mean()


_BUILT_IN: dict[str, dict[str, Measure]] = {
    "cross_entropy": {"loss": cross_entropy, "accuracy": class_accuracy},
    "bce": {"loss": bce, "accuracy": sign_accuracy},
    "mse": {"loss": mse},
}


def with_classes_last(scores: Mapping[str, Measure]) -> dict[str, Measure]:
    """`cross_entropy`'s scores for (N, T, classes), which shapes cannot tell if T = classes."""

    def moved(measure: Measure) -> Measure:
        def measured(output: Tensor, target: Tensor) -> Any:
            soft = target.shape == output.shape
            return measure(output.movedim(-1, 1), target.movedim(-1, 1) if soft else target)

        return measured

    return dict(scores) | {name: moved(scores[name]) for name in _BUILT_IN["cross_entropy"]}


def measures(loss: str | Measure, metric: str | Measure | None, folder: Path) -> dict[str, Measure]:
    """`loss` and the other scores by name. Each maps (output, target) to a mean over the batch."""

    def resolved(given: str | Measure) -> Measure:
        return load_function(given, folder) if isinstance(given, str) else given

    found = dict(_BUILT_IN.get(loss, {}) if isinstance(loss, str) else {}) or {
        "loss": resolved(loss)
    }
    return found if metric is None else found | {"metric": resolved(metric)}


@dataclass(frozen=True)
class Rescaling:
    """Regression targets at unit scale while training, and in their own units in the saved model.

    The model's output stands for `mean + scale * output`. `layer` is the one that gives it.
    """

    layer: nn.Linear
    mean: Tensor
    scale: float

    @classmethod
    def fitting(
        cls, layer: nn.Linear | None, mean: list[float], scale: float
    ) -> "Rescaling | None":
        """A rescaling that can be folded into `layer`, if there is one."""
        if (
            layer is None
            or not mean
            or len(mean) % layer.out_features
            or not layer.weight.requires_grad
        ):
            return None
        # A layer that answers at every step of a sequence has one scale for all steps.
        steps = torch.tensor(mean, dtype=torch.float64).view(-1, layer.out_features)
        scale = math.sqrt(scale**2 + steps.var(0, correction=0).mean())
        centre = steps.mean(0).to(layer.weight)
        if layer.bias is None or not layer.bias.requires_grad:
            return cls(layer, centre * 0, float((centre.square().mean() + scale**2).sqrt()))
        return cls(layer, centre, scale)

    def restored(self, output: Tensor) -> Tensor:
        return output * self.scale + self.mean

    def folded(self) -> dict[Tensor, Tensor]:
        """The layer's parameters as they must be for it to give the target's own units."""
        weight, bias = self.layer.weight, self.layer.bias
        return {weight: weight * self.scale} | ({} if bias is None else {bias: self.restored(bias)})

    @torch.no_grad()
    def unfold(self) -> None:
        """Rewrite a layer that already gives the target's own units."""
        self.layer.weight.div_(self.scale)
        if self.layer.bias is not None:
            self.layer.bias.sub_(self.mean).div_(self.scale)
