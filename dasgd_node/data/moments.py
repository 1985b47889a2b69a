"""Means and variances that peers pool without showing a row."""

from collections.abc import Iterable

import numpy as np
from pydantic import BaseModel, ConfigDict

# No mean, variance or category leaves a device unless this many of its people stand behind it.
FEWEST_PEOPLE = 5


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
