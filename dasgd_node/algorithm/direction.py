"""The step direction of `auto`, computed from y1 alone, so that it costs no traffic.

With m <- 0.9 m + 0.1 y1 and the Nesterov look-ahead u = 0.9 m + 0.1 y1, a hidden weight matrix
steps along u's nearest orthogonal matrix (Muon, Jordan et al. 2024), and every other value along
u / sqrt(v), with v <- 0.99 v + 0.01 y1^2 (Adam, Kingma and Ba 2015).
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Layout
from dasgd_node.algorithm.state import State

MOMENTUM = 0.9
SQUARES_MOMENTUM = 0.99
EPSILON = 1e-8
# The size of an orthogonalised step's entries, which is about that of Adam's.
MATRIX_STEP_RMS = 0.2
# At the largest stepsize a matrix forgets over this many epochs, but no faster than the decay
# below allows. Less data thus gets more regularisation.
MEMORY_EPOCHS = 2
MAX_MATRIX_DECAY = 1.0
# Nor may decay hold a narrow matrix's singular values below this, or it could pass no signal.
LEAST_REACH = 2.5
OTHER_DECAY = 0.03
# Tensors with larger entries than this, such as embeddings and norm gains, take larger steps.
USUAL_RMS = 0.2
MAX_STEP_FACTOR = 5.0
# How far past a random matrix's largest singular value a trained matrix's lies, at least.
TRAINED_SPECTRUM = 1.5
# Matrices of one shape are handled together, up to this many values at a time.
STACK_VALUES = 2**21
NEWTON_SCHULZ_STEPS = 5
# In bfloat16 the Gram matrix soon loses its small eigenvalues, so it is formed anew in between.
BFLOAT16_RUNS = (1, 2, 2)
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalised(matrices: Tensor, precision: torch.dtype | None = None) -> Tensor:
    """A stack of matrices with their singular values all moved to about 1, in `precision`."""
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalised(matrices.mT, precision).mT
    size = torch.linalg.matrix_norm(matrices, keepdim=True).clamp_min_(1e-20)
    wide = (matrices / size).to(precision or matrices.dtype)
    for steps in BFLOAT16_RUNS if wide.dtype == torch.bfloat16 else [NEWTON_SCHULZ_STEPS]:
        wide = _newton_schulz(wide, steps)
    return wide


def _newton_schulz(wide: Tensor, steps: int) -> Tensor:
    # Each step multiplies by a polynomial of the small Gram matrix, so the steps can run on
    # that alone and the wide matrix is touched only twice.
    a, b, c = NEWTON_SCHULZ
    gram = wide @ wide.mT
    product = None
    for step in range(steps):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=-2, dim2=-1).add_(a)
        product = factor if product is None else factor @ product
        if step < steps - 1:
            gram = factor @ gram @ factor
    assert product is not None
    return product @ wide


def looks_trained(matrices: Tensor) -> Tensor:
    """Which of a stack of matrices are not random, by the Marchenko-Pastur edge."""
    rows, columns = matrices.shape[-2:]
    edge = torch.linalg.matrix_norm(matrices) * (rows**-0.5 + columns**-0.5)
    # Power iteration. Trained filters are often orthogonal to a constant, so it starts elsewhere.
    probe = torch.arange(columns).to(matrices).sin().expand(len(matrices), columns)[..., None]
    for _ in range(10):
        probe = torch.nn.functional.normalize(matrices.mT @ (matrices @ probe), dim=-2)
    return torch.linalg.matrix_norm(matrices @ probe) > TRAINED_SPECTRUM * edge


def _reached(ahead: Tensor) -> Tensor:
    """In place, 1 where a gradient has come. The rest, such as an unused head, does not decay."""
    return ahead.sign_().abs_()


class Direction:
    """`epoch` is in iterations, and `ceiling` is the largest stepsize."""

    def __init__(
        self, layout: Layout, epoch: float, ceiling: float, precision: torch.dtype
    ) -> None:
        self._precision = precision
        self._stacks: list[tuple[int, int, int]] = []
        for shape, same in itertools.groupby(layout.matrices):
            count, most = len(list(same)), max(1, STACK_VALUES // max(1, math.prod(shape)))
            self._stacks += [(min(most, count - done), *shape) for done in range(0, count, most)]
        self._split = sum(map(math.prod, self._stacks))
        self._others = list(layout.others)
        self._matrix_decay = min(MAX_MATRIX_DECAY, 1 / (ceiling * MEMORY_EPOCHS * epoch))

    def start(self, state: State) -> None:
        """Fix where the matrices decay to: zero, or their start if the model was pretrained."""
        trained = any(looks_trained(stack).any() for stack in self._matrices(state.x))
        # An expanded zero takes no memory.
        origin = state.x[: self._split].clone() if trained else state.x.new_zeros(())
        state.shared["origin"] = origin.expand(self._split)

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
        x, split, age = state.x, self._split, state.progress.age
        ahead = torch.lerp(state.y1, state.shared["momentum"], MOMENTUM)
        stacks = (self._matrices(vector) for vector in (ahead, x, state.shared["origin"]))
        for stack, values, origin in zip(*stacks, strict=True):
            size = MATRIX_STEP_RMS * math.sqrt(max(stack.shape[1:]))
            decay = min(self._matrix_decay, size / LEAST_REACH)
            step = orthogonalised(stack, self._precision)
            _reached(stack).mul_(values - origin).mul_(decay).add_(step, alpha=size)
        if self._others:
            others, values = ahead[split:], x[split:]
            # Adam's two corrections for moments that began at zero.
            scale = state.shared["squares"].div(1 - SQUARES_MOMENTUM**age).sqrt_().add_(EPSILON)
            scale.mul_(1 - MOMENTUM ** (age + 1))
            torch._foreach_div_(scale.split_with_sizes(self._others), self._step_factors(values))
            steps = torch.div(others, scale, out=scale)
            torch.addcmul(steps, _reached(others), values, value=OTHER_DECAY, out=others)
        return ahead

    def _matrices(self, vector: Tensor) -> Iterator[Tensor]:
        start = 0
        for stack in self._stacks:
            yield vector[start : (start := start + math.prod(stack))].view(stack)

    def _step_factors(self, others: Tensor) -> list[float]:
        norms = torch.stack(torch._foreach_norm(others.split_with_sizes(self._others))).tolist()
        return [
            min(max(norm / math.sqrt(size or 1) / USUAL_RMS, 1.0), MAX_STEP_FACTOR)
            for norm, size in zip(norms, self._others, strict=True)
        ]
