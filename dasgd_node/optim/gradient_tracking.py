"""Gradient tracking (Pu and Nedic 2021), stochastic or at full batch.

y <- mix(y) + g(x) - the last g,  then  x <- mix(x - eta y)
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.optim.method import Iterate, Iteration, Method, own
from dasgd_node.optim.vectors import norm


@dataclass(frozen=True)
class Correction:
    """mix(y) less the last g. It sums to zero over the members, so `begin` empties it."""

    offset: Tensor = own()


class GradientTracking(Method[Correction]):
    def initial(self, x: Tensor) -> Correction:
        return Correction(torch.zeros_like(x))

    def begin(self, state: Iterate[Correction], it: Iteration) -> Iterate[Correction]:
        return Iterate(state.x, it.gradient(state.x), state.stepsize, self.initial(state.x))

    def step(self, state: Iterate[Correction], it: Iteration) -> Iterate[Correction]:
        g = it.gradient(state.x)
        y = g + state.memory.offset
        x = it.mix("x", state.x - state.stepsize * y)
        return Iterate(x, y, self.decayed(it), Correction(it.mix("y", y) - g))

    def gradient_norms(self, state: Iterate[Correction]) -> tuple[float, float]:
        return norm(state.y1), norm(state.memory.offset)
