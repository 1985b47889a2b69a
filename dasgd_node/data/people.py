"""Which rows are one person's or copies of one another, and how peers share people out."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from dasgd_node.topology.data import Data, Partition

# Equal rows are a common combination of values, and not copies, if they make up more than
# COMMON_SHARE of the data, or if chance alone would give CHANCE_SHARE of them.
COMMON_SHARE = 0.05
CHANCE_SHARE = 0.1
# Arrays with more values a sample than this are compared as a whole.
NARROW = 64
FAVOURED_SHARE = 0.4


def fingerprints(items: Iterable[bytes | memoryview]) -> np.ndarray:
    """64 bits for each item, the same on any device."""
    return np.frombuffer(b"".join(hashlib.sha256(item).digest()[:8] for item in items), "<u8")


def number_keys(values: np.ndarray) -> np.ndarray:
    """64 bits for each number, equal where the numbers are."""
    return np.add(values, 0.0, dtype=np.float64).view(np.uint64)


def array_keys(array: np.ndarray) -> list[np.ndarray]:
    """The columns by which an array's samples are compared."""
    flat = np.ascontiguousarray(array).reshape(len(array), -1)
    if flat.shape[1] <= NARROW and flat.dtype.kind != "c":
        return [number_keys(column) for column in flat.T]
    return [fingerprints(sample.data for sample in flat)]


