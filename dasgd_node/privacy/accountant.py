"""What a series of Gaussian releases costs in epsilon, by Opacus's accountants.

Two data sets are neighbours if one has a person more. Opacus takes a second to import, so each
function does that itself.
"""

import functools
import importlib
import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from dasgd_node.errors import InputError

# The numerical accountant's bound lies above the truth by about this share.
TOLERANCE = 0.002
# The most points on its grid, which bounds its time. Long runs get a slightly looser bound.
MAX_GRID = 2**18
# Below this range it is slow. Above it, its exponentials lose their digits.
NUMERICAL_RANGE = (0.03, 50)
# Opacus's formula for one Gaussian release looks for epsilon up to 500.
MAX_EXACT_EPSILON = 400
RENYI_ORDERS = (1.01, 1.1, 1.25, 1.5, 1.75, 2.5, *range(2, 17), 20, 24, 32, 48, 64, 128, 256, 512)

# Opacus's record of releases: the noise multiplier, the sampling rate and their number.
History = tuple[tuple[float, float, int], ...]


class Release(BaseModel):
    """`count` noisy sums, each over a fresh sample that holds a person with probability `rate`.

    `sigma` is the noise's standard deviation over the most that one person adds to the sum's norm.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    sigma: float = Field(gt=0)
    rate: float = Field(default=1.0, gt=0, le=1)
    count: int = Field(default=1, ge=0)


def epsilon(releases: Iterable[Release], delta: float) -> float:
    """An upper bound on the epsilon of all the releases together."""
    _require_delta(delta)
    counts: Counter[tuple[float, float]] = Counter()
    for release in releases:
        counts[release.sigma, release.rate] += release.count
    history = [(sigma, rate, n) for (sigma, rate), n in sorted(counts.items()) if n and rate < 1]
    # Unsampled Gaussian releases compose to exactly one.
    if precision := sum(n / sigma**2 for (sigma, rate), n in counts.items() if rate == 1):
        history.append((precision**-0.5, 1.0, 1))
    return _least_bound(tuple(history), delta) if history else 0.0


def gaussian_sigma(epsilon: float, delta: float) -> float:
    """The noise multiplier of one unsampled release that spends the whole budget."""
    _require_delta(delta)
    if not 0 < epsilon < math.inf:
        raise InputError(f"epsilon must be a positive number, not {epsilon}")
    low, high = 1e-9, 1e12
    while high / low > 1 + 1e-9:
        middle = math.sqrt(low * high)
        if _least_bound(((middle, 1.0, 1),), delta) > epsilon:
            low = middle
        else:
            high = middle
    # The margin keeps a budget that is split into shares from passing epsilon by rounding.
    return high * (1 + 1e-9)


def _require_delta(delta: float) -> None:
    if not 0 < delta < 1:
        raise InputError(f"delta must lie between 0 and 1, not {delta}")


@functools.lru_cache(maxsize=256)
def _least_bound(history: History, delta: float) -> float:
    _import_opacus()
    # Opacus warns of the logarithms of zero and the extreme orders that it then copes with.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        bound = _without_sampling(history, delta)
        if bound == math.inf or any(rate < 1 for _, rate, _ in history):
            bound = min(bound, _renyi(history, delta))
            if NUMERICAL_RANGE[0] < bound < NUMERICAL_RANGE[1] and history[0][1] < 1:
                bound = min(bound, _numerical(history, delta, bound))
    return max(float(bound), 0.0)


@functools.cache
def _import_opacus() -> None:
    """Opacus sets up the root logger as it is imported, unless that has a handler already."""
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        importlib.import_module("opacus")
    finally:
        logging.root.removeHandler(handler)


def _without_sampling(history: History, delta: float) -> float:
    """Exact if every rate is 1, and otherwise a bound, since sampling only adds privacy."""
    from opacus.accountants.analysis.gdp import delta_eps_mu, eps_from_mu

    mu = math.sqrt(sum(count / sigma**2 for sigma, _, count in history))
    if delta_eps_mu(eps=0, mu=mu) <= delta:
        return 0.0
    if delta_eps_mu(eps=MAX_EXACT_EPSILON, mu=mu) > delta:
        return math.inf
    return float(eps_from_mu(mu=mu, delta=delta))


def _renyi(history: History, delta: float) -> float:
    from opacus.accountants import RDPAccountant

    accountant = RDPAccountant()
    accountant.history = list(history)
    return float(accountant.get_epsilon(delta, alphas=list(RENYI_ORDERS)))


def _numerical(history: History, delta: float, rough: float) -> float:
    """The PRV accountant of Gopi et al. (2021), or infinity where its arithmetic gives out."""
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = list(history)
    # Opacus's grid is about this wide, and its mesh is the error over `fineness`.
    width = 2 * (1.5 * rough + 3)
    fineness = math.sqrt(sum(count for *_, count in history) * math.log(12_000 / delta) / 2)
    error = max(TOLERANCE * rough, width * fineness / MAX_GRID)
    if error >= min(rough, 1):
        return math.inf
    try:
        found = float(accountant.get_epsilon(delta, eps_error=error))
    except (ArithmeticError, RuntimeError, ValueError):
        return math.inf
    return found if found > 0 else math.inf
