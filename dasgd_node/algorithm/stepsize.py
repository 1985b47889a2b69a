"""Line 16."""

import math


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
