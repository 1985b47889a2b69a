"""The step direction of `auto`, which a shard's owner makes from the network's gradient g.

With m <- 0.9 m + 0.1 g and the Nesterov look-ahead u = 0.9 m + 0.1 g, a hidden weight matrix
steps along u's nearest orthogonal matrix (Muon, Jordan et al. 2024), and every other value along
u / sqrt(v), with v <- 0.99 v + 0.01 g^2 (Adam, Kingma and Ba 2015).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.optim.sharding import Shard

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


@dataclass(frozen=True)
class Moments:
    """m and v of the values from `start` on, after `age` gradients. Matrices have no v."""

    start: int
    momentum: Tensor
    squares: Tensor | None
    age: int


def moments_of(shard: Shard, kept: Sequence[Moments], like: Tensor) -> Moments:
    """A shard's moments from among those that this peer has kept, or else empty ones."""
    for moments in kept:
        if 0 <= (at := shard.start - moments.start) <= len(moments.momentum) - shard.size:
            span = slice(at, at + shard.size)
            squares = None if moments.squares is None else moments.squares[span]
            return Moments(shard.start, moments.momentum[span], squares, moments.age)
    zero = like.new_zeros(()).expand(shard.size)
    return Moments(shard.start, zero, None if shard.shape else zero, 0)


def track(moments: Moments, g: Tensor) -> Moments:
    """The moments with one more gradient in them."""
    squares = moments.squares
    if squares is not None:
        squares = squares.lerp(g.square(), 1 - SQUARES_MOMENTUM)
    return Moments(moments.start, moments.momentum.lerp(g, 1 - MOMENTUM), squares, moments.age + 1)


def look_ahead(g: Tensor, moments: Moments) -> Tensor:
    """Nesterov's u, in g's place."""
    return g.lerp_(moments.momentum, MOMENTUM)


def scale_by_orthogonalising(u: Tensor, shape: tuple[int, int], precision: torch.dtype) -> Tensor:
    stack = orthogonalised(u.view(-1, *shape), precision)
    return torch.empty_like(u).view_as(stack).copy_(stack).mul_(_matrix_step(shape)).view(-1)


def scale_by_rms(u: Tensor, moments: Moments, run_age: int) -> Tensor:
    """u / sqrt(v), with Adam's two corrections for moments that began at zero.

    m is corrected by the run's age, so that a new owner's first steps are of the usual size.
    """
    assert moments.squares is not None
    scale = moments.squares.div(1 - SQUARES_MOMENTUM**moments.age).sqrt_().add_(EPSILON)
    return torch.div(u, scale.mul_(1 - MOMENTUM ** (run_age + 1)), out=scale)


def scale_by_tensor_size(step: Tensor, x: Tensor, sizes: Sequence[int], usual: float) -> Tensor:
    """Tensors whose root mean square in `x` is above `usual` take longer steps."""
    return scale_tensors(step, sizes, size_factors(x, sizes, usual))


def size_factors(x: Tensor, sizes: Sequence[int], usual: float) -> Sequence[Tensor]:
    """They stay on x's device, which spares a GPU a wait."""
    norms = torch._foreach_norm(x.split_with_sizes(sizes))
    torch._foreach_div_(norms, [math.sqrt(size) * usual for size in sizes])
    return torch.stack(norms).clamp_(1, MAX_STEP_FACTOR).unbind()


def scale_tensors(
    step: Tensor, sizes: Sequence[int], factors: Sequence[float] | Sequence[Tensor]
) -> Tensor:
    torch._foreach_mul_(step.split_with_sizes(sizes), factors)  # type: ignore[arg-type]
    return step


def add_decay(step: Tensor, u: Tensor, offset: Tensor, rate: float) -> Tensor:
    """Values that no gradient has reached, such as an unused head, do not decay. u is used up."""
    return step.addcmul_(u.sign_().abs_(), offset, value=rate)


def matrix_decay(shape: tuple[int, int], stepsize: float, epoch: float) -> float:
    """For a run at `stepsize` with `epoch` iterations an epoch."""
    forgetting = 1 / (stepsize * MEMORY_EPOCHS * epoch)
    return min(MAX_MATRIX_DECAY, forgetting, _matrix_step(shape) / LEAST_REACH)


def _matrix_step(shape: tuple[int, int]) -> float:
    return MATRIX_STEP_RMS * math.sqrt(max(shape))
