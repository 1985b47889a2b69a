"""The paper's Algorithm 1, from one node's side.

A tracker is kept as its last gradient plus a correction, y = g + c. Line 8's
`y1 + g_new - g_old` is then `g_new + c`. The corrections sum to zero over the nodes, so an exact
average cancels them, and `auto` then does not keep them.
"""

import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Objective
from dasgd_node.algorithm.method import Method, Step, finite_gradient
from dasgd_node.algorithm.mixing import Mixer, distance, is_sound
from dasgd_node.algorithm.settling import current_stepsize
from dasgd_node.algorithm.state import Progress, State
from dasgd_node.algorithm.stepsize import next_stepsize
from dasgd_node.topology.rounds import MIX_X_EVERY


class Paper(Method):
    """Algorithm 1 as printed, or Algorithm 2 where the gradients are exact.

    `auto` runs the same loop, and overrides the methods that follow it.
    """

    def begin(self, state: State, objective: Objective, mixer: Mixer) -> float | None:
        """Line 1."""
        g, loss, _ = finite_gradient(objective, state.x, state.progress.iteration)
        y1 = mixer.mix("y", g.clone(), len(g)) if self.adaptive else g
        state.shared["y1"] = y1
        state.corrections = {} if self.adaptive and mixer.exact else {"y1": y1 - g}
        state.progress.troubled |= loss is None
        self.observe(state)
        return loss

    def iterate(self, state: State, objective: Objective, mixer: Mixer) -> Step:
        """One pass of Lines 3-16."""
        progress, settings = state.progress, self.settings
        t, eta, x_old = progress.iteration, current_stepsize(progress), state.x
        probing = self.probes(progress)

        def at_old_point() -> Tensor | None:
            wanted = probing and not self.exact_gradients
            return finite_gradient(objective, x_old, t)[0] if wanted else None

        x = torch.add(x_old, self.direction(state), alpha=-eta) if eta else x_old.clone()  # Line 3
        if overflowed := not is_sound(x):
            x = x_old.clone()
        if self.mixes_x(t, mixer.exact):
            x, g_old = mixer.mix_during("x", x, at_old_point)  # Lines 4-7
        else:
            g_old = at_old_point()
        g, loss, statistics = finite_gradient(objective, x, t)
        gradients = {"y1": g} if g_old is None else {"y1": g, "y2": g_old}
        corrects = not (self.adaptive and mixer.exact)
        # Lines 8, 9
        starts = [self._corrected(state, name, gradients[name], corrects) for name in gradients]
        *trackers, statistics = mixer.mix_together(starts, statistics)  # Lines 10-14
        # With exact gradients y2 is the last y1, which makes this Algorithm 2.
        y1, y2 = trackers[0], state.y1 if g_old is None else trackers[1]
        if probing and eta:
            ratio = self.ratio(eta, x, x_old, y1, y2)  # Line 15
            eta = next_stepsize(eta, ratio, settings.beta, settings.r)  # Line 16
            progress.stepsize = min(eta, progress.ceiling or eta)

        if corrects:
            for (name, gradient), tracker in zip(gradients.items(), trackers, strict=True):
                state.corrections[name] = tracker - gradient
        state.shared.update(x=x, y1=y1)
        progress.iteration += 1
        progress.troubled |= overflowed or loss is None
        self.observe(state)
        return Step(loss, g, statistics)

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
        moved = distance(x, x_old)
        return eta * distance(y1, y2) / moved if moved else None

    def _corrected(self, state: State, name: str, gradient: Tensor, keep: bool) -> Tensor:
        """g + c, for mixing to overwrite. g itself serves if it is not needed again."""
        if name in state.corrections:
            return gradient + state.corrections[name]
        return gradient.clone() if keep or self.exact_gradients else gradient
