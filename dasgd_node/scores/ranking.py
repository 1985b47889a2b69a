"""How well a probability ranks the rows that have an outcome, and whether it means what it says."""

import math

import numpy as np
from pydantic import model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import CountArray, Message, added, require_shape
from dasgd_node.scores.estimates import (
    Estimate,
    Estimates,
    Z,
    defined,
    positive_mean,
    proportion,
    share_with_variance,
)
from dasgd_node.scores.histogram import Histogram
from dasgd_node.scores.scorecard import CURVE_POINTS, CalibrationBin, Curves

CALIBRATION_BINS = 10
RANKING_SCORES = ("auroc", "average_precision", "brier", "calibration_error")


class Ranking(Message):
    """The probabilities given to the rows with one outcome, and to the rows without it."""

    positives: Histogram
    negatives: Histogram
    # For each tenth of the probabilities' range: the rows, the positives, and the sums of the
    # probability, the squared error and its square.
    calibration: CountArray

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require_shape(self.calibration, 5, CALIBRATION_BINS)
        return self

    @classmethod
    def of(cls, outcomes: np.ndarray, probabilities: np.ndarray) -> "Ranking":
        """`outcomes` is a mask of the positive rows."""
        probabilities = np.ascontiguousarray(probabilities)
        return cls(
            positives=Histogram.of(probabilities[outcomes]),
            negatives=Histogram.of(probabilities[~outcomes]),
            calibration=_calibration_sums(outcomes, probabilities, 1.0),
        )

    @classmethod
    def of_bins(cls, positives: Histogram, negatives: Histogram) -> "Ranking":
        """Where nothing is known of the rows but their bins, whose values are log-odds."""
        outcomes = np.repeat([True, False], [len(positives.values), len(negatives.values)])
        values = probabilities_of(np.append(positives.values, negatives.values))
        sums = _calibration_sums(outcomes, values, np.append(positives.counts, negatives.counts))
        return cls(positives=positives, negatives=negatives, calibration=sums)

    def merged(self, other: "Ranking") -> "Ranking":
        return Ranking(
            positives=self.positives.merged(other.positives),
            negatives=self.negatives.merged(other.negatives),
            calibration=added(self.calibration, other.calibration),
        )

    def scores(self) -> Estimates:
        rows, positives, expected, errors, squares = self.calibration
        found = {"brier": positive_mean(errors.sum(), squares.sum(), rows.sum())}
        if (total := rows.sum()) >= 1:
            gap = np.abs(positives - expected).sum() / total
            # Chance alone leaves a gap in each bin, so the bins' errors add up undiminished.
            reach = np.sqrt(errors).sum() / total + Z * math.sqrt(errors.sum()) / total
            low, high = max(gap - reach, 0), gap + Z * math.sqrt(errors.sum()) / total
            found["calibration_error"] = Estimate(value=gap, low=low, high=max(min(high, 1), gap))
        if self._has_both:
            hits, alarms = self._from_the_top()
            precise = hits @ (hits.cumsum() / (hits + alarms).cumsum())
            # The binomial interval over the positives, as in Boyd, Eng and Page (2013).
            found["average_precision"] = proportion(precise, hits.sum())
            found["auroc"] = _area(hits, alarms)
        return defined(found)

    def curves(self, points: int = CURVE_POINTS) -> Curves | None:
        if not self._has_both:
            return None
        hits, alarms = (counts.cumsum() for counts in self._from_the_top())
        recall, false, precision = hits / hits[-1], alarms / alarms[-1], hits / (hits + alarms)
        return Curves(
            roc=[(0, 0), *_thinned(false, recall, points)],
            precision_recall=_thinned(recall, precision, points),
            calibration=[
                CalibrationBin(samples=round(rows), predicted=min(sum_ / rows, 1), observed=share)
                for rows, positives, sum_ in self.calibration[:3].T.tolist()
                if round(rows) and (share := proportion(positives, rows))
            ],
        )

    @property
    def _has_both(self) -> bool:
        return min(self.positives.total, self.negatives.total) >= 1

    def _from_the_top(self) -> tuple[np.ndarray, np.ndarray]:
        """The positives and the negatives at each probability, the highest first."""
        values = np.union1d(self.positives.values, self.negatives.values)
        hits, alarms = self.positives.at(values)[::-1], self.negatives.at(values)[::-1]
        return hits[hits + alarms > 0], alarms[hits + alarms > 0]


def probabilities_of(log_odds: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(log_odds / 2)) / 2


def _calibration_sums(
    outcomes: np.ndarray, probabilities: np.ndarray, weights: np.ndarray | float
) -> np.ndarray:
    bins = (np.ceil(probabilities * CALIBRATION_BINS) - 1).clip(0).astype(np.intp)
    errors = np.square(probabilities - outcomes)
    columns = np.ones(len(bins)), outcomes, probabilities, errors, errors * errors
    return np.array([np.bincount(bins, weights * part, CALIBRATION_BINS) for part in columns])


def _area(hits: np.ndarray, alarms: np.ndarray) -> Estimate | None:
    """The area under the ROC curve, with the variance of DeLong et al. (1988)."""
    positives, negatives = hits.sum(), alarms.sum()
    beats = 1 - (alarms.cumsum() - alarms / 2) / negatives
    beaten_by = (hits.cumsum() - hits / 2) / positives
    area = hits @ beats / positives
    variance = sum(
        counts @ np.square(shares - area) / (total * max(total - 1, 1))
        for counts, shares, total in ((hits, beats, positives), (alarms, beaten_by, negatives))
    )
    fewest = min(positives, negatives)
    # A handful of rows says little of their own spread, so one more row of the worst kind joins.
    return share_with_variance(area, variance + area * (1 - area) / fewest**2, fewest)


def _thinned(x: np.ndarray, y: np.ndarray, points: int) -> list[tuple[float, float]]:
    """Points at even steps along a curve."""
    along = np.cumsum(np.abs(np.diff(x, prepend=x[0])) + np.abs(np.diff(y, prepend=y[0])))
    kept = np.unique(np.searchsorted(along, np.linspace(0, along[-1], points)))
    return list(zip(x[kept].round(4).tolist(), y[kept].round(4).tolist(), strict=True))
