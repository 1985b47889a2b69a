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


class StreamLink:
    """Queues frames for gRPC's sending thread. `cancel` ends the call."""

    def __init__(self) -> None:
        self.cancel: Callable[[], object] = lambda: None
        self._queue: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()

    def send(self, frames: list[bytes]) -> None:
        self._queue.put(frames)

    def close(self) -> None:
        self._queue.put(None)
        self.cancel()

    def outgoing(self) -> Iterator[bytes]:
        for frames in iter(self._queue.get, None):
            yield from frames


def read_hello(incoming: Iterator[bytes], link: StreamLink, timeout: float) -> pb.Hello:
    """The other side's first frame. The call is cancelled if it is late."""
    deadline = threading.Timer(timeout, link.close)
    deadline.daemon = True
    deadline.start()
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
    finally:
        mesh.detach(connection, "closed the link")


def patrol(mesh: Mesh, timeout: float, closed: threading.Event) -> None:
    """Send heartbeats, and drop neighbours that fall silent or flood. Runs until `closed`."""
    allowance = MAX_CHATTER + 8 * sum(map(len, mesh.declared.rows.values()))
    while not closed.wait(min(1.0, timeout / 10)):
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
