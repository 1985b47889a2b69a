"""Several iterations between exchanges, for links that cannot carry one each.

A node steps along y1 = g + c, with its correction c held still. At each exchange the nodes average
x, and c moves towards how far the node's mean gradient has been from the network's, as in SCAFFOLD
(Karimireddy et al. 2020). The corrections still sum to zero.
"""

from collections.abc import Collection
from statistics import fmean

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from dasgd_node.algorithm.averaging import follow
from dasgd_node.algorithm.interfaces import Objective
from dasgd_node.algorithm.method import Method, Step, finite_gradient
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import Progress, State
from dasgd_node.algorithm.stepsize import shared_stepsize

# The share of a correction that each exchange replaces. A few batches give a noisy one.
CORRECTION_RATE = 0.5
# The rise in loss that counts as drift: a share of the loss, and one of the first loss.
DRIFT = 0.1
LEAST_DRIFT = 0.02


class Losses(BaseModel):
    """One node's loss on one batch, at its own x and at the average."""

    before: float = Field(ge=-1e100, le=1e100)
    after: float = Field(ge=-1e100, le=1e100)


def exchange_is_due(progress: Progress, steps: int) -> bool:
    """The corrections start from nothing, so the first exchanges come sooner."""
    return progress.unshared >= min(steps, max(2, 2 * progress.last_unshared))


def iterate(method: Method, state: State, objective: Objective, mixer: Mixer) -> Step:
    """One iteration alone."""
    state.progress.unshared += 1
    step, kept = method.iterate(state, objective, mixer.alone()), state.corrections
    if "mean" not in kept:
        kept["mean"] = torch.zeros_like(step.gradient)
    kept["mean"].lerp_(step.gradient, 1 / state.progress.unshared)
    return step


def exchange(state: State, objective: Objective, mixer: Mixer) -> tuple[Tensor, Losses]:
    """Also returns the network's statistics. If it raises, the state is as it was."""
    progress, kept = state.progress, state.corrections
    loss_before = finite_gradient(objective, state.x, progress.iteration)[1]
    x = mixer.mix("x", state.x.clone(), len(state.x))
    # Only at one and the same x do the nodes' statistics show how their data differ.
    loss_after, statistics = finite_gradient(objective, x, progress.iteration)[1:]
    mean, statistics = mixer.mix_together([kept["mean"].clone()], statistics)
    progress.stepsize, state.shared["x"] = shared_stepsize(progress, mixer), x
    before = kept.get("y1", mean.new_zeros(()))
    kept["y1"] = kept["y2"] = torch.lerp(before, mean - kept["mean"], CORRECTION_RATE)
    follow(state, progress.unshared)
    progress.unshared, progress.last_unshared = 0, progress.unshared
    return statistics, Losses(before=loss_before or 0, after=loss_after or 0)


def have_drifted(losses: Collection[Losses], progress: Progress) -> bool:
    """Whether averaging undid the steps, as it does when each node fits only its own classes.

    Where the nodes' data are alike, it removes noise and so lowers the loss.
    """
    before, after = fmean(own.before for own in losses), fmean(own.after for own in losses)
    first = progress.first_losses.get("train_loss", 0)
    return after - before > DRIFT * abs(before) + LEAST_DRIFT * abs(first)
