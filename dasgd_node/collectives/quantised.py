"""A sum whose messages are quantised to a few bits a value at every hop.

The members still end with the same bits, since all decode the owner's one message. Each keeps
what its own rounding lost and adds it to its next message, which is error feedback.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dasgd_node.collectives.codecs import Quantiser


@dataclass
class QuantisedSum:
    """One member's part in the sum of one vector. All three arrays are written to."""

    owner: str
    bits: int
    # This member's values, to which its children's are added.
    total: np.ndarray
    residual: np.ndarray
    result: np.ndarray
    # What the owner makes of the total.
    finish: Callable[[np.ndarray], np.ndarray]

    def parcels(self, length: int) -> Iterator["_Parcel"]:
        for start in range(0, len(self.total), length):
            yield _Parcel(self, slice(start, start + length))

    @cached_property
    def finished(self) -> np.ndarray:
        return self.finish(self.total)


class _Parcel:
    """Each member rounds a span once: its subtotal or, at the owner, the result."""

    def __init__(self, whole: QuantisedSum, span: slice) -> None:
        self.root, self._whole, self._span = whole.owner, whole, span
        self._codec = Quantiser(len(whole.total[span]), whole.bits)

    def add(self, child: str, data: np.ndarray) -> None:
        self._whole.total[self._span] += self._codec.decode(data)

    def subtotal(self) -> np.ndarray:
        return self._rounded(self._whole.total)

    def answer(self) -> np.ndarray:
        return self._rounded(self._whole.finished)

    def take(self, data: np.ndarray) -> None:
        self._whole.result[self._span] = self._codec.decode(data)

    def _rounded(self, values: np.ndarray) -> np.ndarray:
        residual = self._whole.residual[self._span]
        residual += values[self._span]
        data, sent = self._codec.encode(residual)
        residual -= sent
        return data
