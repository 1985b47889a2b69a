"""Stepsizes that keep a pretrained model whole.

Line 16 watches the gradient, and lets through steps that wipe out what a model has learnt. So with
h the last layer's input on one batch, before a step and after it, `auto` also holds

    drift = |h' - h| / |h - mean(h)|

near DRIFT. A private run may not look at h, and bounds how far its noise moves each tensor.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from dasgd_node.optim.direction import looks_trained

DRIFT = 0.18
# The first step is taken blind, at this share of `initial_stepsize`.
FIRST_SHARE = 0.1
# Rounding and discrete choices move h however short the step, so drift cuts no further than this.
LEAST_STEPSIZE = 1e-6
# Where the rows do not differ, as in a batch of one, this share of h stands in for their spread.
LONE_SPREAD = 0.5
# A corner of a matrix, of this many rows and columns, shows whether it was trained.
CORNER = 1024
# The share of a tensor's root mean square by which a private run's noise may move it. Smaller
# tensors than LEAST_RMS, such as biases at zero, count as that large.
PRIVATE_SHARE = 0.05
LEAST_RMS = 0.01


def any_trained(tensors: Iterable[Tensor]) -> bool:
    """Whether one of the matrices and filters among `tensors` looks trained."""
    matrices = (t.flatten(1) for t in tensors if t.ndim > 1 and t.numel() and t.is_floating_point())
    return any(looks_trained(matrix[None, :CORNER, :CORNER].float()) for matrix in matrices)


def drift_squares(before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """The squares of drift's two lengths, as means over h. Zeros say that there is no measure."""
    if not (before and after and before[0].shape == after[0].shape and before[0].numel()):
        return torch.zeros(2, dtype=torch.float64)
    (h,), (moved,) = before, after
    spread = h.var(0).mean() if (h != h[0]).any() else (LONE_SPREAD * h).square().mean()
    squares = torch.stack([(moved - h).square().mean(), spread]).cpu().double()
    return squares if squares.isfinite().all() else torch.zeros_like(squares)


def stepsize_limit(eta: float, moved: float, spread: float) -> float:
    """The most that may follow `eta`, from the members' mean `drift_squares`.

    It goes half of the way to DRIFT in logarithms, since one batch is noisy, and all of the way
    from over four times that. Without a measure the stepsize may not grow.
    """
    if spread <= 0:
        return eta
    if moved <= 0:
        return math.inf
    room = DRIFT * math.sqrt(spread / moved)
    return max(eta * (math.sqrt(room) if room > 1 / 4 else room), LEAST_STEPSIZE)


def private_reaches(tensors: Sequence[Tensor], hidden: int) -> list[float]:
    """How far noise may move the values of each trained tensor. The first `hidden` are matrices.

    There is no bound for a model whose trained matrices are fresh, or for a fresh last layer.
    """
    if not any_trained(tensors[:hidden]):
        return [math.inf] * len(tensors)
    last = max((at for at in range(hidden, len(tensors)) if tensors[at].ndim > 1), default=None)
    head = len(tensors) if last is None or any_trained([tensors[last]]) else last
    sizes = (t.norm().item() / math.sqrt(t.numel()) for t in tensors[:head])
    reaches = [PRIVATE_SHARE * max(size, LEAST_RMS) for size in sizes]
    return reaches + [math.inf] * (len(tensors) - head)
