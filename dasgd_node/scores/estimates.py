"""A score with its 95% interval, and the ways in which intervals are found."""

import math
from collections.abc import Iterable, Mapping
from statistics import NormalDist, fmean

from dasgd_node.scores.arrays import Message

Z = NormalDist().inv_cdf(0.975)


class Estimate(Message):
    value: float
    low: float
    high: float


Estimates = dict[str, Estimate]


def defined(found: Mapping[str, Estimate | None]) -> Estimates:
    return {name: estimate for name, estimate in found.items() if estimate}


def proportion(part: float, whole: float) -> Estimate | None:
    """With Wilson's interval, which also holds near 0 and 1."""
    if whole < 1e-6:
        return None
    share, pull = min(part / whole, 1), Z * Z / whole
    middle = (share + pull / 2) / (1 + pull)
    reach = math.sqrt(pull * share * (1 - share) + pull * pull / 4) / (1 + pull)
    low, high = max(middle - reach, 0), min(middle + reach, 1)
    return Estimate(value=share, low=min(low, share), high=max(high, share))


def share_with_variance(share: float, variance: float, fewest: float) -> Estimate | None:
    """Wilson's interval for as many rows as would give this variance.

    A perfect score has no variance, and then the `fewest` rows behind it stand in.
    """
    share = min(max(share, 0), 1)
    telling = variance > 1e-18 and 1e-12 < share < 1 - 1e-12
    rows = share * (1 - share) / variance if telling else fewest
    return proportion(share * rows, rows)


def positive_mean(total: float, squares: float, rows: float) -> Estimate | None:
    """The mean of values that are never negative. Such means are skewed, so on a log scale."""
    if rows < 2:
        return None
    mean = max(total / rows, 0)
    error = math.sqrt(max(squares / rows - mean * mean, 0) / (rows - 1))
    factor = math.exp(Z * min(error / mean, 1)) if mean else 1
    return Estimate(value=mean, low=mean / factor, high=mean * factor)


def averaged(parts: Iterable[Estimates], names: Iterable[str]) -> Estimates:
    """Each score's mean over the parts that have it.

    The parts rest on the same rows. Means of their bounds hold however they are correlated.
    """
    parts = list(parts)
    found = {name: [part[name] for part in parts if name in part] for name in names}
    return {
        name: Estimate(
            value=fmean(e.value for e in some),
            low=fmean(e.low for e in some),
            high=fmean(e.high for e in some),
        )
        for name, some in found.items()
        if some
    }
