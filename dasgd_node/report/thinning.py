"""Long curves, cut to the points that a figure can show."""

import numpy as np
from numpy.typing import NDArray

from dasgd_node.report.files import Array


def outline(y: Array, points: int) -> NDArray[np.intp]:
    """Indices of at most `points` + 2 values: both ends, and each stretch's lowest and highest."""
    if len(y) <= points:
        return np.arange(len(y))
    width = -(-len(y) // max(1, points // 2))
    stretches = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    extremes = [starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)]
    return np.unique(np.concatenate([[0, len(y) - 1], *extremes]))


def averaged(values: Array, width: int) -> Array:
    """The mean of every `width` values in a row."""
    stretch = np.arange(len(values)) // width
    return np.bincount(stretch, values) / np.bincount(stretch)
