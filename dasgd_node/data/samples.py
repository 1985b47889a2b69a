"""Which of a peer's samples are trained on, held out and tested."""

import math
from collections.abc import Iterator

import numpy as np

from dasgd_node.data.batches import Batch, Schedule, in_chunks
from dasgd_node.data.seeds import derive
from dasgd_node.data.source import LocalData

HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 500
FULL_BATCH_CHUNK = 4096


class Samples:
    """One peer's data, with a slice held out to judge convergence if `holds_out`.

    Where there is a test set, the slice rejoins training once `release` is called. Where there
    is none, it stays out and serves as the test set.
    """

    def __init__(self, data: LocalData, batch_size: int | None, holds_out: bool, seed: int) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        count = len(data.train)
        held = min(round(HELD_OUT_SHARE * count), MAX_HELD_OUT) if holds_out else 0
        order = np.random.RandomState(derive(seed, "held out")).permutation(count)
        self._held, self._kept = np.sort(order[:held]), np.sort(order[held:])
        self.resize(batch_size or count)

    def resize(self, batch_size: int) -> None:
        """Take this many samples an iteration from now on."""
        self.batch_size = batch_size
        self._schedule = Schedule(self._data.train, self._kept, batch_size, self._seed)

    def release(self) -> None:
        if len(self._held) and self._data.test is not None:
            self._held, self._kept = self._held[:0], np.arange(len(self._data.train))
            self.resize(self.batch_size)

    def training(self, iteration: int) -> list[Batch]:
        """The iteration's batch, in chunks if it is all the data."""
        if self._batch_size is None:
            return list(in_chunks(self._data.train, self._kept, FULL_BATCH_CHUNK))
        return [self._schedule[iteration]]

    def trial(self) -> Batch:
        size = self.batch_size if self._batch_size else 128
        return next(in_chunks(self._data.train, self._kept[:size], 128))

    def held_out(self) -> Iterator[Batch]:
        return in_chunks(self._data.train, self._held, self._evaluation_size)

    def test(self, at_most: int | None = None, share: float = 1) -> Iterator[Batch]:
        test = self._data.test
        if test is None:
            return self.held_out()
        count = math.ceil(share * min(len(test), at_most or len(test)))
        rows = np.arange(count) * len(test) // max(count, 1)
        return in_chunks(test, rows, self._evaluation_size)

    @property
    def has_test(self) -> bool:
        return self._data.test is not None

    @property
    def _evaluation_size(self) -> int:
        # Without gradients, several batches fit in the memory that one took.
        size = FULL_BATCH_CHUNK if self._batch_size is None else self.batch_size
        return max(size, min(8 * size, 64))
