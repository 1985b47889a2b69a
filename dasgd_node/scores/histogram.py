"""A histogram whose bins follow the data, so that sites need not agree on them beforehand.

Fixed bins cannot tell apart the answers of a model that is very sure or very unsure. Here a bin
is a stretch of ranks, and stands at the median of its values. Bins are narrowest at the top,
where a few false alarms decide the precision for a rare class.
"""

import numpy as np
from pydantic import model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import Array, CountArray, Message, require_shape

# No bin holds much more than 1 / EVEN_BINS of all rows, or 1 / TOP_BINS of the rows above it.
EVEN_BINS, TOP_BINS = 320, 80
MOST_BINS = 4096


class Histogram(Message):
    """`counts` rows lie at each of the `values`, which rise."""

    values: Array
    counts: CountArray

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require_shape(self.values, min(self.values.size, MOST_BINS))
        require_shape(self.counts, len(self.values))
        if (np.diff(self.values) <= 0).any():
            raise ValueError("has bins that are out of order")
        return self

    @classmethod
    def of(cls, values: np.ndarray) -> "Histogram":
        return cls._thinned(*np.unique(values, return_counts=True))

    @property
    def total(self) -> float:
        return float(self.counts.sum())

    def merged(self, other: "Histogram") -> "Histogram":
        values = np.union1d(self.values, other.values)
        return self._thinned(values, self.at(values) + other.at(values))

    def at(self, values: np.ndarray) -> np.ndarray:
        """The counts at rising `values`, among which all of this histogram's are."""
        counts = np.zeros(len(values))
        counts[np.searchsorted(values, self.values)] = self.counts
        return counts

    def quantiles(self, most: int) -> np.ndarray:
        """Up to `most` values that cut the rows into like parts. The last is the largest."""
        if len(self.values) <= most:
            return self.values
        below = np.cumsum(self.counts)
        return np.unique(self.values[np.searchsorted(below, np.linspace(0, below[-1], most))])

    @classmethod
    def _thinned(cls, values: np.ndarray, counts: np.ndarray) -> "Histogram":
        if len(values) <= EVEN_BINS + TOP_BINS or not counts.any():
            return cls(values=values[:MOST_BINS], counts=counts[:MOST_BINS])
        below = np.cumsum(counts)
        above = below[-1] - below + counts / 2
        bins = np.floor(EVEN_BINS * above / below[-1] + TOP_BINS * np.log1p(above / TOP_BINS))
        starts = np.flatnonzero(np.diff(bins, prepend=-1))
        sizes = np.add.reduceat(counts, starts)
        # A bin of an even size has two medians. Taking them in turn keeps the ranks unbiased.
        middles = below[starts] - counts[starts] + sizes / 2 + np.arange(len(starts)) % 2 / 4
        places = np.searchsorted(below, middles).clip(starts, np.append(starts[1:], len(bins)) - 1)
        return cls(values=values[places], counts=sizes)
