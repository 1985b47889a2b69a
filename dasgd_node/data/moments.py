"""Means and spreads over all peers: pooled exactly, or estimated from noisy histograms."""

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.special import ndtr, ndtri, softmax

from dasgd_node.data.comparison import noisy_unit_problems
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.problems import Problems
from dasgd_node.privacy.gate import Fact

# No mean, variance or category leaves a device unless this many of its people stand behind it.
FEWEST_PEOPLE = 5
# Inputs that a noisy estimate has standardised are clipped here, in case it is poor.
LIMIT = 4.0
# A cell is wild if it lies this many times the others' range beyond them, and if such cells make
# the deviation this many times as large. Its column is then clipped at WILD_LIMIT.
WILD_RANGES = 10
WILD_SPREAD = 3
WILD_LIMIT = 6.0
# Magnitudes are counted by sign and by power of two, from 2**-OCTAVES to 2**OCTAVES.
OCTAVES = 100
_ZERO, _GAP = 4 * OCTAVES + 2, 4 * OCTAVES + 3
# More columns than this get one scale in common.
MAX_COLUMNS = 1024
# A zoom counts values within this many deviations of the mean so far.
WINDOW = 4.0
MAX_ZOOMS = 6
MAX_BINS = 64
# How far the shapes that are fitted may be from a real histogram, as a fraction of the people.
MISFIT = 0.02
# With more noise than this fraction of the people, columns' magnitudes are often missed.
DOUBTFUL_NOISE = 0.25
log = logging.getLogger("dasgd")


class Moments(BaseModel):
    """Of each of several quantities, over `count` rows."""

    model_config = ConfigDict(allow_inf_nan=False)

    count: int = 0
    mean: list[float] = []
    variance: list[float] = []

    @classmethod
    def of(cls, values: np.ndarray, people: int, count: int | None = None) -> "Moments":
        """Of the columns of `values`, which stand for `count` rows if they are a sample."""
        count = len(values) if count is None else count
        if people < FEWEST_PEOPLE:
            return cls()
        mean, variance = values.mean(0, np.float64), values.var(0, np.float64)
        return cls(count=count, mean=mean.tolist(), variance=variance.tolist())

    @classmethod
    def pooled(cls, parts: Iterable["Moments"]) -> "Moments":
        shared = [part for part in parts if part.count]
        if not shared:
            return cls()
        counts = np.array([part.count for part in shared])
        shares = counts / counts.sum()
        means, variances = np.array([(part.mean, part.variance) for part in shared]).swapaxes(0, 1)
        mean = shares @ means
        variance = shares @ (variances + (means - mean) ** 2)
        return cls(count=int(counts.sum()), mean=mean.tolist(), variance=variance.tolist())

    @property
    def deviation(self) -> list[float]:
        """What to divide by: 1 for a constant, whose spread is only rounding."""
        spread = np.sqrt(self.variance)
        return np.where(spread > 1e-12 * np.abs(self.mean), spread, 1.0).tolist()


