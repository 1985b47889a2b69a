"""The paper's Algorithm 1, from one node's side.

A tracker is kept as its last gradient plus a correction, y = g + c. Line 8's
`y1 + g_new - g_old` is then `g_new + c`. The corrections sum to zero over the nodes, so an exact
average cancels them, and `auto` then does not keep them.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Objective
from dasgd_node.algorithm.mixing import Mixer, is_sound
from dasgd_node.algorithm.presets import Paper
from dasgd_node.algorithm.settling import current_stepsize
from dasgd_node.algorithm.state import State
from dasgd_node.algorithm.stepsize import next_stepsize


@dataclass(frozen=True)
class Step:
    """What an iteration leaves for the node. `loss` is None if it was not finite."""

    loss: float | None
    gradient: Tensor
    # The objective's statistics, averaged over the nodes.
    statistics: Tensor


def begin(state: State, preset: Paper, objective: Objective, mixer: Mixer) -> float | None:
    """Line 1, which returns the loss. It runs again whenever the members change."""
    g, loss, _ = _finite_gradient(objective, state.x, state.progress.iteration)
    y1 = mixer.mix("y", g.clone()) if preset.adaptive else g
    state.shared["y1"] = y1
    state.corrections = {} if preset.adaptive and mixer.exact else {"y1": y1 - g}
    state.progress.troubled |= loss is None
    preset.observe(state)
    return loss


def iterate(state: State, preset: Paper, objective: Objective, mixer: Mixer) -> Step:
    """One pass of Lines 3-16. If an exchange raises, the state is as it was."""
    progress, settings = state.progress, preset.settings
    t, eta, x_old = progress.iteration, current_stepsize(progress), state.x
    probing = preset.probes(progress)

    def at_old_point() -> Tensor | None:
        wanted = probing and not preset.exact_gradients
        return _finite_gradient(objective, x_old, t)[0] if wanted else None

    x = torch.add(x_old, preset.direction(state), alpha=-eta) if eta else x_old.clone()  # Line 3
    if overflowed := not is_sound(x):
        x = x_old.clone()
    if preset.mixes_x(t, mixer.exact):
        x, g_old = mixer.mix_during("x", x, at_old_point)  # Lines 4-7
    else:
        g_old = at_old_point()
    g, loss, statistics = _finite_gradient(objective, x, t)
    gradients = {"y1": g} if g_old is None else {"y1": g, "y2": g_old}
    starts = [
        gradient + state.corrections[name] if name in state.corrections else gradient  # Lines 8, 9
        for name, gradient in gradients.items()
    ]
    *trackers, statistics = _mix_together(mixer, [*starts, statistics])  # Lines 10-14
    # With exact gradients y2 is the last y1, which makes this Algorithm 2.
    y1, y2 = trackers[0], state.y1 if g_old is None else trackers[1]
    if probing and eta:
        ratio = preset.ratio(eta, x, x_old, y1, y2)  # Line 15
        eta = next_stepsize(eta, ratio, settings.beta, settings.r)  # Line 16
        progress.stepsize = min(eta, progress.ceiling or eta)

    if not (preset.adaptive and mixer.exact):
        for (name, gradient), tracker in zip(gradients.items(), trackers, strict=True):
            state.corrections[name] = tracker - gradient
    state.shared.update(x=x, y1=y1)
    progress.iteration += 1
    progress.troubled |= overflowed or loss is None
    preset.observe(state)
    return Step(loss, g, statistics)


def _finite_gradient(
    objective: Objective, x: Tensor, iteration: int
) -> tuple[Tensor, float | None, Tensor]:
    """The objective's answer, or zeros in place of one that must not reach a neighbour."""
    g, loss, statistics = objective.gradient(x, iteration)
    if math.isfinite(loss) and is_sound(g) and is_sound(statistics):
        return g, loss, statistics
    return torch.zeros_like(g), None, torch.zeros_like(statistics)


def _mix_together(mixer: Mixer, vectors: list[Tensor]) -> tuple[Tensor, ...]:
    return mixer.mix("y", torch.cat(vectors)).split([len(vector) for vector in vectors])
