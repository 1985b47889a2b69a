"""Several iterations between exchanges, for links that cannot carry one each.

A node steps along y1 = g + c, with its correction c held still. At each exchange the nodes average
x, and c moves towards how far the node's mean gradient has been from the network's, as in SCAFFOLD
(Karimireddy et al. 2020). The corrections still sum to zero. The objective's statistics are
corrected in the same way.
"""

from dataclasses import replace

import torch

from dasgd_node.algorithm.interfaces import Objective
from dasgd_node.algorithm.method import Method, Step
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import State

# The share of a correction that each exchange replaces. A few batches give a noisy one.
CORRECTION_RATE = 0.5


def iterate(method: Method, state: State, objective: Objective, mixer: Mixer, steps: int) -> Step:
    """One iteration, after an exchange if one is due. If that raises, the state is as it was."""
    progress, kept = state.progress, state.corrections
    # The corrections start from nothing, so the first exchanges come sooner.
    if progress.unshared >= min(steps, max(2, 2 * progress.last_unshared)):
        _exchange(state, mixer)
    step = method.iterate(state, objective, mixer.alone())
    seen = torch.cat([step.gradient, step.statistics])
    progress.unshared += 1
    kept["mean"] = kept.get("mean", seen).lerp_(seen, 1 / progress.unshared)
    return replace(step, statistics=step.statistics + kept.get("statistics", 0))


def _exchange(state: State, mixer: Mixer) -> None:
    progress, kept, length = state.progress, state.corrections, len(state.x)
    x = mixer.mix("x", torch.cat([state.x, state.x.new_tensor([progress.stepsize])]), length)
    gap = mixer.mix("y", kept["mean"].clone(), length).sub_(kept["mean"])
    state.shared["x"], progress.stepsize = x[:length], max(float(x[length]), 0.0)
    before = kept.get("y1", gap.new_zeros(()))
    kept["y1"] = kept["y2"] = torch.lerp(before, gap[:length], CORRECTION_RATE)
    kept["statistics"] = gap[length:].clone()
    progress.unshared, progress.last_unshared = 0, progress.unshared
