"""Line 16, and keeping the nodes' stepsizes together."""

import math

import torch

from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import Progress


def next_stepsize(eta: float, ratio: float | None, beta: float, r: float) -> float:
    """min(beta * eta, 0.7 * sqrt(r) * eta / sqrt([ratio^2 - 1]+)), where `ratio` is eta * L.

    `ratio` is None where Line 15 is 0/0. The stepsize is then held, since growing it while
    nothing moves ends in an overflow.
    """
    if ratio is None:
        return eta
    excess = ratio * ratio - 1
    if excess <= 0:
        return beta * eta
    return eta * min(beta, 0.7 * math.sqrt(r / excess))


def shared_stepsize(progress: Progress, mixer: Mixer) -> float:
    """The mean of the nodes' stepsizes, within this node's ceiling."""
    mean = float(mixer.mix("y", torch.tensor([progress.stepsize], dtype=torch.float64)))
    return min(max(mean, 0.0), progress.ceiling or math.inf)
