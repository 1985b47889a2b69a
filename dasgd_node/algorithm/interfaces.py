"""All that the algorithm sees of the world."""

from collections.abc import Mapping, Sequence
from typing import NoReturn, Protocol

import numpy as np
from torch import Tensor


class Layout(Protocol):
    """How x divides into a model's tensors."""

    @property
    def matrices(self) -> Sequence[tuple[int, int]]:
        """The shapes of the hidden weight matrices, with which x begins."""
        ...

    @property
    def others(self) -> Sequence[int]:
        """The sizes of the tensors that follow."""
        ...


class Objective(Protocol):
    """This node's part of the loss. The iteration fixes the batch and its random draws."""

    def gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float, Tensor]:
        """The gradient at x, the loss, and statistics to be averaged beside the gradient."""
        ...


class Neighbours(Protocol):
    """The peers that this node swaps vectors with."""

    @property
    def edge_weights(self) -> Mapping[str, float]: ...

    def swap(self, symbol: str, data: np.ndarray) -> Mapping[str, np.ndarray]:
        """Send bytes to every neighbour and return theirs."""
        ...

    def reject(self, peer: str, fault: str) -> NoReturn:
        """Drop a neighbour for what it sent, which voids the iteration."""
        ...