def scrambled(keys: np.ndarray) -> np.ndarray:
    """SplitMix64's output step: unlike for keys that are alike, but no secret."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        keys ^= keys >> np.uint64(shift)
        keys *= np.uint64(factor)
    keys ^= keys >> np.uint64(31)
    return keys


class People:
    """Each row's person, numbered in the order of their first rows."""

    def __init__(self, of_row: np.ndarray) -> None:
        self.of_row = of_row
        self.sizes = np.bincount(of_row)

    @classmethod
    def one_a_row(cls, rows: int) -> "People":
        return cls(np.arange(rows))

    @classmethod
    def by(cls, keys: np.ndarray) -> "People":
        """Rows with equal keys are one person's."""
        if not len(_repeated(keys)[0]):
            return cls.one_a_row(len(keys))
        _, first, places = np.unique(keys, return_index=True, return_inverse=True)
        return cls(first.argsort().argsort()[places])

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def grouped(self) -> bool:
        """Whether anyone has several rows."""
        return len(self) < len(self.of_row)

    @property
    def first_rows(self) -> np.ndarray:
        return self._order[self._starts]

    @cached_property
    def row_weights(self) -> np.ndarray:
        """Weights that add up to 1 for each person."""
        return 1 / self.sizes[self.of_row]

    def rows_of(self, chosen: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
        """The rows of each of the people in `chosen`, with row i going by `numbers[i]`."""
        rows, starts = numbers[self._order], self._starts[chosen]
        bounds = zip(starts.tolist(), (starts + self.sizes[chosen]).tolist(), strict=True)
        return [rows[start:end] for start, end in bounds]

    def count(self, chosen: np.ndarray) -> int:
        """The people who have a row in the mask `chosen`."""
        return int(np.count_nonzero(np.bincount(self.of_row[chosen]) if self.grouped else chosen))

    def count_by(self, codes: np.ndarray, kinds: int) -> np.ndarray:
        """For each of `kinds` codes, the people who have it in some row."""
        if self.grouped:
            pairs = np.sort(self.of_row * kinds + codes)
            codes = pairs[np.diff(pairs, prepend=-1) > 0] % kinds
        return np.bincount(codes, minlength=kinds)

    @cached_property
    def _order(self) -> np.ndarray:
        return self.of_row.argsort(kind="stable")

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum(self.sizes) - self.sizes


@dataclass(frozen=True)
class Identities:
    """For each row, 64 bits of its `content` and of its `group`, which is 0 where it has none.

    `copied` marks the rows that are there several times, and not by chance.
    """

    content: np.ndarray
    group: np.ndarray
    copied: np.ndarray

    @classmethod
    def of(cls, columns: Sequence[np.ndarray], group: np.ndarray | None = None) -> "Identities":
        content = np.zeros(len(columns[0]), np.uint64)
        for column in columns:
            content = scrambled(content ^ column)
        group = np.zeros_like(content) if group is None else group
        return cls(content, group, _copied(content, columns))

    @classmethod
    def by_position(cls, rows: int, group: np.ndarray | None = None) -> "Identities":
        """For samples whose content is not compared."""
        return cls.of([np.arange(rows, dtype=np.uint64)], group)

    def __getitem__(self, rows: np.ndarray) -> "Identities":
        if len(rows) == len(self.content) and (np.diff(rows) > 0).all():
            return self
        return Identities(self.content[rows], self.group[rows], self.copied[rows])

    def draws(self, key: bytes) -> np.ndarray:
        """For each row, a uniform number in [0, 1) that only `key` and its person decide.

        Rows without a group go by their content, so copies draw alike.
        """
        blocks = np.zeros((len(self.group), 2), "<u8")
        blocks[:, 0] = np.where(self.group > 0, self.group, self.content)
        # A block cipher on single blocks is a keyed hash that takes all rows in one call.
        cipher = Cipher(algorithms.AES(hashlib.sha256(key).digest()), modes.ECB())
        hashed = np.frombuffer(cipher.encryptor().update(blocks.tobytes()), "<u8")[::2]
        return (hashed >> np.uint64(11)) / 2**53

    @cached_property
    def people(self) -> People:
        """A group is a person, and so is each row that has none."""
        if not self.group.any():
            return People.one_a_row(len(self.group))
        alone = scrambled(np.arange(len(self.group), dtype=np.uint64))
        return People.by(np.where(self.group > 0, self.group, alone))

    @cached_property
    def linked(self) -> People:
        """The people, taking those who hold copies of one row for the same."""
        if not self.copied.any():
            return self.people
        from scipy.sparse import coo_matrix, csgraph

        holders, count = self.people.of_row[self.copied], len(self.people)
        copies = People.by(self.content[self.copied])
        links = np.ones(len(holders), bool), (holders, holders[copies.first_rows][copies.of_row])
        parts = csgraph.connected_components(coo_matrix(links, (count, count)), directed=False)[1]
        linked = People.by(parts[self.people.of_row])
        # Rows that chain most people together are no copies after all.
        chained = 2 * np.bincount(parts).max() > count
        return self.people if chained else linked


def _repeated(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The keys that occur more than once, and how often."""
    ordered = np.sort(keys)
    repeated, more = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    return repeated, more + 1


def _copied(content: np.ndarray, columns: Sequence[np.ndarray]) -> np.ndarray:
    rows = len(content)
    keys, counts = _repeated(content)
    if not (rare := counts <= max(2, COMMON_SHARE * rows)).any():
        return np.zeros(rows, bool)
    places = np.searchsorted(keys, content).clip(max=len(keys) - 1)
    repeats = keys[places] == content
    example = np.empty(len(keys), np.int64)
    example[places[repeats]] = np.flatnonzero(repeats)
    # How many such rows there would be if the columns of the other rows were independent.
    expected, doubtful = np.full(len(keys), float(rows)), np.flatnonzero(rare)
    for column in columns:
        if len(doubtful):
            ordered, values = np.sort(column), column[example[doubtful]]
            equal = np.searchsorted(ordered, values, "right") - np.searchsorted(ordered, values)
            expected[doubtful] *= (equal - counts[doubtful]) / rows
            doubtful = doubtful[expected[doubtful] >= CHANCE_SHARE * counts[doubtful]]
    rare[doubtful] = False
    return repeats & rare[places]


def own_rows(
    labels: np.ndarray, spec: Data, seed: int, index: int, count: int, people: People | None = None
) -> np.ndarray:
    """A peer's shard of the `spec.limit` rows that are used. No person is in two shards."""
    if count == 1 and (spec.limit or len(labels)) >= len(labels):
        return np.arange(len(labels))
    pool = np.random.RandomState(seed).permutation(len(labels))[: spec.limit]
    pooled = People.by(people.of_row[pool]) if people else People.one_a_row(len(pool))
    firsts = labels[pool[pooled.first_rows]]
    own = shard(firsts, spec.partition or "iid", spec.alpha, seed, index, count)
    return pool[np.isin(pooled.of_row, own)]


def shard(
    labels: np.ndarray, partition: Partition, alpha: float, seed: int, index: int, count: int
) -> np.ndarray:
    """The rows of peer `index` among `count`."""
    # The legacy generator's stream is frozen, so peers with different NumPy versions agree.
    random = np.random.RandomState(seed)
    order = random.permutation(len(labels))
    if partition == "iid" or count == 1:
        return np.sort(order[index::count])
    classes = np.unique(labels)
    rows = []
    for place, label in enumerate(classes):
        shares = _class_shares(partition, alpha, random, place, len(classes), count)
        members = order[labels[order] == label]
        cuts = np.rint(np.cumsum(shares / shares.sum()) * len(members)).astype(int)
        rows.append(np.split(members, cuts[:-1])[index])
    return np.sort(np.concatenate(rows))


def drawn_rows(identities: Identities, seed: int, index: int, count: int) -> np.ndarray:
    """A peer's iid shard, in which no person's place depends on anyone else's rows."""
    draws = identities.draws(f"partition {seed}".encode())
    return np.flatnonzero((draws * count).astype(np.int64) == index)


def drawn_rows_by_class(
    identities: Identities,
    labels: np.ndarray,
    classes: int,
    spec: Data,
    seed: int,
    index: int,
    count: int,
) -> np.ndarray:
    """The same for an uneven partition. A person goes by the class of their first row."""
    random, partition = np.random.RandomState(seed), spec.partition or "iid"
    shares = [
        _class_shares(partition, spec.alpha, random, c, classes, count) for c in range(classes)
    ]
    bounds = np.cumsum(np.pad(shares, ((0, 0), (1, 0))), axis=1)
    people = identities.people
    low, high = (bounds / bounds[:, -1:])[:, index : index + 2][labels[people.first_rows]].T
    draws = identities.draws(f"partition {seed}".encode())[people.first_rows]
    return np.flatnonzero(((low <= draws) & (draws < high))[people.of_row])


def _class_shares(
    partition: Partition,
    alpha: float,
    random: np.random.RandomState,
    place: int,
    classes: int,
    count: int,
) -> np.ndarray:
    """In what proportions `count` peers get the class at `place`."""
    if partition == "dirichlet":
        return random.dirichlet(np.full(count, alpha))
    if partition == "paper":
        shares = np.full(count, (1 - FAVOURED_SHARE) / (count - 1))
        shares[place % count] = FAVOURED_SHARE
        return shares
    if count >= classes:
        return (np.arange(count) * classes // count == place).astype(float)
    return np.eye(count)[place * count // classes]
