"""The step direction of `auto`, computed from y1 alone, so that it costs no traffic.

With m <- 0.9 m + 0.1 y1 and the Nesterov look-ahead u = 0.9 m + 0.1 y1, a hidden weight matrix
steps along u's nearest orthogonal matrix (Muon, Jordan et al. 2024), and every other value along
u / sqrt(v), with v <- 0.99 v + 0.01 y1^2 (Adam, Kingma and Ba 2015).
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from dasgd_node.algorithm.state import State

MOMENTUM = 0.9
SQUARES_MOMENTUM = 0.99
WEIGHT_DECAY = 0.03
EPSILON = 1e-8
# The size of an orthogonalised step's entries, which is about that of Adam's.
MATRIX_STEP_RMS = 0.2
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrices: Tensor) -> Tensor:
    """A stack of matrices with their singular values all moved to about 1."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    wide = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min_(1e-20)
    # Each step multiplies by a polynomial of the small Gram matrix, so the steps can run on
    # that alone and the wide matrix is touched only twice.
    gram = wide @ wide.mT
    product = None
    for step in range(NEWTON_SCHULZ_STEPS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        product = factor if product is None else factor @ product
        if step < NEWTON_SCHULZ_STEPS - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ wide


class Direction:
    """`matrices` are the shapes of the hidden weight matrices, with which x begins."""

    def __init__(self, matrices: Sequence[tuple[int, int]]) -> None:
        self._stacks = [(len(list(same)), *shape) for shape, same in itertools.groupby(matrices)]
        self._split = sum(map(math.prod, self._stacks))

    def forget(self, state: State) -> None:
        """Empty the moments."""
        state.shared["momentum"] = torch.zeros_like(state.x)
        state.shared["squares"] = torch.zeros_like(state.x[self._split :])
        state.progress.age = 0

    def observe(self, state: State) -> None:
        """Take a new y1 into the moments."""
        state.shared["momentum"].lerp_(state.y1, 1 - MOMENTUM)
        state.shared["squares"].lerp_(state.y1[self._split :].square(), 1 - SQUARES_MOMENTUM)
        state.progress.age += 1

    def __call__(self, state: State) -> Tensor:
        age = state.progress.age
        ahead = torch.lerp(state.y1, state.shared["momentum"], MOMENTUM)
        start = 0
        for stack in self._stacks:
            part = ahead[start : (start := start + math.prod(stack))].view(stack)
            torch.mul(orthogonalised(part), MATRIX_STEP_RMS * math.sqrt(max(stack[1:])), out=part)
        scale = (state.shared["squares"] / (1 - SQUARES_MOMENTUM**age)).sqrt_().add_(EPSILON)
        ahead[start:].div_(scale.mul_(1 - MOMENTUM ** (age + 1)))
        return ahead.add_(state.x, alpha=WEIGHT_DECAY)
