"""One peer's connections to its neighbours, whatever carries them."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from dasgd_node.topology.graphs import distances
from dasgd_node.topology.weights import Weights
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport import wire
from dasgd_node.transport.membership import Membership, Outdated
from dasgd_node.transport.roster import Roster
from dasgd_node.transport.wire import Assembler, Misbehaviour, Parcel

log = logging.getLogger("dasgd")

MAX_NOTES_BYTES = 32 * 1024 * 1024
MEAN_PARCEL_BYTES = 128 * 1024
# A relay knows nothing of the model, and AES-GCM seals no more than this at once.
MAX_RELAYED_BYTES = 2**31 - 1
BAN_SECONDS = 60.0
# How long a node that was asked to leave still waits for one parcel.
PARTING_SECONDS = 5.0
_POLL_SECONDS = 0.2


class Regroup(Exception):
    """The view changed. The transaction in progress is void, and the peers must meet again."""


class Link(Protocol):
    """An ordered, reliable channel to one neighbour. Neither method blocks."""

    def send(self, frames: list[bytes]) -> None: ...

    def close(self, flush: bool = False) -> None:
        """With `flush`, the frames that were sent still get there."""
        ...


@dataclass(eq=False)
class Connection:
    """A link and what has arrived on it."""

    peer: str
    link: Link
    # The digest of the neighbour's key, the name of its process, and when that started.
    key: str = ""
    instance: int = 0
    born: float = 0
    assembler: Assembler = field(default_factory=Assembler)
    heard: float = field(default_factory=time.monotonic)
    # Frames since the last count that completed no parcel.
    chatter: int = 0
    # At a relay, the link on which this neighbour's last parcel went on.
    feeds: Link | None = None


class Mesh:
    """Inboxes and the roster. Links feed it from their own threads; the node's thread waits.

    `declared` is the graph of connections. It changes only with the list of a `Membership`.
    """

    def __init__(
        self,
        me: str,
        declared: Weights,
        busy_timeout: float,
        leaving: Callable[[], bool],
        lock: "threading.RLock | None" = None,
    ) -> None:
        self.me, self.declared, self.leaving = me, declared, leaving
        self.is_relay = me in declared.relays
        self.parcel_limit = MAX_RELAYED_BYTES if self.is_relay else MAX_NOTES_BYTES
        self.bytes_sent = 0
        self.seconds_waited = 0.0
        self.membership: Membership | None = None
        # Why this node must leave the network, once it has learnt that.
        self.expelled: str | None = None
        # Called on a link's thread: with a call that is for this peer, and after a new list.
        self.on_call: Callable[[pb.Call], None] = lambda call: None
        self.on_list: Callable[[], None] = lambda: None
        self.changed = threading.Condition(lock)
        # Simulated peers share a lock, which hundreds of them would keep busy by waking up.
        self._poll_seconds = _POLL_SECONDS * max(1, len(declared.rows) / 32 if lock else 1)
        self._busy_timeout = busy_timeout
        self._roster = Roster(me, declared)
        self._list = b""
        self._connections: dict[str, Connection] = {}
        self._inboxes: dict[str, deque[Parcel]] = defaultdict(deque)
        self._trouble: dict[str, str] = {}
        self._bans: dict[str, float] = {}
        self._active = time.monotonic()

    @property
    def neighbours(self) -> list[str]:
        """The peers that this one should have links to."""
        return [] if self.expelled else list(self.declared.rows.get(self.me, ()))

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
        if peer not in self.neighbours:
            return f"{peer} is not a neighbour of {self.me}"
        if time.monotonic() < self._bans.get(peer, 0):
            return f"{self.me} has dropped {peer} for now: {self._trouble.get(peer)}"
        return None

    def attach(
        self, peer: str, link: Link, key: str = "", instance: int = 0, born: float = 0
    ) -> Connection:
        """Start using a link. It replaces any older one."""
        with self.changed:
            connection = Connection(peer, link, key, instance, born)
            if not self._admits(connection):
                # A list has arrived since the handshake.
                link.close()
                return connection
            if older := self._connections.get(peer):
                older.link.close()
            self._connections[peer] = connection
            self._roster.announce(self._connections, self._shunned())
            self._tell_all([connection])
            return connection

    def detach(self, connection: Connection, reason: str) -> None:
        with self.changed:
            connection.link.close()
            if self._connections.get(connection.peer) is connection:
                del self._connections[connection.peer]
                self._trouble[connection.peer] = reason
                self._announce()

    def follow(self, membership: Membership) -> None:
        """Take the graph from `membership` from now on."""
        self.membership = membership
        if membership.current.raw:
            self._relist(membership)

    def take_list(self, raw: bytes) -> None:
        """Follow a signed list of peers and pass it on. Raises ValueError, as `Membership` does."""
        if self.membership and self.membership.take(raw):
            peers = self.membership.current.peers
            message = "following list %d of the peers, which has %d"
            log.info(message, peers.number, len(peers.layout.ids), extra={"peer": self.me})
            self._relist(self.membership)

    def expel(self, reason: str) -> None:
        """Leave the network for good. The node's thread learns of it at its next meeting."""
        with self.changed:
            self.expelled = self.expelled or reason
            self._drop_unlisted()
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
            if frame.list:
                self._receive_list(frame.list)
            with self.changed:
                if self._connections.get(connection.peer) is not connection:
                    return
                if frame.reports and (news := self._roster.merge(frame.reports)):
                    self._spread(wire.report_frame(news))
                # News travels ahead of parcels, so a parcel from another view is a stale one.
                if parcel and parcel.header.view == self._roster.view:
                    connection.chatter -= 1
                    self._deliver(connection, parcel)
            if frame.HasField("call"):
                self.route(frame.call)
        except Misbehaviour as fault:
            self.ban(connection.peer, str(fault))

    def route(self, call: pb.Call) -> None:
        """Move a call one link nearer to its target. It is lost if that cannot be reached."""
        if call.target == self.me:
            return self.on_call(call)
        with self.changed:
            rows = self._roster.links().rows
            if call.hops and call.target in rows and self.me in rows:
                nearer = min(rows[self.me], key=distances(rows, call.target).__getitem__)
                call.hops = min(call.hops - 1, len(rows))
                self._send(self._connections[nearer], [pb.Frame(call=call).SerializeToString()])

    def forgive(self) -> None:
        """End the bans that have run out."""
        with self.changed:
            self._bans = {p: until for p, until in self._bans.items() if time.monotonic() < until}
            if self._shunned() != list(self.report().shunned):
                self._announce()

    def report(self) -> pb.Report:
        return self._roster.reports[self.me]

    def connections(self) -> list[Connection]:
        with self.changed:
            return list(self._connections.values())

    def connection(self, peer: str) -> Connection | None:
        return self._connections.get(peer)

    def linked(self, peer: str) -> bool:
        return peer in self._connections

    # For the node.

    def links(self) -> dict[str, str]:
        """For each neighbour, "up" or why it is not."""
        return {
            peer: "up" if self.linked(peer) else self._trouble.get(peer, "not heard from")
            for peer in self.neighbours
        }

    def reach(self) -> tuple[int, Weights]:
        """The view, and the graph of the links that are up in it, with the relays."""
        with self.changed:
            return self._roster.view, self._roster.links()

    def current(self) -> tuple[int, Weights]:
        """The view, and W on the sites that can be reached in it."""
        with self.changed:
            self._active = time.monotonic()
            alone = Weights({self.me: {}})
            return self._roster.view, alone if self.expelled else self._roster.reachable()

    def renew(self) -> None:
        """Start another view, so that all peers meet again."""
        with self.changed:
            self._announce()

    def ban(self, peer: str, fault: str) -> None:
        """Drop a neighbour that broke the protocol, and refuse it for a while."""
        with self.changed:
            log.warning("dropped %s: it %s", peer, fault, extra={"peer": self.me})
            self._bans[peer] = time.monotonic() + BAN_SECONDS
            if connection := self._connections.get(peer):
                self.detach(connection, f"it {fault}")
            elif self.declared.relays:
                self._announce()

    def check(self, view: int) -> None:
        """Show that the node is not hung, and raise Regroup if `view` has ended."""
        self._active = time.monotonic()
        if self._roster.view != view:
            raise Regroup

    def post(self, header: pb.Header, peer: str, data: memoryview) -> None:
        """Send a neighbour in W one parcel, without waiting."""
        frames = wire.parcel_frames(header, data)
        with self.changed:
            self.check(header.view)
            way = self._roster.links().next_hop(self.me, self.me, peer) if header.target else peer
            assert way is not None
            self._send(self._connections[way], frames)

    def collect(self, view: int, peer: str) -> Parcel:
        """Await a neighbour's next parcel, or raise Regroup."""
        with self.changed:
            began = time.monotonic()
            while True:
                self.check(view)
                if inbox := self._inboxes[peer]:
                    return inbox.popleft()
                waited = self._active - began
                if waited > PARTING_SECONDS and self.leaving():
                    raise Regroup
                # A hung node withdraws by itself after one busy_timeout. This is the backstop.
                if waited > 2 * self._busy_timeout:
                    self.ban(peer, f"sent nothing of use for {waited:.0f} s")
                self._wait(self._poll_seconds)

    def idle(self, seconds: float, view: int | None = None) -> bool:
        """Wait out `seconds`. True if the node must leave, or `view` ended, before that."""
        with self.changed:
            deadline = time.monotonic() + seconds
            while not self.leaving() and view in (None, self._roster.view):
                if (left := deadline - time.monotonic()) <= 0:
                    return False
                self._wait(min(left, self._poll_seconds))
            return True

    def _wait(self, seconds: float) -> None:
        began = time.monotonic()
        self.changed.wait(seconds)
        self._active = time.monotonic()
        self.seconds_waited += self._active - began

    def _send(self, connection: Connection, frames: list[bytes]) -> None:
        self.bytes_sent += sum(map(len, frames))
        connection.link.send(frames)

    def _deliver(self, connection: Connection, parcel: Parcel) -> None:
        header, links = parcel.header, self._roster.links()
        source, target = header.source or connection.peer, header.target or self.me
        from_relay = connection.peer in links.relays
        pair = target in links.among_sites.rows.get(source, ())
        if not pair or not (from_relay or source == connection.peer):
            raise Misbehaviour("sent a parcel between peers that are not neighbours")
        if self.is_relay and header.source and (way := links.next_hop(self.me, source, target)):
            connection.feeds = self._connections[way].link
            return self._send(self._connections[way], wire.parcel_frames(header, parcel.data.data))
        if target != self.me:
            raise Misbehaviour("sent a parcel for another peer")
        inbox = self._inboxes[source]
        held = sum(waiting.header.size for waiting in inbox)
        if len(inbox) >= self.inbox_limit or held > self.parcel_limit:
            return self.ban(source, "sent a flood of parcels")
        inbox.append(parcel)
        self.changed.notify_all()

    def _receive_list(self, raw: bytes) -> None:
        try:
            self.take_list(raw)
        except Outdated:
            # This peer's own list is on its way there.
            return
        except ValueError as error:
            raise Misbehaviour(f"sent a list of peers that {error}") from None

    def _relist(self, membership: Membership) -> None:
        with self.changed:
            signed, me, identity = membership.current, self.me, membership.identity
            self.declared, self._list = signed.peers.layout.links, signed.raw
            self._roster.relist(self.declared, signed.edition)
            reason = membership.shuts_out(me, identity.own_key if identity else "", in_run=True)
            if me not in self.declared.rows:
                reason = reason or f"{me} is not on list {signed.peers.number} of the peers"
            elif self.is_relay != (me in self.declared.relays):
                reason = f"list {signed.peers.number} and this file differ on whether {me} has data"
            self.expelled = self.expelled or reason
            # The list alone makes a new view, so only a peer that loses a link need report.
            if self._drop_unlisted():
                self._roster.announce(self._connections, self._shunned())
            self._tell_all(list(self._connections.values()))
            known = self.declared.rows
            self._trouble = {peer: why for peer, why in self._trouble.items() if peer in known}
        self.on_list()

    def _admits(self, connection: Connection) -> bool:
        identity = self.membership and self.membership.identity
        revoked = identity and connection.key in identity.revoked
        return connection.peer in self.neighbours and not revoked

    def _drop_unlisted(self) -> bool:
        dropped = [held for held in self._connections.values() if not self._admits(held)]
        for connection in dropped:
            del self._connections[connection.peer]
            self._trouble.pop(connection.peer, None)
            if connection.peer in self.neighbours:
                self._trouble[connection.peer] = "its key was revoked"
            # It may be the list's only way to the others.
            self._send(connection, [pb.Frame(list=self._list).SerializeToString()])
            connection.link.close(flush=True)
        return bool(dropped)

    def _shunned(self) -> list[str]:
        return sorted(self._bans) if self.declared.relays else []

    def _announce(self) -> None:
        report = self._roster.announce(self._connections, self._shunned())
        self._spread(wire.report_frame([report]))

    def _tell_all(self, told: list[Connection]) -> None:
        """The neighbours in `told` get the list and all reports, and the rest this peer's own."""
        everything = pb.Frame(list=self._list, reports=self._roster.reports.values())
        instead = dict.fromkeys(told, everything.SerializeToString())
        self._spread(wire.report_frame([self.report()]), instead)

    def _spread(self, news: bytes, instead: Mapping[Connection, bytes] | None = None) -> None:
        self._inboxes.clear()
        for connection in list(self._connections.values()):
            self._send(connection, [(instead or {}).get(connection, news)])
        self.changed.notify_all()
