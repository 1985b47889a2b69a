"""The paper's Algorithms 1 and 2, from one peer's side."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.optim.method import Iterate, Iteration, Method, Problem, own
from dasgd_node.optim.vectors import distance, norm
from dasgd_node.topology.settings import Algorithm


def next_stepsize(eta: float, ratio: float, settings: Algorithm) -> float:
    """Line 16: min(beta eta, 0.7 sqrt(r) eta / sqrt([ratio^2 - 1]+)), where `ratio` is eta L."""
    excess = ratio * ratio - 1
    return eta * min(
        settings.beta, 0.7 * math.sqrt(settings.r / excess) if excess > 0 else math.inf
    )


def _adapted(eta: float, change: float, moved: float, settings: Algorithm) -> float:
    """Where L is 0/0 the stepsize is held, since growing while nothing moves ends in overflow."""
    return next_stepsize(eta, eta * change / moved, settings) if moved and eta else eta


@dataclass(frozen=True)
class Trackers:
    """y2, and the gradients that last entered y1 and y2. `begin` sets them."""

    y2: Tensor = own()
    g1: Tensor = own()
    g2: Tensor = own()


class Algorithm1(Method[Trackers]):
    def initial(self, x: Tensor) -> Trackers:
        return Trackers()

    def begin(self, state: Iterate[Trackers], it: Iteration) -> Iterate[Trackers]:
        g, zero = it.gradient(state.x), torch.zeros_like(state.x)
        return Iterate(state.x, g, state.stepsize, Trackers(y2=zero, g1=g, g2=zero))

    def step(self, state: Iterate[Trackers], it: Iteration) -> Iterate[Trackers]:
        """Algorithm 1. The node calls this for t = 0, 1, ..., which is Line 2."""
        x, y1, eta, last = state.x, state.y1, state.stepsize, state.memory  # Line 1
        x_next = x - eta * y1  # Line 3
        x_next = it.mix("x", x_next)  # Lines 4-7
        g2, g1 = it.gradient(x), it.gradient(x_next)
        y1 = y1 + g1 - last.g1  # Line 8
        y2 = last.y2 + g2 - last.g2  # Line 9
        y1, y2 = it.mix("y", torch.cat([y1, y2])).chunk(2)  # Lines 10-14
        change, moved = distance(y1, y2), distance(x_next, x)  # Line 15: L = change / moved
        eta = _adapted(eta, change, moved, self.settings)  # Line 16
        return Iterate(x_next, y1, eta, Trackers(y2, g1, g2))


class Algorithm2(Algorithm1):
    """With exact gradients, y2 is the last y1."""

    def step(self, state: Iterate[Trackers], it: Iteration) -> Iterate[Trackers]:
        x = it.mix("x", state.x - state.stepsize * state.y1)
        g1 = it.gradient(x)
        y1 = it.mix("y", state.y1 + g1 - state.memory.g1)
        eta = _adapted(state.stepsize, distance(y1, state.y1), distance(x, state.x), self.settings)
        return Iterate(x, y1, eta, Trackers(g1=g1))

    def gradient_norms(self, state: Iterate[Trackers]) -> tuple[float, float]:
        return norm(state.y1), norm(state.memory.g1)


def paper(problem: Problem) -> Method[Trackers]:
    return Algorithm2(problem) if problem.full_batch else Algorithm1(problem)
