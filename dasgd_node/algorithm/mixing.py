"""Lines 4-6 and 10-13: weighted averaging with the neighbours."""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Neighbours
from dasgd_node.topology.rounds import Plan

Result = TypeVar("Result")
# Far enough below the square root of float32's range that no round of mixing overflows a norm.
LARGEST_NORM = 1e15


def norm(vector: Tensor) -> float:
    return math.sqrt(torch.dot(vector, vector).item())


def is_sound(vector: Tensor) -> bool:
    """Whether a vector is finite and may be sent."""
    return norm(vector) < LARGEST_NORM


class Mixer:
    """Applies a plan. With an executor, mixing can run beside a computation."""

    def __init__(self, neighbours: Neighbours, plan: Plan, executor: Executor | None = None):
        self.exact = plan.exact
        self._neighbours, self._plan, self._executor = neighbours, plan, executor

    def mix(self, symbol: str, vector: Tensor) -> Tensor:
        """The plan's polynomial of W, applied to all nodes' vectors. May overwrite `vector`."""
        if not len(vector):
            return vector
        shares, v = self._plan.shares, vector.cpu()
        blend = v * shares[0] if shares else v
        for done, step in enumerate(self._plan.steps, start=1):
            received = self._neighbours.swap(symbol, v.numpy().view(np.uint8))
            gaps = {peer: self._checked(peer, data, v).sub_(v) for peer, data in received.items()}
            for peer, gap in gaps.items():
                v.add_(gap, alpha=step * self._neighbours.edge_weights[peer])
            if shares:
                blend.add_(v, alpha=shares[done])
        return blend.to(vector.device)

    def mix_during(
        self, symbol: str, vector: Tensor, work: Callable[[], Result]
    ) -> tuple[Tensor, Result]:
        """`mix` and `work`, at the same time where that is possible."""
        if self._executor is None:
            return self.mix(symbol, vector), work()
        mixing = self._executor.submit(self.mix, symbol, vector)
        result = work()
        return mixing.result(), result

    def _checked(self, peer: str, data: np.ndarray, own: Tensor) -> Tensor:
        if len(data) != own.nbytes:
            self._neighbours.reject(peer, f"sent {len(data):,} bytes where {own.nbytes:,} were due")
        theirs = torch.from_numpy(data).view(own.dtype)
        if not math.isfinite(norm(theirs)):
            self._neighbours.reject(peer, "sent values that are not finite")
        return theirs
