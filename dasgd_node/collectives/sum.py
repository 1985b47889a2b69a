"""The sum: integers added up along the tree of each piece's owner.

The owner turns the sum into a result, which goes back down its tree. Every member thus ends with
the same bits, and sends under two copies of the vector on average, on any connected graph. The
sum is exact, unless a piece asks to be quantised.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dasgd_node.collectives.codecs import NOTHING, FixedPoint, Rounding
from dasgd_node.collectives.quantised import QuantisedSum
from dasgd_node.collectives.trees import Reduction, reduce_over_trees
from dasgd_node.topology.weights import Weights
from dasgd_node.transport.group import Group

# Below this many values an owner, parcels cost more than sharing the work saves.
LEAST_SHARE = 2**15
# An owner's pieces are under way together up to this many values, which bounds the memory taken.
BUNDLE = 2**20
# They travel in parcels of about this many values, so that a member passes one on while the next
# arrives. It is a whole number of rounding blocks, and fits in one frame at 32 bits.
PARCEL = 2**16 - 2**10
_PADDING = np.zeros(8, np.uint8)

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
    # Receives the result. It may be `values` itself, and is no longer.
    result: Tensor
    # What the owner makes of the members' mean. It may overwrite its argument.
    finish: Callable[[Tensor], Tensor] = lambda mean: mean
    # The width of the integers that go up, and of the result. At 32 or more it is not rounded.
    bits_up: int = 32
    bits_down: int = 32
    # If given, the piece is quantised to `bits_down` both ways. It is on the host, holds what this
    # member's last rounding lost, and is overwritten with what this one loses.
    residual: Tensor | None = None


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
    bounds, members = dict(bounds), len(group.members)
    for whole in _waves(pieces):
        with _on_host(whole) as wave:
            flat = itertools.chain(*wave)
            quantised = [_quantised(piece, members) for piece in flat if piece.residual is not None]
            wave = [exact for each in wave if (exact := [p for p in each if p.residual is None])]
            while wave or quantised:
                sums = [_ScaledBundle(bundle, bounds, members) for bundle in wave]
                parcels: list[Reduction] = [p for each in sums for p in each.parcels()]
                parcels += [p for each in quantised for p in each.parcels(PARCEL)]
                reduce_over_trees(group, tag, parcels)
                for done in sums:
                    bounds |= done.next_bounds()
                wave, quantised = [done.pieces for done in sums if done.overflowed], []
    return bounds


def masked_mean(
    group: Group, tag: str, pieces: Sequence[Piece], bounds: Bounds, mask: Mask
) -> None:
    """Like `tree_mean` under fixed bounds, which the values must keep. Masks must sum to zero."""
    for whole in _waves(pieces):
        with _on_host(whole) as wave:
            sums = [_Bundle(bundle, bounds, len(group.members), mask) for bundle in wave]
            reduce_over_trees(group, tag, [parcel for each in sums for parcel in each.parcels()])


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


@contextmanager
def _on_host(wave: list[list[Piece]]) -> Iterator[list[list[Piece]]]:
    """The pieces with their tensors on the host. Results go back to their device afterwards."""

    def hosted(piece: Piece) -> Piece:
        def finish(mean: Tensor) -> Tensor:
            return piece.finish(mean.to(piece.result)).nan_to_num_(0, 0, 0).cpu()

        result = piece.result
        result = result if result.is_cpu else torch.empty_like(result, device="cpu")
        return replace(piece, values=piece.values.cpu(), result=result, finish=finish)

    copies = [list(map(hosted, bundle)) for bundle in wave]
    yield copies
    for piece, copy in zip(itertools.chain(*wave), itertools.chain(*copies), strict=True):
        piece.result.copy_(copy.result, non_blocking=True)


def _quantised(piece: Piece, members: int) -> QuantisedSum:
    def finish(total: np.ndarray) -> np.ndarray:
        return piece.finish(torch.from_numpy(total).div_(members)).numpy()

    assert piece.residual is not None
    arrays = piece.values.numpy().copy(), piece.residual.numpy(), piece.result.numpy()
    return QuantisedSum(piece.owner, piece.bits_down, *arrays, finish)


class _Bundle:
    """One member's part in summing one owner's pieces. Integers wrap round, so masks cancel."""

    overflowed = False

    def __init__(
        self, pieces: list[Piece], bounds: Bounds, members: int, mask: Mask | None = None
    ) -> None:
        self.pieces, self._members, self._mask = pieces, members, mask
        self._values = [piece.values.numpy() for piece in pieces]
        self._bounds = [np.array(bounds.get(p.name) or [NOTHING] * len(p.sizes)) for p in pieces]
        self.codecs = [
            FixedPoint(piece.sizes, own.dtype, piece.bits_up, members)
            for piece, own in zip(pieces, self._values, strict=True)
        ]
        self._totals: dict[int, np.ndarray] = {}
        self._results: dict[int, np.ndarray] = {}

    def parcels(self) -> Iterator["_Parcel"]:
        spans: list[tuple[int, slice]] = []
        for place, values in enumerate(self._values):
            for start in range(0, len(values), PARCEL):
                span = slice(start, min(start + PARCEL, len(values)))
                if sum(s.stop - s.start for _, s in (*spans, (place, span))) > PARCEL:
                    yield _Parcel(self, spans)
                    spans = []
                spans.append((place, span))
        yield _Parcel(self, spans)

    def total(self, place: int) -> np.ndarray:
        """This member's integers for a piece, to which its children's are added."""
        if place not in self._totals:
            total = self._totals[place] = self.codecs[place].encode(
                self._values[place], self._bounds[place]
            )
            if self._mask:
                self._mask(self.pieces[place].name, total)
        return self._totals[place]

    def result(self, place: int) -> np.ndarray:
        """At the owner, once all is added up."""
        if place not in self._results:
            piece, total = self.pieces[place], self.total(place)
            mean = torch.from_numpy(self.codecs[place].decode(total, self._bounds[place]))
            result = piece.finish(mean.div_(self._members))
            self.release(place)
            # Parcels go in order, so the last piece's result has been sent.
            self._results = {place: result.numpy()}
        return self._results[place]

    def release(self, place: int) -> None:
        """The piece's integers are needed no more."""
        del self._totals[place]

    def preamble(self) -> np.ndarray:
        return np.empty(0, np.uint8)

    def hear(self, data: np.ndarray) -> None:
        """Take in the preamble with which `data` begins."""


