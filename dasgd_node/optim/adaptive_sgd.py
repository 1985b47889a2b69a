"""Adaptive SGD (Malitsky and Mishchenko 2024) on the pooled data.

With g the network's gradient, on one batch at both points, and theta the stepsize's last growth:

    x' = x - eta y,  y' = g(x'),  L = |g(x') - g(x)| / |x' - x|
    eta' = eta min(sqrt(2/3 + theta), 1 / sqrt([2 (eta L)^2 - 1]+))
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from dasgd_node.optim.method import Iterate, Iteration, Method
from dasgd_node.optim.vectors import distance


@dataclass(frozen=True)
class Growth:
    theta: float


class AdaptiveSgd(Method[Growth]):
    weighs_samples = True

    def initial(self, x: Tensor) -> Growth:
        return Growth(1 / 3)

    def begin(self, state: Iterate[Growth], it: Iteration) -> Iterate[Growth]:
        return replace(state, y1=it.mix("y", it.gradient(state.x)))

    def step(self, state: Iterate[Growth], it: Iteration) -> Iterate[Growth]:
        eta, theta = state.stepsize, state.memory.theta
        x = state.x - eta * state.y1
        before = state.y1 if self.problem.full_batch else it.mix("y", it.gradient(state.x))
        after = it.mix("y", it.gradient(x))
        if moved := distance(x, state.x):
            excess = 2 * (eta * distance(after, before) / moved) ** 2 - 1
            theta = min(math.sqrt(2 / 3 + theta), excess**-0.5 if excess > 0 else math.inf)
            eta *= theta
        return Iterate(it.realigned(x), after, eta, Growth(theta))
