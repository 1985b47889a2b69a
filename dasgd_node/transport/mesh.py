"""One peer's connections to its neighbours, whatever carries them."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from dasgd_node.topology.weights import Weights
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport import wire
from dasgd_node.transport.roster import Roster
from dasgd_node.transport.wire import Assembler, Misbehaviour, Parcel

log = logging.getLogger("dasgd")

MAX_NOTES_BYTES = 32 * 1024 * 1024
MEAN_PARCEL_BYTES = 128 * 1024
BAN_SECONDS = 60.0
# How long a node that was asked to leave still waits for one parcel.
PARTING_SECONDS = 5.0
_POLL_SECONDS = 0.2


class Regroup(Exception):
    """The view changed. The transaction in progress is void, and the peers must meet again."""


class Link(Protocol):
    """An ordered, reliable channel to one neighbour. Neither method blocks."""

    def send(self, frames: list[bytes]) -> None: ...

    def close(self) -> None: ...


@dataclass(eq=False)
class Connection:
    """A link and what has arrived on it."""

    peer: str
    link: Link
    assembler: Assembler = field(default_factory=Assembler)
    inbox: deque[Parcel] = field(default_factory=deque)
    heard: float = field(default_factory=time.monotonic)
    # Frames since the last count that completed no parcel.
    chatter: int = 0


class Mesh:
    """Inboxes and the roster. Links feed it from their own threads; the node's thread waits."""

    def __init__(
        self,
        me: str,
        declared: Weights,
        busy_timeout: float,
        leaving: Callable[[], bool],
        lock: "threading.RLock | None" = None,
    ) -> None:
        self.me, self.declared, self.leaving = me, declared, leaving
        self.parcel_limit = MAX_NOTES_BYTES
        self.bytes_sent = 0
        self.seconds_waited = 0.0
        self._busy_timeout = busy_timeout
        self._changed = threading.Condition(lock)
        self._roster = Roster(me, declared)
        self._connections: dict[str, Connection] = {}
        self._trouble = dict.fromkeys(declared.rows[me], "not heard from")
        self._bans: dict[str, float] = {}
        self._active = time.monotonic()

    @property
    def hung(self) -> bool:
        """Whether the node has been inside one computation for too long."""
        return time.monotonic() - self._active > self._busy_timeout

    @property
    def inbox_limit(self) -> int:
        """An honest neighbour is at most one call ahead, with a tree a peer and long parcels."""
        return 2 * len(self.declared.rows) + 4 + self.parcel_limit // MEAN_PARCEL_BYTES

    # For links.

    def barred(self, peer: str) -> str | None:
        """Why no link to `peer` is wanted now, if that is so."""
        if self.hung:
            return f"{self.me} has been busy for over {self._busy_timeout:g} s and counts as hung"
        if time.monotonic() < self._bans.get(peer, 0):
            return f"{self.me} has dropped {peer} for now: {self._trouble[peer]}"
        return None

    def attach(self, peer: str, link: Link) -> Connection:
        """Start using a link. It replaces any older one, whose other end must be gone."""
        with self._changed:
            if older := self._connections.get(peer):
                older.link.close()
            connection = self._connections[peer] = Connection(peer, link)
            self._announce()
            self._send(connection, [wire.report_frame(self._roster.reports.values())])
            return connection

    def detach(self, connection: Connection, reason: str) -> None:
        with self._changed:
            connection.link.close()
            if self._connections.get(connection.peer) is connection:
                del self._connections[connection.peer]
                self._trouble[connection.peer] = reason
                self._announce()

    def note_trouble(self, peer: str, reason: str) -> None:
        """Record why `peer` cannot be reached."""
        self._trouble[peer] = reason

    def receive(self, connection: Connection, raw: bytes) -> None:
        connection.heard = time.monotonic()
        try:
            frame, chunk = wire.parse(raw)
            parcel = connection.assembler.add(frame, chunk, self.parcel_limit)
            connection.chatter += len(chunk) < wire.CHUNK_BYTES
            with self._changed:
                if self._connections.get(connection.peer) is not connection:
                    return
                if frame.reports and (news := self._roster.merge(frame.reports)):
                    self._spread(wire.report_frame(news))
                # News travels ahead of parcels, so a parcel from another view is a stale one.
                if parcel and parcel.header.view == self._roster.view:
                    held = sum(waiting.header.size for waiting in connection.inbox)
                    if len(connection.inbox) >= self.inbox_limit or held > self.parcel_limit:
                        raise Misbehaviour("sent a flood of parcels")
                    connection.chatter -= 1
                    connection.inbox.append(parcel)
                    self._changed.notify_all()
        except Misbehaviour as fault:
            self.ban(connection.peer, str(fault))

    def report(self) -> pb.Report:
        return self._roster.reports[self.me]

    def connections(self) -> list[Connection]:
        with self._changed:
            return list(self._connections.values())

    def linked(self, peer: str) -> bool:
        return peer in self._connections

    # For the node.

    def links(self) -> dict[str, str]:
        """For each neighbour, "up" or why it is not."""
        return {peer: "up" if self.linked(peer) else why for peer, why in self._trouble.items()}

    def current(self) -> tuple[int, Weights]:
        """The view, and W on the peers that can be reached in it."""
        with self._changed:
            self._active = time.monotonic()
            return self._roster.view, self._roster.reachable()

    def renew(self) -> None:
        """Start another view, so that all peers meet again."""
        with self._changed:
            self._announce()

    def ban(self, peer: str, fault: str) -> None:
        """Drop a neighbour that broke the protocol, and refuse it for a while."""
        with self._changed:
            log.warning("dropped %s: it %s", peer, fault, extra={"peer": self.me})
            self._bans[peer] = time.monotonic() + BAN_SECONDS
            if connection := self._connections.get(peer):
                self.detach(connection, f"it {fault}")

    def check(self, view: int) -> None:
        """Show that the node is not hung, and raise Regroup if `view` has ended."""
        self._active = time.monotonic()
        if self._roster.view != view:
            raise Regroup

    def post(self, view: int, peer: str, frames: list[bytes]) -> None:
        """Send a neighbour one parcel's frames, without waiting."""
        with self._changed:
            self.check(view)
            self._send(self._connections[peer], frames)

    def collect(self, view: int, peer: str) -> Parcel:
        """Await a neighbour's next parcel, or raise Regroup."""
        with self._changed:
            began = time.monotonic()
            while True:
                self.check(view)
                if inbox := self._connections[peer].inbox:
                    return inbox.popleft()
                waited = self._active - began
                if waited > PARTING_SECONDS and self.leaving():
                    raise Regroup
                # A hung node withdraws by itself after one busy_timeout. This is the backstop.
                if waited > 2 * self._busy_timeout:
                    self.ban(peer, f"sent nothing of use for {waited:.0f} s")
                self._wait(_POLL_SECONDS)

    def idle(self, seconds: float, view: int | None = None) -> bool:
        """Wait out `seconds`. True if the node must leave, or `view` ended, before that."""
        with self._changed:
            deadline = time.monotonic() + seconds
            while not self.leaving() and view in (None, self._roster.view):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._wait(min(left, _POLL_SECONDS))
            return True

    def _wait(self, seconds: float) -> None:
        began = time.monotonic()
        self._changed.wait(seconds)
        self._active = time.monotonic()
        self.seconds_waited += self._active - began

    def _send(self, connection: Connection, frames: list[bytes]) -> None:
        self.bytes_sent += sum(map(len, frames))
        connection.link.send(frames)

    def _announce(self) -> None:
        self._spread(wire.report_frame([self._roster.announce(self._connections)]))

    def _spread(self, news: bytes) -> None:
        for connection in self._connections.values():
            connection.inbox.clear()
        for connection in list(self._connections.values()):
            self._send(connection, [news])
        self._changed.notify_all()
