"""Lines 4-6 and 10-13: weighted averaging with the neighbours."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Neighbours
from dasgd_node.algorithm.packing import Packing
from dasgd_node.topology.rounds import Plan

Result = TypeVar("Result")
# Far enough below the square root of float32's range that no round of mixing overflows a norm.
LARGEST_NORM = 1e15
# The values that are mixed at a time, which bounds the memory that an exchange takes.
PIECE = 2**20


def norm(vector: Tensor) -> float:
    return math.sqrt(torch.dot(vector, vector).item())


def distance(a: Tensor, b: Tensor) -> float:
    """|a - b|, without a third vector of their size."""
    starts = range(0, len(a), PIECE)
    return math.hypot(*(norm(a[at : at + PIECE] - b[at : at + PIECE]) for at in starts))


def is_sound(vector: Tensor) -> bool:
    """Whether a vector is finite and may be sent."""
    return norm(vector) < LARGEST_NORM


class Mixer:
    """Applies a plan. With an executor, mixing can run beside a computation.

    y travels in `bits` a value. x, whose errors no later gradient mends, gets at least 16.
    """

    def __init__(self, neighbours: Neighbours, plan: Plan, executor: Executor | None = None):
        self.exact, self.bits = plan.exact, 32
        self._neighbours, self._plan, self._executor = neighbours, plan, executor

    def alone(self) -> "Mixer":
        """The mixer of a node that has no neighbours."""
        return Mixer(self._neighbours, Plan((), exact=True))

    def mix(self, symbol: str, vector: Tensor, coarse: int = 0) -> Tensor:
        """The plan's polynomial of W, applied to all nodes' vectors. May overwrite `vector`.

        Only the first `coarse` values may be rounded on the way.
        """
        if not len(vector) or not self._plan.steps:
            return vector
        mixed, bits = vector.cpu(), max(self.bits, 16) if symbol == "x" else self.bits
        for start in range(0, len(mixed), PIECE):
            piece = mixed[start : start + PIECE]
            self._mix_piece(symbol, piece, Packing(piece, bits, min(coarse - start, len(piece))))
        return mixed.to(vector.device)

    def mix_together(self, trackers: list[Tensor], statistics: Tensor) -> Sequence[Tensor]:
        """`mix` for each, in as few rounds as memory allows. The statistics are never rounded."""
        lengths = [len(tracker) for tracker in trackers]
        if sum(lengths) > PIECE:
            return [*(self.mix("y", y, len(y)) for y in trackers), self.mix("y", statistics)]
        joined = self.mix("y", torch.cat([*trackers, statistics]), sum(lengths))
        return joined.split_with_sizes([*lengths, len(statistics)])

    def mix_during(
        self, symbol: str, vector: Tensor, work: Callable[[], Result]
    ) -> tuple[Tensor, Result]:
        """`mix` and `work`, at the same time where that is possible."""
        if self._executor is None:
            return self.mix(symbol, vector, len(vector)), work()
        mixing = self._executor.submit(self.mix, symbol, vector, len(vector))
        result = work()
        return mixing.result(), result

    def _mix_piece(self, symbol: str, v: Tensor, packing: Packing) -> None:
        """Both ends of an edge use the values as they were sent, so rounding keeps the sum."""
        shares = self._plan.shares
        blend = v * shares[0] if shares else v
        for done, step in enumerate(self._plan.steps, start=1):
            data = packing.pack(v)
            received, sent = self._neighbours.swap(symbol, data.numpy()), packing.unpack(data)
            gaps = {
                peer: self._checked(peer, d, packing).sub_(sent) for peer, d in received.items()
            }
            for peer, gap in gaps.items():
                v.add_(gap, alpha=step * self._neighbours.edge_weights[peer])
            if shares:
                blend.add_(v, alpha=shares[done])
        if shares:
            v.copy_(blend)

    def _checked(self, peer: str, data: np.ndarray, packing: Packing) -> Tensor:
        if len(data) != (due := packing.size):
            self._neighbours.reject(peer, f"sent {len(data):,} bytes where {due:,} were due")
        theirs = packing.unpack(torch.from_numpy(data))
        if not math.isfinite(norm(theirs)):
            self._neighbours.reject(peer, "sent values that are not finite")
        return theirs
