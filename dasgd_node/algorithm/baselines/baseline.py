"""All of a baseline but its update rule."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Objective
from dasgd_node.algorithm.method import Method, Step, finite_gradient
from dasgd_node.algorithm.mixing import Mixer, is_sound
from dasgd_node.algorithm.settling import current_stepsize
from dasgd_node.algorithm.state import State
from dasgd_node.topology.rounds import MIX_X_EVERY

# This node's gradient at a point, on the iteration's batch.
Gradient = Callable[[Tensor], Tensor]


class Baseline(Method):
    """Runs `update` on a draft of the state, which counts only if no exchange raises."""

    # Vectors that the rule keeps in `state.shared`. They start at zero.
    remembers: tuple[str, ...] = ()

    @abstractmethod
    def update(self, state: State, gradient: Gradient, mixer: Mixer) -> None:
        """Replace x, y1 and what is remembered. The old tensors must not be written to."""

    def initial(self, x: Tensor) -> State:
        state = super().initial(x)
        state.shared |= {name: torch.zeros_like(x) for name in self.remembers}
        return state

    def begin(self, state: State, objective: Objective, mixer: Mixer) -> float | None:
        g, loss, _ = finite_gradient(objective, state.x, state.progress.iteration)
        state.shared["y1"] = mixer.mix("y", g) if self.pools else g
        state.corrections = {}
        state.progress.troubled |= loss is None
        return loss

    def iterate(self, state: State, objective: Objective, mixer: Mixer) -> Step:
        t, progress = state.progress.iteration, state.progress.model_copy()
        draft = State(progress, dict(state.shared), dict(state.corrections))
        steps = []

        def gradient(x: Tensor) -> Tensor:
            g, loss, statistics = finite_gradient(objective, x, t)
            steps.append(Step(loss, g, statistics))
            progress.troubled |= loss is None
            return g.clone()

        self.update(draft, gradient, mixer)
        if self.pools and t % MIX_X_EVERY == MIX_X_EVERY - 1:
            draft.shared["x"] = mixer.mix("x", draft.x.clone())
        progress.iteration += 1
        if self.settings.decay and progress.settle_from is None:
            progress.stepsize = self.settings.initial_stepsize / (t + 2) ** self.settings.decay
        state.shared, state.corrections = draft.shared, draft.corrections
        # The node holds on to this object, so it is filled and not replaced.
        vars(state.progress).update(progress)
        return steps[-1]


def descend(state: State, x: Tensor, direction: Tensor) -> Tensor:
    """A new x - eta * direction. A step that overflows is left out, and ends the run."""
    stepped = torch.add(x, direction, alpha=-current_stepsize(state.progress))
    if is_sound(stepped):
        return stepped
    state.progress.troubled = True
    return x.clone()
