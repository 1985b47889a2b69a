"""How far a mean over seeds can be trusted."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import stdtrit


def mean_and_margin(values: ArrayLike) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The mean over the first axis, and half the width of its 95% interval by Student's t.

    Values that are None or not finite are left out. A mean of none, and a margin of one, is NaN.
    """
    samples = np.asarray(values, dtype=float)
    known = np.isfinite(samples)
    count = known.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = samples.sum(axis=0, where=known) / count
        variance = np.square(samples - mean).sum(axis=0, where=known) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
