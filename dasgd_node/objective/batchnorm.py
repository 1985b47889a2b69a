"""BatchNorm that normalises as if every node's batch were drawn from all the data.

A node that holds two classes has batch statistics unlike the network's, in both passes: the
forward pass centres its own classes, and the backward pass then removes the very signal that
tells them from the others. So each of the four batch moments (of x, x^2, dy and dy * x) is
shifted by how far it has lately been from the network's. The shifts sum to about zero over the
nodes, and the moments travel with y1, so this takes no exchange of its own.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

# How fast the shifts follow. Slower ones lag behind the features, and faster ones are noisy.
SHIFT_RATE = 0.25
RARE_SHIFT_RATE = 0.5
# How fast the running statistics follow at their slowest, which is PyTorch's default.
RUNNING_RATE = 0.1
# The most that a node's scale may be taken to differ from the network's.
MAX_SCALE_RATIO = 10.0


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
    """The running means and variances of some layers, as two vectors."""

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


def can_take_over(layer: _BatchNorm) -> bool:
    """Whether the layer trains, and does nothing but normalise."""
    return layer.training and type(layer).forward is _BatchNorm.forward


class NetworkNorms:
    """Takes over the training pass of BatchNorm layers, and their running statistics.

    Each table has a column for every channel of every layer, and four rows: the mean of x, its
    second moment, and the sums of dy and of dy * (normalised x). The second moment is taken about
    the running mean, which keeps its digits when the mean dwarfs the spread. Without `shifted`
    the layers are plain BatchNorm, except that `absorb` alone updates their running statistics.
    """

    def __init__(self, layers: list[_BatchNorm], like: Tensor, shifted: bool) -> None:
        self._layers, self._shifted = layers, shifted
        self._running = RunningStatistics(layers, like)
        widths = self._running.widths
        self._eps = like.new_tensor([x.eps for x in layers for _ in range(x.num_features)])
        self._latest = like.new_zeros(4, sum(widths))
        self._shifts = like.new_zeros(4, sum(widths))
        self._latest[1] = self._shifts[1] = 1
        # Moving averages of this node's moments, then of the network's.
        self.averages = like.new_zeros(2, 4, sum(widths))
        self.updates = torch.zeros((), dtype=torch.int64)
        tables = zip(self._shifts.split(widths, 1), self._latest.split(widths, 1), strict=True)
        for layer, (shifts, latest) in zip(layers, tables, strict=False):
            vars(layer)["forward"] = _Forward(layer, shifts, latest, shifted)

    def moments(self) -> Tensor:
        """The latest batch's moments, to be averaged over the network."""
        shared = self._layers and self._shifted
        return self._about(self.averages[1, 0]).flatten() if shared else self._eps[:0]

    def absorb(self, network: Tensor, freshness: float, rare: bool = False) -> None:
        """Take in the network's average of `moments`. Called after each exchange.

        `freshness` is the weight that these moments get in the running statistics. If exchanges
        are `rare`, the backward pass is not shifted: stale shifts there keep pushing one way.
        """
        if not self._layers:
            return
        mean, variance = self._latest[:2]
        warming = 1 / (int(self.updates) + 1)
        if self._shifted:
            network = network.view_as(self._latest)
            mean, variance = network[:2]
            if self.updates:
                variance = variance - (mean - self.averages[1, 0]).square_()
            both = torch.stack([self._about(self.averages[0, 0]), network])
            self.averages.lerp_(both, max(RARE_SHIFT_RATE if rare else SHIFT_RATE, warming))
            if rare:
                self.averages[:, 2:] = 0
            self.refresh()
        self.updates += 1
        rate = max(freshness * self._shifted, RUNNING_RATE, warming)
        old_mean, old_variance = self._running.read()
        self._running.write(old_mean.lerp_(mean, rate), old_variance.lerp_(variance, rate))
        self._running.count_batch()

    def measure(self, passes: Iterable[object]) -> None:
        """Set the running statistics to this node's own, over some forward passes."""
        if not self._layers:
            return
        means, variances = torch.stack([self._latest[:2].clone() for _ in passes]).unbind(1)
        self._running.write(means.mean(0), variances.mean(0) + means.var(0, correction=0))

    def forget(self) -> None:
        self.averages.zero_()
        self.updates.zero_()
        self.refresh()

    def refresh(self) -> None:
        """Derive the shifts from the averages."""
        if self._shifted:
            own, network = self.averages
            own_scale, scale = self.averages[:, 1].clamp_min(0).add_(self._eps).sqrt_()
            self._shifts[0] = (own[0] - network[0]) / scale
            self._shifts[1] = (own_scale / scale).clamp_(1 / MAX_SCALE_RATIO, MAX_SCALE_RATIO)
            self._shifts[2:] = network[2:] - own[2:]

    def _about(self, centre: Tensor) -> Tensor:
        moments = self._latest.clone()
        if self.updates:
            moments[1] += (moments[0] - centre).square_()
        return moments


class _Forward:
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: _BatchNorm, shifts: Tensor, latest: Tensor, shifted: bool) -> None:
        self._layer, self._rest = layer, (shifts, latest, layer.eps, shifted)

    def __call__(self, x: Tensor) -> Any:
        layer = self._layer
        if not layer.training:
            return _BatchNorm.forward(layer, x)
        return _Shifted.apply(x, layer.weight, layer.bias, self._rest)


class _Shifted(torch.autograd.Function):
    """y = gamma * (ratio * z + offset) + beta, where z is x normalised by its own batch."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        rest: tuple[Tensor, Tensor, float, bool],
    ) -> Tensor:
        shifts, latest, eps, _ = ctx.rest = rest
        offset, ratio = shifts[0], shifts[1]
        gain, bias = ratio, offset
        if gamma is not None:
            gain, bias = gamma * ratio, gamma * offset
        if beta is not None:
            bias = bias + beta
        y, mean, inverse = torch.native_batch_norm(x, gain, bias, None, None, True, 0.0, eps)
        latest[0], latest[1] = mean, inverse.pow(-2) - eps
        ctx.save_for_backward(x, gain, mean, inverse)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, mean, inverse = ctx.saved_tensors
        shifts, latest, eps, is_shifted = ctx.rest
        offset, ratio = shifts[0], shifts[1]
        wanted = ctx.needs_input_grad
        dx, along_z, d_beta = torch.ops.aten.native_batch_norm_backward(
            dy, x, gain, None, None, mean, inverse, True, eps, [wanted[0], True, True]
        )
        d_gamma = torch.addcmul(ratio * along_z, offset, d_beta)
        latest[2], latest[3] = d_beta, d_gamma
        if wanted[0] and is_shifted:
            # The kernel subtracted this batch's two sums. Swapping them for the shifted ones
            # adds a linear function of x in each channel.
            shifted = d_gamma + shifts[3]
            scale = gain * inverse * (x.shape[1] / x.numel())
            slope = scale * inverse * (along_z - ratio * shifted)
            level = -scale * (shifts[2] + offset * shifted) - slope * mean
            zeros, ones = torch.zeros_like(mean), torch.ones_like(mean)
            dx += torch.native_batch_norm(x, slope, level, zeros, ones, False, 0.0, 0.0)[0]
        return dx, d_gamma if wanted[1] else None, d_beta if wanted[2] else None, None
