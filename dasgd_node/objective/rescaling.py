"""Regression targets at unit scale while training, and in their own units in the saved model."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Rescaling:
    """The model's output stands for `mean + scale * output`. `layer` is the one that gives it."""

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
