"""Plans that apply a polynomial of W in few exchanges.

Each round is `v_i += c * sum_j w_ij (v_j - v_i)`, which keeps the sum over peers and, with
`c = 1 / (1 - root)`, removes the part of `v` at the eigenvalue `root`. W has few distinct
eigenvalues, so a few rounds give the exact average, and a blend of their results gives W^M.
"""

import math
from dataclasses import dataclass

import numpy as np

from dasgd_node.topology.settings import Algorithm
from dasgd_node.topology.weights import Weights

SAME_EIGENVALUE = 1e-12
# A plan may magnify rounding errors this much, which leaves float32 four good digits.
MAX_MAGNIFICATION = 1000.0
# On long graphs Chebyshev rounds magnify them more, so there three digits must do.
LONG_MAGNIFICATION = 10_000.0
# The share of the peers' disagreement that a centralised method may leave: float32's rounding.
RESIDUAL = 1e-7
# Under a centralised method all nodes take the same step, and only rounding moves them apart.
MIX_X_EVERY = 32


@dataclass(frozen=True)
class Plan:
    """`steps` holds each round's c; `shares`, if any, blends the input and each round's result."""

    steps: tuple[float, ...]
    shares: tuple[float, ...] = ()
    exact: bool = False


def gossip_plan(weights: Weights, algorithm: Algorithm) -> Plan:
    """What a method that gossips does each time that it mixes a vector."""
    if algorithm.spec.reads("mixing_rounds"):
        return power(weights, algorithm.mixing_rounds)
    return average(weights, RESIDUAL)


def power(weights: Weights, exponent: int) -> Plan:
    """W^exponent, by Newton's interpolation on W's eigenvalues where that is shorter."""
    plain = Plan((1.0,) * exponent)
    roots = _distinct(weights.spectrum)
    if len(roots) >= exponent:
        return plain
    roots = _leja(roots)
    points = np.append(roots, 1.0)
    basis = np.cumprod(np.column_stack([np.ones_like(points), _factors(points, roots)]), axis=1)
    shares = np.linalg.solve(basis, points**exponent)
    blending = (np.abs(basis) @ np.abs(shares)).max()
    if max(blending, magnification(weights, _steps(roots))) > MAX_MAGNIFICATION:
        return plain
    return Plan(_steps(roots), tuple(shares.tolist()))


def average(weights: Weights, residual: float) -> Plan:
    """The exact average where it is cheap and stable, else Chebyshev rounds to `residual`."""
    roots = _distinct(weights.spectrum)
    if len(roots) <= 1:
        return Plan(_steps(roots), exact=True)
    centre, radius = (roots[-1] + roots[0]) / 2, (roots[-1] - roots[0]) / 2
    count = math.ceil(math.acosh(1 / residual) / math.acosh((1 - centre) / radius))
    nodes = centre - radius * np.cos(np.pi * (np.arange(count) + 0.5) / count)
    inexact = _steps(_leja(nodes))
    # The exact average is worth up to twice the rounds.
    if len(roots) <= 2 * count:
        exact, limit = (
            _steps(_leja(roots)),
            min(magnification(weights, inexact), LONG_MAGNIFICATION),
        )
        if magnification(weights, exact) <= max(MAX_MAGNIFICATION, limit):
            return Plan(exact, exact=True)
    return Plan(inexact)


def _steps(roots: np.ndarray) -> tuple[float, ...]:
    return tuple((1 / (1 - roots)).tolist())


def _distinct(rising: np.ndarray) -> np.ndarray:
    return rising[np.diff(rising, prepend=-np.inf) > SAME_EIGENVALUE]


def _factors(points: np.ndarray, roots: np.ndarray) -> np.ndarray:
    """What each round (column) does to each eigenvalue (row)."""
    return (points[:, None] - roots) / (1 - roots)


def _leja(roots: np.ndarray) -> np.ndarray:
    """Each root as far as possible from 1 and those before it, which keeps results small."""
    reach = np.log(1 - roots)
    order = []
    for _ in roots:
        # Symmetric spectra tie. The margin makes every machine break a tie the same way.
        order.append(int(np.argmax(reach >= reach.max() - 1e-6)))
        with np.errstate(divide="ignore"):
            reach = reach + np.log(np.abs(roots - roots[order[-1]]))
    return roots[order]


def magnification(weights: Weights, steps: tuple[float, ...]) -> float:
    """The most that a rounding error made in any round can grow by the end."""
    factors = np.abs(1 - (1 - np.append(weights.spectrum, 1.0))[:, None] * np.array(steps))
    so_far = np.cumprod(factors, axis=1).max(axis=0)
    to_come = np.cumprod(factors[:, ::-1], axis=1).max(axis=0)[::-1]
    return float((so_far * np.append(to_come[1:], 1.0)).max(initial=1))