def wild_cells(values: np.ndarray, spread: float = WILD_SPREAD) -> np.ndarray:
    """A mask of the few values, such as 1e12 or -999999, that would spoil a column's scale."""
    wild = np.zeros(len(values), bool)
    if len(different := np.unique(values[~np.isnan(values)])) < 3:
        return wild
    # Each value counts once, so a code that recurs is as wild as a slip of the hand.
    trim = max(len(different) // 20, 2 if len(different) >= 10 else 1)
    low, high = different[trim], different[-1 - trim]
    wild |= values > high + WILD_RANGES * (high - low or high - different[0])
    wild |= values < low - WILD_RANGES * (high - low or different[-1] - low)
    if not 0 < wild.sum() <= max(1, len(values) // 5):
        return np.zeros_like(wild)
    return wild & (np.nanstd(values) > spread * np.nanstd(values[~wild]))


class Scale(BaseModel):
    """One column's estimate so far, and the fractions of its cells that are zero and missing."""

    model_config = ConfigDict(allow_inf_nan=False)

    mean: float
    deviation: float
    zeros: float
    gaps: float
    # Whether the values lie closer together than the histograms have resolved.
    narrow: bool
    # Whether noise leaves even their magnitude open.
    doubtful: bool

    @property
    def nonzero(self) -> float:
        return max(1 - self.zeros - self.gaps, MISFIT)


def noisy_scales(
    counter: NoisyCounter,
    columns: Sequence[np.ndarray],
    most: float,
    compared: Mapping[int, str] | None = None,
) -> list[Scale]:
    """Each column's centre and spread, for at most the share `most` and from no bounds at all.

    A column has one value a row or several, and NaN where it has none. A histogram by powers of
    two finds its magnitude. Linear histograms zoom in for as long as its values fall in a bin or
    two, as years do. Bounded moments around that estimate then correct it.

    `compared` names, by their places, the columns in which sites with other units are refused.
    """
    if len(columns) > MAX_COLUMNS:
        some = np.column_stack(columns[:: len(columns) // 256])
        return noisy_scales(counter, [some], most) * len(columns)
    scales, spent = _magnitudes(counter, columns, most, compared or {})
    for zoom in range(MAX_ZOOMS):
        if not (narrow := [place for place, scale in enumerate(scales) if scale.narrow]):
            break
        root = len(narrow) ** 0.5
        share = counter.share_for(0.02 / root, 0.35 * (most - spent))
        # The less noise there is, the more bins the people can be spread over.
        fitting = int(np.clip(counter.total / (counter.gate.noise(share) * root), 12, MAX_BINS))
        # Values that were in one bin twice over are likely to be closer still.
        bins = MAX_BINS if zoom else fitting
        counts = [counter.histogram(_bins(columns[p], scales[p], bins), bins) for p in narrow]
        fractions, noise, share = counter.release(Fact.MOMENTS, counts, 0.02, share)
        for place, scale in zip(
            narrow, _fit_zoom([scales[p] for p in narrow], fractions, noise), strict=True
        ):
            scales[place] = scale
        scales, spent = counter.adopt(scales, list[Scale]), spent + share
    return _corrected(counter, columns, list(map(_with_zeros, scales)), most - spent)


def _magnitudes(
    counter: NoisyCounter, columns: Sequence[np.ndarray], most: float, compared: Mapping[int, str]
) -> tuple[list[Scale], float]:
    """First estimates, and the share spent. Columns that stay in doubt are counted again."""
    counts = [counter.histogram(_octaves(column), _GAP + 1) for column in columns]
    fractions, noise, spent = counter.release(Fact.MOMENTS, counts, 0.004, 0.45 * most)
    if noise > DOUBTFUL_NOISE:
        log.warning(
            "%d people are too few to scale %d columns reliably at this epsilon; "
            "add people, use fewer columns or raise epsilon",
            counter.total,
            len(columns),
        )
    if compared:
        sizes = fractions[:, :_ZERO].reshape(len(columns), 2, -1).sum(1)
        problems, share = noisy_unit_problems(
            counter, compared, columns, sizes, noise * 2**0.5, 0.3 * (most - spent)
        )
        Problems(problems).refuse()
        spent += share
    noises = np.full(len(columns), noise)
    scales = counter.adopt(_fit_magnitudes(fractions, noises), list[Scale])
    for _ in range(2):
        if not (again := [place for place, scale in enumerate(scales) if scale.doubtful]):
            break
        chosen = [counts[place] for place in again]
        more, noise, share = counter.release(Fact.MOMENTS, chosen, 0.08, 0.45 * (most - spent))
        weights = noises[again] ** 2 / (noises[again] ** 2 + noise**2)
        fractions[again] += weights[:, None] * (more - fractions[again])
        noises[again] = noise * np.sqrt(weights)
        scales = counter.adopt(_fit_magnitudes(fractions, noises), list[Scale])
        spent += share
    return scales, spent


def _octaves(values: np.ndarray) -> np.ndarray:
    size = np.nan_to_num(np.abs(values, dtype=np.float64)).clip(2.0**-OCTAVES, 2.0**OCTAVES)
    codes = np.rint(np.log2(size)).astype(np.int64) + OCTAVES + (values < 0) * (2 * OCTAVES + 1)
    return np.where(np.isnan(values), _GAP, np.where(values == 0, _ZERO, codes))


def _bins(values: np.ndarray, scale: Scale, bins: int) -> np.ndarray:
    places = (_standardised(values, scale) / WINDOW + 1) * bins / 2
    codes = np.nan_to_num(places).clip(0, bins - 1).astype(np.int64)
    return np.where(np.isnan(values) | (values == 0), -1, codes)


def _standardised(values: np.ndarray, scale: Scale) -> np.ndarray:
    return np.subtract(values, scale.mean, dtype=np.float64) / scale.deviation


def _fit_magnitudes(fractions: np.ndarray, noise: np.ndarray) -> list[Scale]:
    """Weigh log-normal and normal shapes of every size against the histograms."""
    normal = ndtri((np.arange(64) + 0.5) / 64)
    skewed = [2 ** (width * normal) for width in (0.1, 0.25, 0.5, 0.8, 1.2, 1.8)]
    centred = [normal + shift for shift in (0, 0.7, -0.7, 1.5, -1.5)]
    shapes = np.array([*skewed, *(-shape for shape in skewed), *centred])
    usual = np.array([*[1.0] * len(skewed), *[0.05] * len(skewed), 1.0, *[0.15] * 4])
    powers = np.arange(-3 * OCTAVES, 3 * OCTAVES + 1) / 3
    samples = (shapes[:, None] * 2 ** powers[:, None]).reshape(-1, len(normal))
    expected = np.zeros((len(samples), _ZERO), np.float32)
    np.add.at(expected, (np.arange(len(samples))[:, None], _octaves(samples)), 1 / len(normal))
    zeros, gaps = (
        np.where(fractions[:, code] > 3.5 * noise, fractions[:, code].clip(max=1), 0)
        for code in (_ZERO, _GAP)
    )
    fit = _log_likelihood(fractions[:, :_ZERO], expected, 1 - zeros - gaps, noise[:, None])
    # Most quantities are within a few powers of ten of 1, and many are 1 where they are not 0.
    prior = np.outer(usual, (1 + ((powers - 2) / 8) ** 2) ** -2.5)
    prior[0, 3 * OCTAVES] += 0.05 * prior.sum()
    prior = (prior / prior.sum()).ravel().astype(np.float32)
    belief = softmax(fit + np.log(prior), axis=1)
    # Columns often resemble one another, so each takes the others' shapes as likely for itself.
    for _ in range(3):
        others = (belief.sum(0) - belief).clip(0)
        belief = softmax(fit + np.log(10 * prior + others), axis=1)
    means, deviations = _medians(belief, samples.mean(1), samples.std(1))
    narrow = (deviations < 0.25 * np.abs(means)) & (zeros < 0.1)
    sizes = np.log2(np.hypot(samples.mean(1), samples.std(1)))
    near = np.abs(sizes - np.log2(np.hypot(means, deviations))[:, None]) < 1.5
    doubtful = ((belief * near).sum(1) < 0.9) & (zeros + gaps < 0.5)
    # The first zoom must cover the whole power of two, wherever in it the fit has landed.
    deviations = np.where(narrow, np.maximum(deviations, 0.2 * np.abs(means)), deviations)
    return [
        Scale(mean=m, deviation=d, zeros=z, gaps=g, narrow=bool(n), doubtful=bool(unsure))
        for m, d, z, g, n, unsure in zip(
            means, deviations, zeros, gaps, narrow, doubtful, strict=True
        )
    ]


def _fit_zoom(scales: Sequence[Scale], fractions: np.ndarray, noise: float) -> list[Scale]:
    """Weigh normal shapes against the histograms, in units of the deviations so far."""
    bins = fractions.shape[1]
    width = 2 * WINDOW / bins
    grid = np.meshgrid(np.linspace(-WINDOW, WINDOW, 4 * bins + 1), np.geomspace(width / 5, 2.5, 16))
    centres, spreads = (axis.ravel() for axis in grid)
    edges = np.array([-np.inf, *np.linspace(-WINDOW, WINDOW, bins + 1)[1:-1], np.inf])
    expected = np.diff(ndtr((edges - centres[:, None]) / spreads[:, None]))
    nonzero = np.array([scale.nonzero for scale in scales])
    fit = _log_likelihood(fractions, expected, nonzero, noise)
    means, deviations = _medians(softmax(fit - centres**2 / 4, axis=1), centres, spreads)
    # A peak that leaves many people out is one common value, and not the whole column.
    peaked = (fractions[:, 1:] + fractions[:, :-1]).max(1) > 0.9 * nonzero - 3 * noise
    narrow = peaked & (deviations < 0.5 * width)
    # The outer bins have no end. If most people are in one, look further out on that side.
    side = np.diff((fractions[:, [0, -1]] > (0.5 * nonzero + noise)[:, None]).astype(int))[:, 0]
    means = np.where(side, 2 * WINDOW * side, means)
    deviations, narrow = np.where(side, 1.5, deviations), narrow | (side != 0)
    return [
        scale.model_copy(
            update={
                "mean": float(scale.mean + mean * scale.deviation),
                "deviation": float(max(deviation, 0.4 * width) * scale.deviation),
                "narrow": bool(again),
            }
        )
        for scale, mean, deviation, again in zip(scales, means, deviations, narrow, strict=True)
    ]


def _log_likelihood(
    found: np.ndarray, expected: np.ndarray, mass: np.ndarray, noise: np.ndarray | float
) -> np.ndarray:
    """Of each row of `found`, if it were its `mass` times each row of `expected`, plus noise."""
    mass = mass.clip(MISFIT)[:, None].astype(expected.dtype)
    fit = mass * (found.astype(expected.dtype) @ expected.T - mass * (expected**2).sum(1) / 2)
    return fit / (noise**2 + (MISFIT * mass) ** 2)


def _medians(
    belief: np.ndarray, means: np.ndarray, deviations: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `belief`, the median mean and the median distance of values from it."""

    def median(values: np.ndarray, weights: np.ndarray) -> float:
        order = values.argsort()
        return float(values[order[np.searchsorted(weights[order].cumsum(), weights.sum() / 2)]])

    found = []
    for weights in belief:
        likely = weights > 1e-3 * weights.max()
        centre = median(means[likely], weights[likely])
        distances = np.hypot(deviations[likely], means[likely] - centre)
        found.append((centre, median(distances, weights[likely])))
    return np.array(found)[:, 0], np.array(found)[:, 1]


def _with_zeros(scale: Scale) -> Scale:
    """The histograms set zeros aside. A few of them are outliers, and many are part of the data."""
    if scale.zeros < 0.1:
        return scale
    rest = scale.nonzero / (scale.nonzero + scale.zeros)
    variance = rest * scale.deviation**2 + rest * (1 - rest) * scale.mean**2
    return scale.model_copy(update={"mean": rest * scale.mean, "deviation": variance**0.5})


def _corrected(
    counter: NoisyCounter, columns: Sequence[np.ndarray], scales: list[Scale], most: float
) -> list[Scale]:
    """Release the mean of exp(i w z), which has length 1 for any standardised value z.

    For a normal column it is exp(i w mean - (w deviation)^2 / 2). A smaller w comes nearer to the
    plain moments of any other, and a larger one stands out better from the noise.
    """
    root = len(columns) ** 0.5
    share = counter.share_for(0.002 / root, most)
    w = float(np.clip((8 * counter.gate.noise(share) * root / counter.total) ** 0.5, 0.3, 0.9))
    sums = []
    for column, scale in zip(columns, scales, strict=True):
        angles = (w * _standardised(column, scale)).clip(-2.5, 2.5)
        sums.append(np.array([counter.sum(np.nan_to_num(f(angles))) for f in (np.cos, np.sin)]))
    fractions, noise, _ = counter.release(Fact.MOMENTS, sums, 0.002, share)
    grid = np.meshgrid(np.linspace(-3, 3, 121), np.geomspace(0.25, 6, 81))
    centres, spreads = (axis.ravel() for axis in grid)
    expected = np.exp(1j * w * centres - (w * spreads) ** 2 / 2)
    log_prior = -((centres / 0.7) ** 2 + (np.log(spreads) / 0.45) ** 2) / 2
    corrected = []
    for scale, (cosine, sine) in zip(scales, fractions, strict=True):
        misses = np.abs(cosine + 1j * sine - (1 - scale.gaps) * expected)
        belief = softmax(log_prior - misses**2 / (2 * noise**2 + 1e-5))
        mean = float(scale.mean + belief @ centres * scale.deviation)
        deviation = max(float(belief @ spreads * scale.deviation), 1e-12 * abs(mean))
        corrected.append(scale.model_copy(update={"mean": mean, "deviation": deviation}))
    return counter.adopt(corrected, list[Scale])
