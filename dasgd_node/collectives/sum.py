"""The exact sum: integers added up along the tree of each piece's owner.

The owner turns the sum into a result, which goes back down its tree. Every member thus ends with
the same bits, and sends under two copies of the vector on average, on any connected graph.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dasgd_node.collectives.codecs import NOTHING, FixedPoint, Rounding
from dasgd_node.collectives.trees import reduce_over_trees
from dasgd_node.topology.weights import Weights
from dasgd_node.transport.group import Group

# Below this many values an owner, parcels cost more than sharing the work saves.
LEAST_SHARE = 2**15
# An owner's pieces travel together up to this many values, which bounds an exchange's memory.
BUNDLE = 2**20

# By the name of a piece, the bounds of its tensors. All members must pass the same.
Bounds = Mapping[str, tuple[int, ...]]
# Adds a mask to one piece's integers, in place.
Mask = Callable[[str, np.ndarray], None]


@dataclass(frozen=True)
class Piece:
    """Whole tensors of `sizes`, laid end to end in `values`, that one member owns."""

    name: str
    owner: str
    values: Tensor
    sizes: Sequence[int]
    # Receives the result. It may be `values` itself.
    result: Tensor
    # What the owner makes of the members' mean. It may overwrite its argument.
    finish: Callable[[Tensor], Tensor] = lambda mean: mean
    # The width of the integers that go up, and of the result. At 32 or more it is not rounded.
    bits_up: int = 32
    bits_down: int = 32


def assign_owners(sizes: Sequence[int], declared: Weights, members: Collection[str]) -> list[str]:
    """An owner for each piece. A piece leaves its usual owner only while that one is away."""
    count = max(sum(sizes) // LEAST_SHARE, 1)
    loads = dict.fromkeys(declared.by_centrality, 0)
    owners = [""] * len(sizes)
    for candidates in (list(loads)[:count], [peer for peer in loads if peer in members][:count]):
        unowned = [place for place, owner in enumerate(owners) if owner not in members]
        for place in sorted(unowned, key=lambda place: -sizes[place]):
            owners[place] = min(candidates, key=loads.__getitem__)
            loads[owners[place]] += sizes[place]
    return owners


def tree_mean(group: Group, tag: str, pieces: Sequence[Piece], bounds: Bounds) -> Bounds:
    """Fill each piece's result from the members' mean, and return the bounds for the next call.

    Bounds come from earlier calls, so that agreeing on them takes no exchange of its own. Where
    one is missing or too low, only exponents travel, and those pieces go again.
    """
    pieces = [piece for piece in pieces if len(piece.values)]
    if len(group.members) == 1:
        for piece in pieces:
            piece.result.copy_(piece.finish(piece.values))
        return bounds
    bounds = dict(bounds)
    for wave in _waves(pieces):
        while wave:
            sums = [_ScaledSum(bundle, bounds, len(group.members)) for bundle in wave]
            reduce_over_trees(group, tag, sums)
            for done in sums:
                bounds |= done.next_bounds()
            wave = [bundle for bundle, done in zip(wave, sums, strict=True) if done.overflowed]
    return bounds


def masked_mean(
    group: Group, tag: str, pieces: Sequence[Piece], bounds: Bounds, mask: Mask
) -> None:
    """Like `tree_mean` under fixed bounds, which the values must keep. Masks must sum to zero."""
    for wave in _waves(pieces):
        sums = [_Sum(bundle, bounds, len(group.members), mask) for bundle in wave]
        reduce_over_trees(group, tag, sums)


def _waves(pieces: Sequence[Piece]) -> Iterator[list[list[Piece]]]:
    """Bundles that travel at the same time, at most one an owner."""
    bundles: dict[str, list[list[Piece]]] = {}
    for piece in pieces:
        owned = bundles.setdefault(piece.owner, [[]])
        if sum(len(other.values) for other in owned[-1]) >= BUNDLE:
            owned.append([])
        owned[-1].append(piece)
    for wave in itertools.zip_longest(*bundles.values()):
        yield [bundle for bundle in wave if bundle]


class _Layout:
    """Where parts of the given sizes lie in a parcel. Each starts at a multiple of 8 bytes."""

    def __init__(self, sizes: Sequence[int]) -> None:
        *starts, self.size = itertools.accumulate((size + -size % 8 for size in sizes), initial=0)
        self._spans = [slice(at, at + size) for at, size in zip(starts, sizes, strict=True)]

    def parts(self, data: np.ndarray) -> list[np.ndarray]:
        if len(data) != self.size:
            raise ValueError(f"sent {len(data):,} bytes where {self.size:,} were due")
        return [data[span] for span in self._spans]


class _Sum:
    """One member's part in summing one owner's bundle. Integers wrap round, so masks cancel."""

    def __init__(
        self,
        pieces: list[Piece],
        bounds: Bounds,
        members: int,
        mask: Mask | None = None,
        preamble: int = 0,
    ) -> None:
        self.root, self._pieces, self._members, self._mask = pieces[0].owner, pieces, members, mask
        self._values = [piece.values.cpu().numpy() for piece in pieces]
        self._bounds = [np.array(bounds.get(p.name) or [NOTHING] * len(p.sizes)) for p in pieces]
        pairs = list(zip(pieces, self._values, strict=True))
        self._up = [FixedPoint(p.sizes, own.dtype, p.bits_up, members) for p, own in pairs]
        self._down = [
            Rounding(len(p.result), np.dtype(f"<f{p.result.itemsize}"), p.bits_down) for p in pieces
        ]
        self._up_layout = _Layout([preamble, *(codec.size for codec in self._up)])
        self._down_layout = _Layout([preamble, *(codec.size for codec in self._down)])
        self._total: np.ndarray | None = None

    def add(self, child: str, data: np.ndarray) -> None:
        for own, theirs in zip(self._integers(self._own()), self._integers(data), strict=True):
            own += theirs

    def subtotal(self) -> np.ndarray:
        total, self._total = self._own(), None
        return total

    def answer(self) -> np.ndarray:
        data, totals = np.zeros(self._down_layout.size, np.uint8), _Sum.subtotal(self)
        parts = zip(self._integers(totals), self._down_layout.parts(data)[1:], strict=True)
        for place, (total, out) in enumerate(parts):
            piece, mean = self._pieces[place], self._up[place].decode(total, self._bounds[place])
            result = piece.finish(torch.from_numpy(mean).div_(self._members).to(piece.result))
            self._down[place].encode(result.nan_to_num_(0, 0, 0).cpu().numpy(), out)
        return data

    def take(self, data: np.ndarray) -> None:
        parts = self._down_layout.parts(data)[1:]
        for piece, codec, part in zip(self._pieces, self._down, parts, strict=True):
            codec.decode(part, (on_host := piece.result.cpu()).numpy())
            piece.result.copy_(on_host)

    def _own(self) -> np.ndarray:
        """This member's integers, to which its children's are added."""
        if self._total is None:
            self._total = np.zeros(self._up_layout.size, np.uint8)
            for place, out in enumerate(self._integers(self._total)):
                self._up[place].encode(self._values[place], self._bounds[place], out)
                if self._mask:
                    self._mask(self._pieces[place].name, out)
        return self._total

    def _integers(self, data: np.ndarray) -> list[np.ndarray]:
        parts = self._up_layout.parts(data)[1:]
        return [part.view(codec.integers) for codec, part in zip(self._up, parts, strict=True)]


class _ScaledSum(_Sum):
    """A sum whose parcels begin with the largest exponent that each tensor has had so far."""

    def __init__(self, pieces: list[Piece], bounds: Bounds, members: int) -> None:
        counts = [len(piece.sizes) for piece in pieces]
        super().__init__(pieces, bounds, members, preamble=2 * sum(counts))
        pairs = zip(self._up, self._values, strict=True)
        self._exponents = np.concatenate([codec.exponents(own) for codec, own in pairs])
        self._limits = np.repeat([codec.limit for codec in self._up], counts)
        self._all_bounds, self._cuts = np.concatenate(self._bounds), np.cumsum(counts)[:-1]

    @property
    def overflowed(self) -> bool:
        return bool((self._exponents > self._all_bounds).any())

    def add(self, child: str, data: np.ndarray) -> None:
        self._exponents = np.maximum(self._exponents, self._read_exponents(data))
        if not self.overflowed:
            super().add(child, data)

    def subtotal(self) -> np.ndarray:
        return self._with_exponents(super().subtotal)

    def answer(self) -> np.ndarray:
        return self._with_exponents(super().answer)

    def take(self, data: np.ndarray) -> None:
        self._exponents = self._read_exponents(data)
        if not self.overflowed:
            super().take(data)

    def next_bounds(self) -> Bounds:
        exponents = np.split(self._exponents, self._cuts)
        parts = zip(self._pieces, self._up, self._bounds, exponents, strict=True)
        return {p.name: tuple(codec.next_bounds(b, e).tolist()) for p, codec, b, e in parts}

    def _with_exponents(self, rest: Callable[[], np.ndarray]) -> np.ndarray:
        preamble = self._exponents.astype("<i2").view(np.uint8)
        if self.overflowed:
            return preamble
        (data := rest())[: len(preamble)] = preamble
        return data

    def _read_exponents(self, data: np.ndarray) -> np.ndarray:
        if len(data) < (due := 2 * len(self._exponents)):
            raise ValueError(f"sent {len(data):,} bytes where at least {due:,} were due")
        exponents = data[:due].view("<i2").astype(np.int64)
        if (exponents > self._limits).any():
            raise ValueError("sent values that are not finite")
        return exponents
