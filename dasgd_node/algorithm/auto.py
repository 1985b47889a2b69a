"""The choices in which `auto` departs from `paper`. The loop is the same."""

from torch import Tensor

from dasgd_node.algorithm.averaging import follow
from dasgd_node.algorithm.direction import Direction
from dasgd_node.algorithm.interfaces import Objective
from dasgd_node.algorithm.loop import Paper
from dasgd_node.algorithm.method import Problem, Step
from dasgd_node.algorithm.mixing import Mixer, distance, norm
from dasgd_node.algorithm.state import Progress, State
from dasgd_node.algorithm.stepsize import shared_stepsize
from dasgd_node.topology.rounds import MIX_X_EVERY, PROBE_EVERY

CEILING = 0.01
PROBE_FIRST = 40


class AutoExact(Paper):
    """`auto` with exact gradients: there is no noise to filter, so it steps along y1."""

    adaptive = pools = True

    def initial(self, x: Tensor) -> State:
        state = super().initial(x)
        state.shared["anchor"] = x
        return state

    def begin(self, state: State, objective: Objective, mixer: Mixer) -> float | None:
        # x is seldom mixed, so the nodes must step alike. Their stepsizes part during local
        # steps, and at full batch when one stops a few iterations before another.
        if self.exact_gradients or state.progress.unshared:
            state.progress.stepsize = shared_stepsize(state.progress, mixer)
        return super().begin(state, objective, mixer)

    def ratio(self, eta: float, x: Tensor, x_old: Tensor, y1: Tensor, y2: Tensor) -> float | None:
        """How much one step changed the gradient, which is eta * L for any direction."""
        before = norm(y2)
        return distance(y1, y2) / before if before else None


class Auto(AutoExact):
    """`auto` with minibatches."""

    paced = True

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._direction = Direction(problem.layout, problem.epoch, CEILING, problem.precision)

    def initial(self, x: Tensor) -> State:
        state = super().initial(x)
        state.progress.ceiling = CEILING
        state.progress.stepsize = min(state.progress.stepsize, CEILING)
        self._direction.start(state)
        self.forget(state)
        return state

    def begin(self, state: State, objective: Objective, mixer: Mixer) -> float | None:
        loss = super().begin(state, objective, mixer)
        state.progress.unshared = state.progress.last_unshared = 0
        return loss

    def iterate(self, state: State, objective: Objective, mixer: Mixer) -> Step:
        progress = state.progress
        # Rounded trackers differ a little by node, and Line 16 would let the stepsizes drift apart.
        if mixer.bits < 32 and progress.iteration % MIX_X_EVERY == 0:
            progress.stepsize = shared_stepsize(progress, mixer)
        step = super().iterate(state, objective, mixer)
        if not progress.unshared:
            follow(state)
        return step

    def forget(self, state: State) -> None:
        self._direction.forget(state)
        state.shared["average"] = state.x.clone()

    def observe(self, state: State) -> None:
        self._direction.observe(state)

    def direction(self, state: State) -> Tensor:
        return self._direction(state)

    def probes(self, progress: Progress) -> bool:
        due = progress.age <= PROBE_FIRST or progress.iteration % PROBE_EVERY == 0
        return due and super().probes(progress)
