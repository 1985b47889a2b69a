"""How far a node's x lies from the members' mean, without sending x."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

# Sixteen random projections give a length to within about a fifth.
PROJECTIONS = 16
_WIDTH = 256


def sketch(x: Tensor) -> list[float]:
    """x's products with vectors of random signs, which are the same at every peer."""
    table = torch.nn.functional.pad(x, (0, -len(x) % _WIDTH)).view(-1, _WIDTH)
    draws = np.random.RandomState(0).randint(2, size=(_WIDTH + len(table), PROJECTIONS))
    across, down = torch.from_numpy(2 * draws - 1).to(x).split([_WIDTH, len(table)])
    projections: list[float] = (table @ across).mul_(down).sum(0).nan_to_num_().tolist()
    return projections


def from_mean(own: list[float], sketches: Collection[list[float]]) -> float:
    gaps = np.mean([np.subtract(other, own) for other in sketches], axis=0)
    return math.hypot(*gaps) / math.sqrt(PROJECTIONS)
