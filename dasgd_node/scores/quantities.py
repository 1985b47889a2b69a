"""Sums and scores for a regression on one target or several."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import Array, Message, added, require_shape
from dasgd_node.scores.estimates import Estimate, Estimates, Z, averaged, defined, positive_mean
from dasgd_node.scores.scorecard import MOST_PARTS, Part, Rows, Scorecard, named

# With d for a target less its mean and e for the error, a row's terms are 1, d, d², |e| and e².
ONE, GAP, GAP_SQUARED, ERROR, ERROR_SQUARED = range(TERMS := 5)


class QuantityCounts(Message):
    """For each target, its mean and the sums of the products of each two of the rows' terms."""

    task: Literal["quantities"] = "quantities"
    rows: Rows
    means: Array
    products: Array

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require_shape(self.means, count := min(self.means.size, MOST_PARTS) or 1)
        require_shape(self.products, count, TERMS, TERMS)
        return self

    @classmethod
    def of(cls, targets: ArrayLike, predictions: ArrayLike) -> "QuantityCounts":
        """Both have one value a row, or a column for each target."""
        truth, answers = (np.asarray(part, np.float64) for part in (targets, predictions))
        truth, answers = (part[:, None] if part.ndim == 1 else part for part in (truth, answers))
        require_shape(answers, *truth.shape)
        means, products = truth.sum(0) / max(len(truth), 1), []
        for gaps, errors in zip((truth - means).T, np.abs(answers - truth).T, strict=True):
            terms = np.array([np.ones(len(gaps)), gaps, gaps * gaps, errors, errors * errors])
            products.append(terms @ terms.T)
        return cls(rows=len(truth), means=means, products=np.array(products))

    def merged(self, other: "QuantityCounts") -> "QuantityCounts":
        rows = self.rows + other.rows
        means = self.means + added(-self.means, other.means) * (other.rows / max(rows, 1))
        products = self._about(means) + other._about(means)
        return QuantityCounts(rows=rows, means=means, products=products)

    def scorecard(self, names: list[str] | None = None) -> Scorecard:
        """Several targets are averaged with equal weights."""
        parts = [
            Part(name=name, samples=self.rows, scores=_scores(products, self.rows))
            for name, products in zip(named(names, len(self.means)), self.products, strict=True)
        ]
        scores = averaged((p.scores for p in parts), ("r2", "mae", "rmse", "baseline_rmse"))
        return Scorecard(task="quantities", samples=self.rows, scores=scores, parts=parts)

    def _about(self, means: np.ndarray) -> np.ndarray:
        """The products with d measured from other means, which maps the terms linearly."""
        shift, change = self.means - means, np.tile(np.eye(TERMS), (len(means), 1, 1))
        change[:, GAP, ONE] = shift
        change[:, GAP_SQUARED, ONE] = shift * shift
        change[:, GAP_SQUARED, GAP] = 2 * shift
        return change @ self.products @ change.transpose(0, 2, 1)


def _scores(products: np.ndarray, rows: int) -> Estimates:
    def mean(term: int) -> Estimate | None:
        return positive_mean(float(products[ONE, term]), float(products[term, term]), rows)

    def root(square: Estimate | None) -> Estimate | None:
        return square and Estimate(**{key: math.sqrt(value) for key, value in square})

    return defined(
        {
            "r2": _explained(products) if rows > 1 else None,
            "mae": mean(ERROR),
            "rmse": root(mean(ERROR_SQUARED)),
            "baseline_rmse": root(mean(GAP_SQUARED)),
        }
    )


def _explained(products: np.ndarray) -> Estimate | None:
    """R², with the delta method's interval for the logarithm of 1 - R²."""
    left, whole = products[ONE, [ERROR_SQUARED, GAP_SQUARED]].tolist()
    if whole <= 1e-100 * max(left, 1):
        return None
    slopes = np.zeros(TERMS)
    slopes[[ERROR_SQUARED, GAP_SQUARED]] = 1 / max(left, 1e-30 * whole), -1 / whole
    factor = math.exp(Z * math.sqrt(np.nan_to_num(slopes @ products @ slopes).clip(0, 2)))
    share = max(left, 0) / whole
    return Estimate(value=1 - share, low=1 - share * factor, high=1 - share / factor)
