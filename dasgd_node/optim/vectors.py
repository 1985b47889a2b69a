"""Lengths of flat vectors."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor

from dasgd_node.collectives.codecs import LARGEST_NORM

# The values that are handled at a time, where a third vector would cost memory.
_CHUNK = 2**20
# A prime, so that a sketch's tiles do not line up with a matrix's rows.
_TILE_ROWS = 127


def norm(vector: Tensor) -> float:
    return math.sqrt(torch.dot(vector, vector).item())


def distance(a: Tensor, b: Tensor) -> float:
    pairs = zip(a.split(_CHUNK), b.split(_CHUNK), strict=True)
    return math.hypot(*(norm(left - right) for left, right in pairs))


def portable_norm(vector: Tensor) -> float:
    """`norm`, added up in a fixed order, so that any hardware gives the same bits."""
    totals = []
    for chunk in vector.split(_CHUNK):
        squares = np.square(chunk.cpu().numpy(), dtype=np.float64)
        while (half := len(squares) // 2) > 64:
            totals += squares[2 * half :].tolist()
            squares = squares[:half] + squares[half : 2 * half]
        totals += squares.tolist()
    return math.sqrt(math.fsum(totals))


def is_sound(vector: Tensor) -> bool:
    """Whether a vector is finite and may be sent."""
    return norm(vector) < LARGEST_NORM


def sketch(vector: Tensor, width: int) -> Tensor:
    """A count sketch: linear, the same map at every peer, and of about the vector's length.

    The length is off by about 1 / sqrt(2 width).
    """
    if len(vector) <= width:
        return vector.clone()
    tile = width * min(_TILE_ROWS, len(vector) // width)
    tiles, rest = divmod(len(vector), tile)
    signs = _signs(tile + tiles).to(vector)
    folded = signs[tile:] @ vector[: tiles * tile].view(tiles, tile)
    folded[:rest] += vector[tiles * tile :]
    return folded.mul_(signs[:tile]).view(-1, width).sum(0)


@cache
def _signs(count: int) -> Tensor:
    return torch.from_numpy(2 * np.random.RandomState(0).randint(2, size=count) - 1).float()
