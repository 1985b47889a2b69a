"""A linear model's coefficients in the columns' own units, with errors from the summed Hessian.

The model has one or more equations, each over a constant and the encoded inputs. Any likelihood
that is a sum over sites can supply an `Information`.
"""

import csv
import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field, model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import Array, CountArray, Message, added, require_shape
from dasgd_node.scores.estimates import Estimate
from dasgd_node.scores.scorecard import Rows

# Over all equations. The Hessian that is sent grows with its square.
MOST_TERMS = 200
# A direction with less of the largest curvature than this is one that the rows do not decide.
FLAT = 1e-11
# In standard errors. From this near, a step of Newton's method gives maximum likelihood's values.
NEAR_OPTIMUM = 0.05
# What a coefficient is the logarithm of.
Ratio = Literal["odds ratio", "hazard ratio"]


class Information(Message):
    """Sums over training rows, at the finished model, of the negative log-likelihood's slopes."""

    rows: Rows
    # The rows in which the constant and each input is not zero.
    present: CountArray
    gradient: Array
    hessian: Array
    # For least squares, each equation's squared errors. The slopes are then for a variance of 1.
    squares: Array | None = None
    # Where rows have weights, the sum of each one's gradient times itself, for robust errors.
    spread: Array | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require_shape(self.present, width := self.present.size or 1)
        terms = min(self.gradient.size, MOST_TERMS)
        require_shape(self.gradient, terms // width or 1, width)
        require_shape(self.hessian, terms, terms)
        if self.squares is not None:
            require_shape(self.squares, len(self.gradient))
        if self.spread is not None:
            require_shape(self.spread, terms, terms)
        return self

    @classmethod
    def of(
        cls,
        inputs: np.ndarray,
        residuals: np.ndarray,
        curvatures: np.ndarray | None,
        weighted: bool = False,
    ) -> "Information":
        """From each row's first and second derivatives by the equations' values.

        `inputs` begins with a column of ones. Least squares has no `curvatures`.
        """
        if curvatures is None:
            hessian = np.kron(np.eye(residuals.shape[1]), inputs.T @ inputs)
        else:
            hessian = _blocks(inputs, curvatures)
        return cls(
            rows=len(inputs),
            present=(inputs != 0).sum(0),
            gradient=residuals.T @ inputs,
            hessian=hessian,
            squares=np.square(residuals).sum(0) if curvatures is None else None,
            spread=_blocks(inputs, residuals[..., None] * residuals[:, None]) if weighted else None,
        )

    @classmethod
    def of_stratum(
        cls, inputs: np.ndarray, risks: np.ndarray, times: np.ndarray, events: np.ndarray
    ) -> "Information":
        """Of Cox's partial likelihood over all of one stratum's rows, with Breslow's ties."""
        order, present = np.argsort(-times, kind="stable"), (inputs != 0).sum(0)
        # A shift changes nothing, and this one makes exact zeros of what is the same in all rows.
        inputs, earliness, events = inputs[order] - inputs[0], -times[order], events[order]
        hazards = np.exp((risks[order] - risks.max()).clip(-600))
        ends = earliness.searchsorted(earliness, "right") - 1
        at_risk = hazards.cumsum()[ends]
        means = (hazards[:, None] * inputs).cumsum(0)[ends[events > 0]] / at_risk[events > 0, None]
        # Each row's expected events, from all those up to its own time.
        expected = (
            hazards * (events / at_risk)[::-1].cumsum()[::-1][earliness.searchsorted(earliness)]
        )
        return cls(
            rows=len(inputs),
            present=present,
            gradient=(expected - events)[None] @ inputs,
            hessian=(inputs.T * expected) @ inputs - means.T @ means,
        )

    def merged(self, other: "Information") -> "Information":
        def of_both(one: np.ndarray | None, two: np.ndarray | None) -> np.ndarray | None:
            return None if one is None or two is None else added(one, two)

        return Information(
            rows=self.rows + other.rows,
            present=added(self.present, other.present),
            gradient=added(self.gradient, other.gradient),
            hessian=added(self.hessian, other.hessian),
            squares=of_both(self.squares, other.squares),
            spread=of_both(self.spread, other.spread),
        )


def _blocks(inputs: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """For each two equations, the sum of the rows' outer products times their factors."""
    count = range(factors.shape[1])
    return np.block([[(inputs.T * factors[:, a, b]) @ inputs for b in count] for a in count])


@dataclass(frozen=True)
class Column:
    """One input (value - mean) / deviation, or one for each of `levels`; then one for a gap."""

    name: str
    levels: Sequence[str] = ()
    mean: float = 0
    deviation: float = 1
    flags_missing: bool = False


class Coefficient(Message):
    """It has no error or interval if the rows cannot tell its term from the others."""

    equation: str
    term: str
    value: float
    error: float | None = None
    interval: Estimate | None = None
    p: float | None = None

    @property
    def ratio(self) -> Estimate | None:
        if not self.interval or self.interval.high > 700:
            return None
        return Estimate(**{key: math.exp(min(value, 700)) for key, value in self.interval})


class Coefficients(Message):
    rows: Rows
    ratio: Ratio | None
    terms: list[Coefficient] = Field(max_length=2 * MOST_TERMS)
    # The most standard errors by which Newton's next step moves one of the model's coefficients.
    from_optimum: float

    def as_csv(self) -> str:
        text, ratio = io.StringIO(), (self.ratio or "").replace(" ", "_")
        writer = csv.writer(text)
        ratios = [ratio, f"{ratio}_low", f"{ratio}_high"] if ratio else []
        numbers = ["coefficient", "standard_error", "low", "high", "p", *ratios]
        writer.writerow(["equation", "term", *numbers])
        for term in self.terms:
            row = [term.value, term.error, *_spread(term.interval)[1:], term.p]
            row += _spread(term.ratio) if ratio else []
            writer.writerow([_as_text(term.equation), _as_text(term.term), *row])
        return text.getvalue()


def coefficients(
    columns: Sequence[Column],
    equations: Sequence[str],
    weights: np.ndarray,
    information: Information,
    ratio: Ratio | None,
) -> Coefficients:
    """`weights` has a row for each equation, with the bias first."""
    from scipy.special import stdtr, stdtrit

    require_shape(weights, *information.gradient.shape)
    names, design, contrasts, units = _terms(columns, information)
    each = np.eye(len(equations))
    design, units = np.kron(each, design), np.kron(each, units)
    covariance, undecided = _inverse(design @ information.hessian @ design.T)
    values = units @ (weights @ contrasts.T).ravel()
    robust = covariance
    if information.spread is not None:
        robust = covariance @ design @ information.spread @ design.T @ covariance
    errors = np.sqrt(np.diag(units @ robust @ units.T).clip(0))
    steps = units @ covariance @ design @ information.gradient.ravel()
    known = (np.abs(units) @ undecided == 0) & (errors > 0)
    freedom = math.inf
    if information.squares is not None:
        rank = np.trace(covariance @ design @ information.hessian @ design.T) / len(equations)
        freedom = information.rows - round(rank)
        errors *= np.repeat(np.sqrt(information.squares.clip(0) / max(freedom, 1)), len(names))
        known &= (errors > 0) & (freedom > 0)
    distance = np.abs(steps[known] / errors[known]).max(initial=0)
    if distance <= NEAR_OPTIMUM:
        values -= steps * known
    # With this many degrees of freedom, Student's t is the normal distribution.
    freedom = min(max(freedom, 1), 1e9)
    reach, terms = float(stdtrit(freedom, 0.975)), []
    for place, (value, error) in enumerate(zip(values.tolist(), errors.tolist(), strict=True)):
        equation, term = divmod(place, len(names))
        found = Coefficient(equation=equations[equation], term=names[term], value=value)
        if known[place]:
            interval = Estimate(value=value, low=value - reach * error, high=value + reach * error)
            p = 2 * float(stdtr(freedom, -abs(value) / error))
            found = found.model_copy(update={"error": error, "interval": interval, "p": p})
        if term or ratio != "hazard ratio":
            terms.append(found)
    return Coefficients(rows=information.rows, ratio=ratio, terms=terms, from_optimum=distance)


def _terms(
    columns: Sequence[Column], information: Information
) -> tuple[list[str], np.ndarray, np.ndarray, np.ndarray]:
    """The terms' names, and three matrices with a row for each.

    They give a term's value from the inputs, its coefficient from the weights, and that
    coefficient in the column's own units from all the coefficients.
    """
    present, basis = information.present, np.eye(len(information.present))
    names, design, contrasts = ["(intercept)"], [basis[0]], [basis[0].copy()]
    scales, shifts, start = [1.0], [0.0], 1

    def add(name: str, value: np.ndarray, contrast: np.ndarray, of: Column | None = None) -> None:
        names.append(name)
        design.append(value)
        contrasts.append(contrast)
        scales.append(1 / of.deviation if of else 1)
        shifts.append(of.mean / of.deviation if of else 0)

    for column in columns:
        width = (len(column.levels) or 1) + column.flags_missing
        inputs, rows = basis[start : start + width], present[start : start + width]
        start += width
        if not column.levels:
            add(column.name, inputs[0], inputs[0], column)
            if column.flags_missing and rows[1]:
                add(f"{column.name}: (missing)", inputs[1], inputs[1])
        elif levels := list(_levels(column, inputs, rows, information.rows, basis[0])):
            (reference, _, base), *others = levels
            contrasts[0] += base
            for level, value, weight in others:
                add(f"{column.name}: {level} vs {reference}", value, weight - base)
    require_shape(present, start)
    units = np.diag(scales)
    units[0] -= shifts
    return names, np.array(design), np.array(contrasts), units


def _levels(
    column: Column, inputs: np.ndarray, rows: np.ndarray, total: int, constant: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each level that some row has: its name, its indicator and its weight."""
    for level, one_hot, count in zip([*column.levels, "(missing)"], inputs, rows, strict=False):
        if count:
            yield level, one_hot, one_hot
    if rows.sum() < total:
        # A category that is too rare to be named sets no input.
        yield "(other)", constant - inputs.sum(0), 0 * constant


def _inverse(hessian: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A generalised inverse, and a mask of the terms that take part in a flat direction."""
    sizes = np.sqrt(np.diag(hessian).clip(0))
    sizes[sizes == 0] = 1
    curvatures, directions = np.linalg.eigh(hessian / np.outer(sizes, sizes))
    curved = curvatures > FLAT * max(curvatures[-1], 1)
    scaled = directions[:, curved] / sizes[:, None]
    undecided = np.square(directions[:, ~curved]).sum(1) > 1e-8
    return scaled / curvatures[curved] @ scaled.T, undecided


def _spread(estimate: Estimate | None) -> list[float | None]:
    return [estimate.value, estimate.low, estimate.high] if estimate else [None] * 3


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
