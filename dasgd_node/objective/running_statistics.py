"""The running means and variances of all of a model's live BatchNorm layers, as two vectors."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(model: nn.Module) -> Iterator[_BatchNorm]:
    """The BatchNorm layers that keep running statistics."""
    for module in model.modules():
        if isinstance(module, _BatchNorm) and module.track_running_stats:
            yield module


def enter_training(model: nn.Module) -> None:
    """`model.train()`, except that a frozen backbone keeps its statistics too."""
    model.train()
    for layer in batch_norms(model):
        if layer.weight is not None and not layer.weight.requires_grad:
            layer.eval()


class RunningStatistics:
    def __init__(self, layers: list[_BatchNorm], like: Tensor) -> None:
        self._layers, self._empty = layers, like.new_empty(0)
        self.widths = [layer.num_features for layer in layers]

    def read(self) -> tuple[Tensor, Tensor]:
        means, variances = self._buffers("running_mean"), self._buffers("running_var")
        return torch.cat([self._empty, *means]), torch.cat([self._empty, *variances])

    def write(self, mean: Tensor, variance: Tensor) -> None:
        if self._layers:
            # Rounds with negative coefficients can leave a zero variance just below zero.
            positive = variance.clamp_min(1e-12)
            torch._foreach_copy_(
                self._buffers("running_mean") + self._buffers("running_var"),
                [*mean.split(self.widths), *positive.split(self.widths)],
            )

    def count_batch(self) -> None:
        torch._foreach_add_(self._buffers("num_batches_tracked"), 1)

    def _buffers(self, name: str) -> list[Tensor]:
        return [getattr(layer, name) for layer in self._layers]
