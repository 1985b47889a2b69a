"""Adam (Kingma and Ba 2015) on the pooled data, and DADAM, where each peer scales its own gradient.

With m and v the moving means of g and g^2:

    adam:   x <- x - eta m / (sqrt(v) + epsilon),  where g is the network's gradient
    dadam:  u <- u + (1 - beta3) [v - u]+,  x <- mix(x) - eta m / (sqrt(u) + epsilon)

DADAM is from Nazari, Tarzanagh and Michailidis (2022).
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.optim.method import Iterate, Iteration, Method

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
DADAM_BETA3, DADAM_EPSILON = 0.9, 1e-4


@dataclass(frozen=True)
class Moments:
    momentum: Tensor
    squares: Tensor

    def after(self, g: Tensor) -> "Moments":
        return Moments(self.momentum.lerp(g, 1 - BETA1), self.squares.lerp(g.square(), 1 - BETA2))

    def unbiased(self, it: Iteration) -> tuple[Tensor, Tensor]:
        count = it.number + 1
        return self.momentum / (1 - BETA1**count), self.squares / (1 - BETA2**count)


class Adam(Method[Moments]):
    weighs_samples = True

    def initial(self, x: Tensor) -> Moments:
        return Moments(torch.zeros_like(x), torch.zeros_like(x))

    def step(self, state: Iterate[Moments], it: Iteration) -> Iterate[Moments]:
        g = it.mix("y", it.gradient(state.x))
        moments = state.memory.after(g)
        m, v = moments.unbiased(it)
        x = it.realigned(state.x - state.stepsize * m / (v.sqrt() + EPSILON))
        return Iterate(x, g, self.decayed(it), moments)


@dataclass(frozen=True)
class DadamMemory:
    moments: Moments
    peak: Tensor


class Dadam(Method[DadamMemory]):
    def initial(self, x: Tensor) -> DadamMemory:
        zero = torch.zeros_like(x)
        return DadamMemory(Moments(zero, zero), zero)

    def step(self, state: Iterate[DadamMemory], it: Iteration) -> Iterate[DadamMemory]:
        g = it.gradient(state.x)
        moments = state.memory.moments.after(g)
        m, v = moments.unbiased(it)
        u = state.memory.peak.lerp(state.memory.peak.maximum(v), 1 - DADAM_BETA3)
        x = it.mix("x", state.x) - state.stepsize * m / (u.sqrt() + DADAM_EPSILON)
        return Iterate(x, g, self.decayed(it), DadamMemory(moments, u))
