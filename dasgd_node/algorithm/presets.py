"""The choices in which `paper` and `auto` differ. The loop is the same."""

import torch
from torch import Tensor

from dasgd_node.algorithm.direction import Direction
from dasgd_node.algorithm.interfaces import Layout
from dasgd_node.algorithm.mixing import norm
from dasgd_node.algorithm.state import Progress, State
from dasgd_node.topology.rounds import MIX_X_EVERY, PROBE_EVERY
from dasgd_node.topology.settings import Algorithm

CEILING = 0.01
PROBE_FIRST = 40


class Paper:
    """Algorithm 1 as printed, or Algorithm 2 where the gradients are exact."""

    ceiling: float | None = None
    # Whether the trackers and x may lean on an exact average, and a failure is backed off from.
    adaptive = False

    def __init__(self, settings: Algorithm, exact_gradients: bool) -> None:
        self.settings, self.exact_gradients = settings, exact_gradients

    def initial(self, x: Tensor) -> State:
        stepsize = min(self.settings.initial_stepsize, self.ceiling or float("inf"))
        progress = Progress(stepsize=stepsize, ceiling=self.ceiling)
        state = State(progress, {"x": x, "y1": torch.zeros_like(x)})
        if self.adaptive:
            state.shared["anchor"] = x
        return state

    def forget(self, state: State) -> None:
        """Drop whatever the direction remembers."""

    def observe(self, state: State) -> None:
        """Take note of a new y1."""

    def direction(self, state: State) -> Tensor:
        return state.y1

    def probes(self, progress: Progress) -> bool:
        """Whether this iteration runs Lines 9, 12, 15 and 16."""
        return progress.settle_from is None

    def mixes_x(self, iteration: int, exact: bool) -> bool:
        return not (self.adaptive and exact) or iteration % MIX_X_EVERY == MIX_X_EVERY - 1

    def ratio(self, eta: float, x: Tensor, x_old: Tensor, y1: Tensor, y2: Tensor) -> float | None:
        """Line 15, as eta * L."""
        moved = norm(x - x_old)
        return eta * norm(y1 - y2) / moved if moved else None


class AutoExact(Paper):
    """`auto` with exact gradients: there is no noise to filter, so it steps along y1."""

    adaptive = True

    def ratio(self, eta: float, x: Tensor, x_old: Tensor, y1: Tensor, y2: Tensor) -> float | None:
        """How much one step changed the gradient, which is eta * L for any direction."""
        before = norm(y2)
        return norm(y1 - y2) / before if before else None


class Auto(AutoExact):
    """`auto` with minibatches."""

    ceiling = CEILING

    def __init__(self, settings: Algorithm, layout: Layout, epoch: float) -> None:
        super().__init__(settings, exact_gradients=False)
        self._direction = Direction(layout, epoch, CEILING)

    def initial(self, x: Tensor) -> State:
        state = super().initial(x)
        self._direction.start(state)
        return state

    def forget(self, state: State) -> None:
        self._direction.forget(state)

    def observe(self, state: State) -> None:
        self._direction.observe(state)

    def direction(self, state: State) -> Tensor:
        return self._direction(state)

    def probes(self, progress: Progress) -> bool:
        due = progress.age <= PROBE_FIRST or progress.iteration % PROBE_EVERY == 0
        return due and super().probes(progress)


def choose_preset(
    settings: Algorithm, exact_gradients: bool, layout: Layout, epoch: float
) -> Paper:
    if settings.name == "paper":
        return Paper(settings, exact_gradients)
    return (
        AutoExact(settings, exact_gradients) if exact_gradients else Auto(settings, layout, epoch)
    )