class _ScaledBundle(_Bundle):
    """A bundle whose parcels begin with the largest exponent of each tensor in the subtree."""

    def __init__(self, pieces: list[Piece], bounds: Bounds, members: int) -> None:
        super().__init__(pieces, bounds, members)
        counts = [len(piece.sizes) for piece in pieces]
        pairs = zip(self.codecs, self._values, strict=True)
        self._exponents = np.concatenate([codec.exponents(own) for codec, own in pairs])
        self._limits = np.repeat([codec.limit for codec in self.codecs], counts)
        self._all_bounds, self._cuts = np.concatenate(self._bounds), np.cumsum(counts)[:-1]
        self.overflowed = bool((self._exponents > self._all_bounds).any())

    def preamble(self) -> np.ndarray:
        return self._exponents.astype("<i2").view(np.uint8)

    def hear(self, data: np.ndarray) -> None:
        if len(data) < (due := 2 * len(self._exponents)):
            raise ValueError(f"sent {len(data):,} bytes where at least {due:,} were due")
        if ((exponents := data[:due].view("<i2")) > self._limits).any():
            raise ValueError("sent values that are not finite")
        self._exponents = np.maximum(self._exponents, exponents)
        self.overflowed = bool((self._exponents > self._all_bounds).any())

    def next_bounds(self) -> Bounds:
        exponents = np.split(self._exponents, self._cuts)
        parts = zip(self.pieces, self.codecs, self._bounds, exponents, strict=True)
        return {p.name: tuple(codec.next_bounds(b, e).tolist()) for p, codec, b, e in parts}


class _Parcel:
    """The reduction of some spans of a bundle's pieces. After an overflow only preambles travel."""

    def __init__(self, bundle: _Bundle, spans: list[tuple[int, slice]]) -> None:
        self.root, self._bundle, self._spans = bundle.pieces[0].owner, bundle, spans

    def add(self, child: str, data: np.ndarray) -> None:
        bundle = self._bundle
        bundle.hear(data)
        if not bundle.overflowed:
            totals = [bundle.total(place)[span] for place, span in self._spans]
            for own, theirs in zip(
                totals, self._split(data, [t.nbytes for t in totals]), strict=True
            ):
                own += theirs.view(own.dtype)

    def subtotal(self) -> np.ndarray:
        bundle, parts = self._bundle, []
        for place, span in [] if bundle.overflowed else self._spans:
            parts.append((total := bundle.total(place))[span].view(np.uint8))
            if span.stop == len(total):
                bundle.release(place)
        return self._joined(parts)

    def answer(self) -> np.ndarray:
        bundle = self._bundle
        spans = [] if bundle.overflowed else self._spans
        return self._joined([self._rounding(p, s).encode(bundle.result(p)[s]) for p, s in spans])

    def take(self, data: np.ndarray) -> None:
        self._bundle.hear(data)
        if not self._bundle.overflowed:
            codecs = [self._rounding(*span) for span in self._spans]
            parts = self._split(data, [codec.size for codec in codecs])
            for (place, span), codec, part in zip(self._spans, codecs, parts, strict=True):
                codec.decode(part, self._bundle.pieces[place].result.numpy()[span])

    def _rounding(self, place: int, span: slice) -> Rounding:
        piece = self._bundle.pieces[place]
        length = len(range(len(piece.result))[span])
        return Rounding(length, np.dtype(f"<f{piece.result.itemsize}"), piece.bits_down)

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """The preamble and the parts, each padded to a multiple of 8 bytes."""
        padded = [(part, _PADDING[: -len(part) % 8]) for part in (self._bundle.preamble(), *parts)]
        return np.concatenate(list(itertools.chain(*padded)))

    def _split(self, data: np.ndarray, sizes: list[int]) -> list[np.ndarray]:
        padded = (size + -size % 8 for size in (len(self._bundle.preamble()), *sizes))
        *starts, due = itertools.accumulate(padded)
        if len(data) != due:
            raise ValueError(f"sent {len(data):,} bytes where {due:,} were due")
        return [data[start : start + size] for start, size in zip(starts, sizes, strict=True)]
