"""The peers of one view, working in lockstep. Every method may raise Regroup."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from functools import cache, cached_property
from typing import Any, NoReturn, TypeVar

import numpy as np
from pydantic import TypeAdapter, ValidationError

from dasgd_node.topology.graphs import distances
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport import wire
from dasgd_node.transport.mesh import Mesh, Regroup

Value = TypeVar("Value")
_NOTHING = memoryview(b"")
_CONTENTS = {"x": pb.CONTENT_X, "y": pb.CONTENT_Y, "padding": pb.CONTENT_PADDING}


@cache
def _notes(kind: Any) -> TypeAdapter[dict[str, Any]]:
    return TypeAdapter(dict[str, kind])


class Group:
    """Collective operations. All members must call the same ones in the same order."""

    def __init__(self, mesh: Mesh) -> None:
        self.view, self.weights = mesh.current()
        self.me = mesh.me
        self.members = list(self.weights.rows)
        self.edge_weights = self.weights.rows[self.me]
        self._mesh = mesh
        self._round = 0
        self._votes = 0
        self._ballot_closes: int | None = None

    @property
    def seconds_waited(self) -> float:
        return self._mesh.seconds_waited

    def swap(self, symbol: str, data: np.ndarray) -> dict[str, np.ndarray]:
        """Trade the bytes of the vector "x" or "y", or "padding", with every neighbour."""
        return self._trade(_CONTENTS[symbol], dict.fromkeys(self.edge_weights, data.data))

    def gather(self, value: Value, kind: Any) -> dict[str, Value]:
        """Every member's value, in the members' order. `kind` says how to validate them."""
        notes = _notes(kind)
        known = notes.validate_json(notes.dump_json({self.me: value}))
        for hop in range(1, self.weights.diameter + 1):
            sent = {
                peer: memoryview(notes.dump_json({author: known[author] for author in authors}))
                for peer in self.edge_weights
                if (authors := self._routes.get((self.me, peer, hop)))
            }
            for peer, data in self._trade(pb.CONTENT_NOTES, sent).items():
                try:
                    heard = notes.validate_json(data.tobytes()) if len(data) else {}
                except ValidationError:
                    self.reject(peer, "sent notes that cannot be read")
                if heard.keys() != set(self._routes.get((peer, self.me, hop), ())):
                    self.reject(peer, "left out a note that it had to pass on, or added one")
                known.update(heard)
        return {member: known[member] for member in self.members}

    def share(self, fact: Any, value: Value, kind: Any) -> dict[str, Value]:
        return self.gather(value, kind)

    def spread(
        self, holders: Collection[str], pack: Callable[[], bytes], take: Callable[[bytes], None]
    ) -> None:
        """Pass state from `holders` to the other members, each from a neighbour nearer to one.

        `take` raises ValueError for state that it cannot use.
        """
        rows = self.weights.rows
        hops = distances(rows, *holders)
        source = {
            peer: min(sorted(rows[peer]), key=hops.__getitem__) for peer in rows if hops[peer]
        }
        for hop in range(1, max(hops.values()) + 1):
            takers = [p for p in self.edge_weights if hops[p] == hop and source[p] == self.me]
            data = memoryview(pack()) if takers else _NOTHING
            received = self._trade(pb.CONTENT_STATE, dict.fromkeys(takers, data))
            if hops[self.me] == hop:
                try:
                    take(received[source[self.me]].tobytes())
                except ValueError as error:
                    self.reject(source[self.me], f"sent state that cannot be used ({error})")

    def vote(self, votes: int) -> None:
        """Open a ballot with these bits, unless one is under way. It rides on the next rounds."""
        closes = self._round + self.weights.diameter
        if self._ballot_closes in (None, closes):
            self._votes, self._ballot_closes = votes, closes

    def tally(self) -> int | None:
        """The bitwise or of all members' votes, which all learn in the same round."""
        if not self.edge_weights:
            # A peer that trains alone has no rounds in which to show life or see others return.
            self._mesh.swap(self.view, {})
        if self._ballot_closes is None or self._round < self._ballot_closes:
            return None
        self._ballot_closes = None
        return self._votes

    def reject(self, peer: str, fault: str) -> NoReturn:
        """Drop a neighbour for what it sent."""
        self._mesh.ban(peer, fault)
        raise Regroup

    @cached_property
    def _routes(self) -> dict[tuple[str, str, int], list[str]]:
        """Whose notes cross each of this peer's links, by sender, receiver and hop."""
        routes, weights = defaultdict(list), self.weights
        for author, hops in weights.hops.items():
            for reader in {self.me, *self.edge_weights} - {author}:
                if self.me in (reader, sender := weights.relay(author, reader)):
                    routes[sender, reader, hops[reader]].append(author)
        return routes

    def _trade(self, content: pb.Content, data: Mapping[str, memoryview]) -> dict[str, np.ndarray]:
        """One round. Neighbours that `data` leaves out get an empty parcel."""
        parts = {peer: data.get(peer, _NOTHING) for peer in self.edge_weights}
        distinct = {id(part): part for part in parts.values()}
        frames = {key: self._frames(content, part) for key, part in distinct.items()}
        outgoing = {peer: frames[id(part)] for peer, part in parts.items()}
        parcels = self._mesh.swap(self.view, outgoing)
        for peer, parcel in parcels.items():
            if (parcel.header.round, parcel.header.content) != (self._round, content):
                self.reject(peer, "sent a parcel out of turn")
            self._votes |= parcel.header.votes
        self._round += 1
        return {peer: parcel.data for peer, parcel in parcels.items()}

    def _frames(self, content: pb.Content, data: memoryview) -> list[bytes]:
        header = pb.Header(
            view=self.view, round=self._round, content=content, size=len(data), votes=self._votes
        )
        return wire.parcel_frames(header, data)
