"""Batches, and which of a peer's samples are trained on, held out and tested."""

import inspect
import itertools
import logging
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from dasgd_node.data.people import Identities, People
from dasgd_node.data.seeds import derive, seed_everything
from dasgd_node.data.source import Examples, LocalData, Request
from dasgd_node.data.workers import Workers
from dasgd_node.errors import InputError, blaming

log = logging.getLogger("dasgd")

Result = TypeVar("Result")
TARGET_KEYS = ("labels", "label", "targets", "target", "y")
# A batch's rows and seed.
SeededRows = tuple[np.ndarray, int]
HELD_OUT_SHARE = 0.1
MAX_HELD_OUT = 500
# People with many rows pass that limit, as a score on fewer than this many would say little.
FEWEST_HELD_OUT = 10
FULL_BATCH_CHUNK = 4096


@dataclass(frozen=True)
class Batch:
    """The model's arguments and the target, or None, with the rows that they came from."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    target: Any
    rows: np.ndarray
    # Where a dict held the target, and whether the one argument came in no tuple.
    key: str | None = None
    bare: bool = False
    # Collates some of the rows on their own.
    reread: Callable[[np.ndarray], "Batch"] | None = None

    @classmethod
    def of(cls, collated: Any, rows: np.ndarray) -> "Batch":
        if isinstance(collated, Mapping):
            key = next((key for key in TARGET_KEYS if key in collated), None)
            inputs = {name: value for name, value in collated.items() if name != key}
            return cls((), inputs, collated[key] if key else None, rows, key)
        if not isinstance(collated, list | tuple):
            return cls((collated,), {}, None, rows, bare=True)
        if len(collated) < 2:
            return cls(tuple(collated), {}, None, rows)
        return cls(tuple(collated[:-1]), {}, collated[-1], rows)

    @property
    def collated(self) -> Any:
        """The batch as a DataLoader yields it."""
        if self.key or self.kwargs:
            return dict(self.kwargs) | ({self.key: self.target} if self.key else {})
        if self.bare:
            return self.args[0]
        return [*self.args] if self.target is None else [*self.args, self.target]

    @property
    def leaves(self) -> list[Any]:
        """The values at any depth, in the order in which `mapped` takes them."""
        inputs = [self.kwargs[name] for name in sorted(self.kwargs)]
        return [leaf for leaf in tree_leaves((self.args, inputs, self.target)) if leaf is not None]

    @property
    def is_plain(self) -> bool:
        return all(isinstance(leaf, Tensor) for leaf in self.leaves)

    def mapped(self, change: Callable[[Any], Any]) -> "Batch":
        def changed(part: Any) -> Any:
            if isinstance(part, Tensor):
                return change(part)
            return tree_map(lambda leaf: None if leaf is None else change(leaf), part)

        args = tuple(map(changed, self.args))
        found = {name: changed(self.kwargs[name]) for name in sorted(self.kwargs)}
        kwargs, target = {name: found[name] for name in self.kwargs}, changed(self.target)
        return Batch(args, kwargs, target, self.rows, self.key, self.bare, self.reread)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Batch":
        def move(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                return leaf.to(device, dtype if leaf.is_floating_point() else None)
            # Such as a tokenizer's encoding, or a batch of graphs.
            return leaf.to(device) if hasattr(leaf, "to") else leaf

        return self.mapped(move)

    def halves(self) -> list["Batch"]:
        """Cut where every part has the rows on its first axis, and otherwise collated anew."""
        count, parts = len(self.rows), [*self.args, *self.kwargs.values(), self.target]
        cuts = slice(count // 2), slice(count // 2, count)
        stacked = all(
            part is None or (isinstance(part, Tensor) and part.shape[:1] == (count,))
            for part in parts
        )
        if self.reread and not stacked:
            return [self.reread(self.rows[cut]) for cut in cuts]
        return [replace(self.mapped(itemgetter(cut)), rows=self.rows[cut]) for cut in cuts]

    def given_to(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """What the model returns for the inputs and any further arguments."""
        # A lone input needs no name, so {"image": ..., "label": ...} suits any model.
        if not self.args and len(self.kwargs) == 1 and not _takes(model, *self.kwargs):
            return model(*self.kwargs.values(), *args, **kwargs)
        return model(*self.args, *args, **self.kwargs, **kwargs)

    def through(self, model: nn.Module) -> Any:
        output = self.given_to(model)
        return getattr(output, "logits", output)

    def require_finite(self) -> None:
        """Blame the data, if it is why a loss was not finite."""
        for part in self.leaves:
            if isinstance(part, Tensor) and not (finite := part.isfinite()).all():
                by_row = part.shape[:1] == (len(self.rows),)
                place = int((~finite).nonzero()[0, 0]) if by_row else 0
                raise InputError(f"sample {self.rows[place]} of its data holds NaN or infinity")


def _takes(model: nn.Module, keyword: str) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


class Splitter:
    """Halves a batch until one kind of work fits in memory. It owns the least size that did not.

    The parts follow from the batch's size, and not from earlier splits, so a resume repeats them.
    """

    def __init__(self, fewest_rows: int = 1) -> None:
        self._fewest_rows, self._too_large = fewest_rows, math.inf

    def run(self, work: Callable[[Batch], Result], batch: Batch) -> Iterator[Result]:
        """What `work` gives for the batch, or for each of its parts."""
        divisible = len(batch.rows) >= 2 * self._fewest_rows
        if self._too_large == math.inf or not divisible or _size(batch) < self._too_large:
            try:
                result = work(batch)
            except (RuntimeError, MemoryError) as error:
                if not _is_out_of_memory(error):
                    raise
            else:
                yield result
                return
            # Outside the handler, whose traceback holds the failed pass's tensors.
            if not divisible:
                raise InputError(
                    f"a batch of only {len(batch.rows)} does not fit in memory; use smaller "
                    "samples, train fewer layers, or choose a device with more memory"
                )
            if self._too_large == math.inf:
                log.info("a batch of %d does not fit in memory, and is split", len(batch.rows))
            self._too_large = _size(batch)
        for half in batch.halves():
            yield from self.run(work, half)


def _size(batch: Batch) -> int:
    return len(batch.rows) + sum(leaf.numel() for leaf in batch.leaves if isinstance(leaf, Tensor))


def _is_out_of_memory(error: Exception) -> bool:
    # The allocators of the CPU and of MPS raise a plain RuntimeError.
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    told = any(phrase in str(error) for phrase in phrases)
    return told or isinstance(error, torch.OutOfMemoryError | MemoryError)


def fetch(examples: Examples, plan: Iterator[SeededRows], training: bool) -> Batch:
    """The first batch of `plan`, its augmentation fixed by its seed. Workers start on the next."""
    rows, seed = first = next(plan)
    seed_everything(seed)
    with blaming("cannot read a batch"):
        if isinstance(examples, Workers):
            ahead = itertools.chain([first], plan)
            requests = (Request(tuple(part.tolist()), seed, training) for part, seed in ahead)
            collated, examples = examples.answer(requests), examples.examples
        else:
            collated = examples.take(rows, training)
    return replace(Batch.of(collated, rows), reread=partial(_reread, examples, seed, training))


def _reread(examples: Examples, seed: int, training: bool, rows: np.ndarray) -> Batch:
    return fetch(examples, iter([(rows, derive(seed, int(rows[0])))]), training)


def in_chunks(examples: Examples, rows: np.ndarray, size: int) -> Iterator[Batch]:
    """All of `rows` once, without augmentation, in chunks of nearly equal size."""
    chunks = np.array_split(rows, -(-len(rows) // size)) if len(rows) else []
    for start in range(len(chunks)):
        plan = ((chunks[place], int(chunks[place][0])) for place in range(start, len(chunks)))
        yield fetch(examples, plan, training=False)


class BatchSampler:
    """Walks through `rows` in a fresh order each epoch. The iteration alone fixes the batch."""

    def __init__(self, examples: Examples, rows: np.ndarray, size: int, seed: int) -> None:
        self._examples, self._rows, self._seed = examples, rows, seed
        self._size = min(size, len(rows))
        self._shuffled = (-1, rows)

    def rows(self, iteration: int) -> np.ndarray:
        epoch, start = divmod(iteration * self._size, len(self._rows))
        rows = self._order(epoch)[start : start + self._size]
        if missing := self._size - len(rows):
            return np.concatenate([rows, self._order(epoch + 1)[:missing]])
        return rows

    def __getitem__(self, iteration: int) -> Batch:
        plan = ((self.rows(i), derive(self._seed, "batch", i)) for i in itertools.count(iteration))
        return fetch(self._examples, plan, training=True)

    def _order(self, epoch: int) -> np.ndarray:
        if self._shuffled[0] != epoch:
            random = np.random.RandomState(derive(self._seed, "order", epoch))
            self._shuffled = epoch, random.permutation(self._rows)
        return self._shuffled[1]


def held_out_rows(people: People, seed: int, times: np.ndarray | None = None) -> np.ndarray:
    """A mask of all the rows of a tenth of the people, or of fewer where that is many rows.

    With the rows' `times`, they are those whose last rows are the latest.
    """
    order = np.random.RandomState(derive(seed, "held out")).permutation(len(people))
    if times is not None:
        last = np.full(len(people), -np.inf)
        np.maximum.at(last, people.of_row, times)
        order = order[np.argsort(-last[order], kind="stable")]
    fitting = int(np.searchsorted(np.cumsum(people.sizes[order]), MAX_HELD_OUT, "right"))
    count = min(round(HELD_OUT_SHARE * len(people)), max(fitting, FEWEST_HELD_OUT))
    return np.isin(people.of_row, order[:count])


def held_out_share(data: LocalData) -> float:
    """The chance that a person is held out under privacy, which only public sizes decide."""
    return 0.0 if data.test is not None else min(HELD_OUT_SHARE, MAX_HELD_OUT / len(data.people))


def secretly_held_out_rows(data: LocalData, share: float, secret: bytes) -> np.ndarray:
    """A mask of rows by one independent draw for each person, which needs `secret` to foresee."""
    identities = data.identities or Identities.by_position(len(data.train))
    return identities.draws(b"held out " + secret) < share


def _rows_by_person(identities: Identities | None, rows: np.ndarray) -> People:
    return People.by(identities.people.of_row[rows]) if identities else People.one_a_row(len(rows))


class Samples:
    """One peer's data, with the rows in the mask `held` kept back to judge convergence.

    Where there is a test set, the slice rejoins training once `release` is called. Where there
    is none, it stays out and serves as the test set.
    """

    def __init__(
        self, data: LocalData, batch_size: int | None, held: np.ndarray, seed: int
    ) -> None:
        self._data, self._batch_size, self._seed = data, batch_size, seed
        known = True if data.unknown is None else ~data.unknown
        self._held, self._kept = np.flatnonzero(held & known), np.flatnonzero(~held & known)
        self._tested = np.arange(0 if data.test is None else len(data.test))
        if data.test_unknown is not None:
            self._tested = self._tested[~data.test_unknown]
        # Without gradients, several batches fit in the memory that one took.
        self.batches_scored_at_once = 8
        self.full_batch_chunk = FULL_BATCH_CHUNK
        self.resize(batch_size or len(data.train))

    def resize(self, batch_size: int) -> None:
        """Take this many samples an iteration from now on."""
        self.batch_size = batch_size
        self._schedule = BatchSampler(self._data.train, self._kept, batch_size, self._seed)

    def release(self) -> None:
        if len(self._held) and self._data.test is not None:
            self._held, self._kept = self._held[:0], np.arange(len(self._data.train))
            self.resize(self.batch_size)

    def training(self, iteration: int) -> list[Batch]:
        """The iteration's batch, in chunks if it is all the data."""
        if self._batch_size is None:
            return list(in_chunks(self._data.train, self._kept, self.full_batch_chunk))
        return [self._schedule[iteration]]

    def trial(self, size: int | None = None) -> Batch:
        size = size or (self.batch_size if self._batch_size else 128)
        rows = self._kept[:size] if len(self._kept) else np.arange(1)
        return next(in_chunks(self._data.train, rows, 128))

    def secret_sample(self, rate: float) -> list[np.ndarray]:
        """The rows of each person in a Poisson sample of those trained on. It may be empty."""
        people = self._trained_people
        draws = np.frombuffer(os.urandom(8 * len(people)), np.uint64) >> np.uint64(11)
        return people.rows_of(np.flatnonzero(draws < math.floor(rate * 2**53)), self._kept)

    def fetch(self, rows: np.ndarray) -> Batch:
        """One or more training rows, augmented in a way that no peer can foresee."""
        return fetch(self._data.train, iter([(rows, secrets.randbits(32))]), training=True)

    def scored_people(self) -> list[np.ndarray]:
        """The rows of each person in the test set, or else of each who is held out."""
        rows = self._tested if self.has_test else self._held
        identities = self._data.test_identities if self.has_test else self._data.identities
        people = _rows_by_person(identities, rows)
        return people.rows_of(np.arange(len(people)), rows)

    def fetch_scored(self, rows: np.ndarray) -> Batch:
        """One or more rows of `scored_people`, without augmentation."""
        examples = self._data.train if self._data.test is None else self._data.test
        return fetch(examples, iter([(rows, secrets.randbits(32))]), training=False)

    @cached_property
    def _trained_people(self) -> People:
        return _rows_by_person(self._data.identities, self._kept)

    def held_out(self) -> Iterator[Batch]:
        return in_chunks(self._data.train, self._held, self._evaluation_size)

    def test(self, at_most: int | None = None, share: float = 1) -> Iterator[Batch]:
        test = self._data.test
        if test is None:
            return self.held_out()
        tested = len(self._tested)
        count = math.ceil(share * min(tested, at_most or tested))
        rows = self._tested[np.arange(count) * tested // max(count, 1)]
        return in_chunks(test, rows, self._evaluation_size)

    @property
    def examples(self) -> Examples:
        """All training samples, as this process reads them without workers."""
        train = self._data.train
        return train.examples if isinstance(train, Workers) else train

    @property
    def test_people(self) -> int:
        """Whatever their labels, so that the number tells nothing of those."""
        rows = np.arange(0 if self._data.test is None else len(self._data.test))
        return len(_rows_by_person(self._data.test_identities, rows)) if len(rows) else 0

    @property
    def rows_held_out(self) -> int:
        return len(self._held)

    @property
    def has_test(self) -> bool:
        return self._data.test is not None

    @property
    def _evaluation_size(self) -> int:
        size = FULL_BATCH_CHUNK if self._batch_size is None else self.batch_size
        return max(size, min(self.batches_scored_at_once * size, 64))
