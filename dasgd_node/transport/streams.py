"""A gRPC stream as a link, the same at the dialling and the answering end."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator

import grpc

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport import wire
from dasgd_node.transport.mesh import Connection, Mesh

# Heartbeats and reports that a neighbour may send between two patrols, beyond those that a
# wave of news about every peer explains.
MAX_CHATTER = 2_000
# A relay stops reading from a neighbour while this much waits for the link that it feeds.
MAX_BACKLOG_BYTES = 16 * 1024 * 1024
# The time that the last frames get, on a link that is no longer wanted.
FLUSH_SECONDS = 5.0


class StreamLink:
    """Queues frames for gRPC's sending thread. `cancel` ends the call."""

    def __init__(self) -> None:
        self.cancel: Callable[[], object] = lambda: None
        self.closed = False
        self._queue: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        # Each is written by one thread at a time.
        self._queued = self._taken = 0

    @property
    def backlog(self) -> int:
        return 0 if self.closed else self._queued - self._taken

    def send(self, frames: list[bytes]) -> None:
        if size := sum(map(len, frames)):
            self._queued += size
        self._queue.put(frames)

    def close(self, flush: bool = False) -> None:
        self.closed = True
        self._queue.put(None)
        if flush:
            _later(FLUSH_SECONDS, self.cancel)
        else:
            self.cancel()

    def outgoing(self) -> Iterator[bytes]:
        for frames in iter(self._queue.get, None):
            for frame in frames:
                self._taken += len(frame)
                yield frame


def _later(seconds: float, action: Callable[[], object]) -> threading.Timer:
    timer = threading.Timer(seconds, action)
    timer.daemon = True
    timer.start()
    return timer


def read_hello(incoming: Iterator[bytes], link: StreamLink, timeout: float) -> pb.Hello:
    """The other side's first frame. The call is cancelled if it is late."""
    deadline = _later(timeout, link.close)
    try:
        return wire.parse(next(incoming, b""))[0].hello
    except wire.Misbehaviour:
        return pb.Hello()
    finally:
        deadline.cancel()


def pump(mesh: Mesh, connection: Connection, incoming: Iterator[bytes]) -> None:
    """Feed the mesh until the stream ends."""
    try:
        with contextlib.suppress(grpc.RpcError):
            for frame in incoming:
                mesh.receive(connection, frame)
                while isinstance(fed := connection.feeds, StreamLink) and (
                    fed.backlog > MAX_BACKLOG_BYTES
                ):
                    time.sleep(0.005)
                    connection.heard = time.monotonic()
    finally:
        mesh.detach(connection, "closed the link")


def heartbeat_seconds(timeout: float) -> float:
    return min(1.0, timeout / 10)


def patrol(mesh: Mesh, timeout: float, closed: threading.Event) -> None:
    """Send heartbeats, and drop neighbours that fall silent or flood. Runs until `closed`."""
    while not closed.wait(heartbeat_seconds(timeout)):
        allowance = MAX_CHATTER + 8 * sum(map(len, mesh.declared.among_sites.rows.values()))
        mesh.forgive()
        for connection in mesh.connections():
            chatter, connection.chatter = connection.chatter, 0
            if reason := mesh.barred(connection.peer):
                mesh.detach(connection, reason)
            elif time.monotonic() - connection.heard > timeout:
                mesh.detach(connection, f"silent for {timeout:g} s")
            elif chatter > allowance:
                mesh.ban(connection.peer, "sent a flood of frames")
            else:
                connection.link.send([wire.HEARTBEAT])
