"""Reducing along shortest-path trees, and the collectives for small values that rest on it."""

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, Protocol, TypeVar, cast

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dasgd_node.topology.graphs import distances
from dasgd_node.topology.weights import Weights
from dasgd_node.transport.group import Group

Value = TypeVar("Value")
Result = TypeVar("Result")
# The most that compressed JSON may unfold to.
MOST_TEXT_BYTES = 2**26


class Reduction(Protocol):
    """One member's part in one tree. A ValueError completes "it ..." about the bytes' sender."""

    @property
    def root(self) -> str: ...

    def add(self, child: str, data: np.ndarray) -> None:
        """Take in what a child's subtree has come to."""
        ...

    def subtotal(self) -> np.ndarray:
        """What this member's subtree has come to."""
        ...

    def answer(self) -> np.ndarray:
        """At the root, what to tell everyone."""
        ...

    def take(self, data: np.ndarray) -> None:
        """Take in the answer. The root does so too, so that all have the same."""
        ...


def reduce_over_trees(group: Group, tag: str, reductions: Sequence[Reduction]) -> None:
    """Run each reduction up the tree of its root, and the answer back down.

    Nothing is sent but along the trees. Going up, a member serves the furthest roots first, and
    going down the nearest, so both ends of a link meet the trees in the same order.
    """
    weights, me = group.weights, group.me

    def depth(reduction: Reduction) -> int:
        return weights.hops[reduction.root][me]

    for reduction in sorted(reductions, key=depth, reverse=True):
        tree = weights.tree(reduction.root)
        for child in tree.children[me]:
            with rejecting(group, child):
                reduction.add(child, group.receive(child, tag))
        if parent := tree.parents.get(me):
            group.send([parent], tag, reduction.subtotal())
    for reduction in sorted(reductions, key=depth):
        tree = weights.tree(reduction.root)
        if parent := tree.parents.get(me):
            # Checked before it is passed on, so that no honest member is blamed for it.
            with rejecting(group, parent):
                reduction.take(data := group.receive(parent, tag))
            group.send(tree.children[me], tag, data)
        else:
            group.send(tree.children[me], tag, data := reduction.answer())
            reduction.take(data)
    group.hops += weights.diameter


@contextmanager
def rejecting(group: Group, peer: str) -> Iterator[None]:
    """Drop `peer` if its bytes raise a ValueError, whose text completes "it ..."."""
    try:
        yield
    except ValueError as fault:
        group.reject(peer, str(fault))


def all_reduce(
    group: Group, tag: str, value: Value, kind: Any, merge: Callable[[Value, Value], Value]
) -> Value:
    """All members' values merged. One member has the last word, so all get the same bits."""
    notes = _Notes(group.weights.by_centrality[0], value, _adapter(kind), merge)
    reduce_over_trees(group, tag, [notes])
    return notes.value


def conclude(
    group: Group,
    tag: str,
    value: Value,
    kind: Any,
    merge: Callable[[Value, Value], Value],
    work_out: Callable[[Value], Result],
    result_kind: Any,
) -> Result:
    """What one member works out from all members' values merged. They may be large."""
    root = group.weights.by_centrality[0]
    notes = _Concluding(root, value, _adapter(kind), merge, work_out, _adapter(result_kind))
    reduce_over_trees(group, tag, [notes])
    return cast(Result, notes.value)


def all_gather(group: Group, tag: str, value: Value, kind: Any) -> dict[str, Value]:
    """Every member's value, in the members' order. `kind` says how to validate them."""
    root, adapter = group.weights.by_centrality[0], _adapter(dict[str, kind])
    notes = _Gathering(root, {group.me: value}, adapter, lambda a, b: b | a, group.weights)
    reduce_over_trees(group, tag, [notes])
    return {member: notes.value[member] for member in group.members}


def broadcast(
    group: Group,
    tag: str,
    holders: Collection[str],
    pack: Callable[[], bytes],
    take: Callable[[bytes], None],
) -> None:
    """Pass state from `holders` to the other members, each from a neighbour nearer to one.

    `take` raises ValueError for state that it cannot use.
    """
    rows = group.weights.rows
    hops = distances(rows, *holders)

    def source(peer: str) -> str | None:
        return min(sorted(rows[peer]), key=hops.__getitem__) if hops[peer] else None

    if giver := source(group.me):
        data = group.receive(giver, tag)
        try:
            take(data.tobytes())
        except ValueError as error:
            group.reject(giver, f"sent state that cannot be used ({error})")
    if takers := [peer for peer in group.edge_weights if source(peer) == group.me]:
        group.send(takers, tag, np.frombuffer(pack(), np.uint8))


def decide(group: Group, tag: str, work_out: Callable[[], Value], kind: Any) -> Value:
    """What the first member works out, where each member's arithmetic could come out otherwise."""
    adapter, first = _adapter(kind), group.members[0]
    known = [work_out()] if group.me == first else []
    broadcast(
        group,
        tag,
        [first],
        lambda: adapter.dump_json(known[0]),
        lambda data: known.append(adapter.validate_json(data)),
    )
    return known[0]


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


@dataclass
class _Notes(Generic[Value]):
    """A reduction of JSON."""

    root: str
    value: Value
    adapter: TypeAdapter[Value]
    merge: Callable[[Value, Value], Value]

    def add(self, child: str, data: np.ndarray) -> None:
        self.value = self.merge(self.value, self._read(data))

    def subtotal(self) -> np.ndarray:
        return np.frombuffer(self.adapter.dump_json(self.value), np.uint8)

    answer = subtotal

    def take(self, data: np.ndarray) -> None:
        self.value = self._read(data)

    def _read(self, data: np.ndarray) -> Value:
        try:
            return self.adapter.validate_json(data.tobytes())
        except ValidationError:
            raise ValueError("sent notes that cannot be read") from None


@dataclass
class _Gathering(_Notes[dict[str, Any]]):
    """Notes by member, which must come from exactly the members that the tree has there."""

    weights: Weights

    def add(self, child: str, data: np.ndarray) -> None:
        authors = {*self.value, *distances(self.weights.tree(self.root).children, child)}
        super().add(child, data)
        self._require(authors)

    def take(self, data: np.ndarray) -> None:
        super().take(data)
        self._require(set(self.weights.rows))

    def _require(self, authors: set[str]) -> None:
        if self.value.keys() != authors:
            raise ValueError("left out a note that it had to pass on, or added one")


@dataclass
class _Concluding(_Notes[Any]):
    """Compressed notes, whose answer is of another kind than what goes up."""

    work_out: Callable[[Any], Any]
    result_adapter: TypeAdapter[Any]

    def subtotal(self) -> np.ndarray:
        return np.frombuffer(zlib.compress(super().subtotal().data, 1), np.uint8)

    def answer(self) -> np.ndarray:
        self.value, self.adapter = self.work_out(self.value), self.result_adapter
        return self.subtotal()

    def take(self, data: np.ndarray) -> None:
        self.adapter = self.result_adapter
        super().take(data)

    def _read(self, data: np.ndarray) -> Any:
        try:
            text = zlib.decompressobj().decompress(data.data, MOST_TEXT_BYTES)
        except zlib.error:
            text = b""
        return super()._read(np.frombuffer(text, np.uint8))
