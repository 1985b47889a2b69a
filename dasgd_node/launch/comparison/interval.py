"""The mean over seeds, and its 95% confidence interval by Student's t."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import stdtrit


def mean_and_margin(samples: ArrayLike) -> tuple[Any, Any]:
    """The interval is mean ± margin. Axis 0 runs over the seeds, so whole curves work too.

    Samples that are None or not finite are left out. The margin of fewer than two is NaN, and so
    is the mean of none.
    """
    values = np.asarray(samples, dtype=float)
    known = np.isfinite(values)
    count = known.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = values.sum(axis=0, where=known) / count
        variance = np.square(values - mean).sum(axis=0, where=known) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
