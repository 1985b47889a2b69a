"""Links between meshes in one process."""

import threading
from collections import deque
from collections.abc import Callable, Collection

from dasgd_node.transport import wire
from dasgd_node.transport.mesh import Connection, Mesh


class Switchboard:
    """Carries frames between meshes that share `lock`.

    A simulated peer holds the lock except while it waits. Only one runs at a time, so they can
    share torch's threads and random generator.
    """

    def __init__(self) -> None:
        self.lock = threading.RLock()
        # While this is set, frames are dropped.
        self.silent = False
        self._meshes: dict[str, Mesh] = {}
        self._pending: deque[Callable[[], None]] = deque()
        self._delivering = False

    def plug(self, mesh: Mesh) -> None:
        """Add a peer and link it to those of its neighbours that are present."""
        with self.lock:
            self._meshes[mesh.me] = mesh
            for neighbour in mesh.neighbours:
                self.connect(mesh.me, neighbour)

    def plug_all(self, meshes: Collection[Mesh]) -> None:
        """Like `plug` for each, without flooding the network with the news of every link."""
        with self.lock:
            self.silent = True
            for mesh in meshes:
                self.plug(mesh)
            news = wire.report_frame(mesh.report() for mesh in meshes)
            for mesh in meshes:
                for connection in mesh.connections()[:1]:
                    mesh.receive(connection, news)
            self.silent = False

    def unplug(self, mesh: Mesh) -> None:
        with self.lock:
            self._meshes.pop(mesh.me, None)
            for connection in mesh.connections():
                mesh.detach(connection, "left")

    def connect(self, a: str, b: str) -> None:
        """Link two peers, if both are present and not yet linked."""
        self.schedule(lambda: self.join(a, b))

    def join(self, a: str, b: str) -> None:
        """What `connect` schedules."""
        if a in self._meshes and b in self._meshes and not self._meshes[a].linked(b):
            near, far = self._meshes[a], self._meshes[b]
            out, back = _Wire(self, far), _Wire(self, near)
            back.arrival, out.arrival = near.attach(b, out), far.attach(a, back)

    def carry(self, mesh: Mesh, connection: Connection, frame: bytes) -> None:
        """Hand one frame to its receiver."""
        mesh.receive(connection, frame)

    def schedule(self, action: Callable[[], None]) -> None:
        """Run actions in order and never inside one another, as news begets news."""
        with self.lock:
            self._pending.append(action)
            if self._delivering:
                return
            self._delivering = True
            try:
                while self._pending:
                    self._pending.popleft()()
            finally:
                self._delivering = False


class _Wire:
    """One direction of a link."""

    arrival: Connection

    def __init__(self, board: Switchboard, receiver: Mesh) -> None:
        self._board, self._receiver, self._open = board, receiver, True

    def send(self, frames: list[bytes]) -> None:
        def deliver() -> None:
            for frame in frames:
                self._board.carry(self._receiver, self.arrival, frame)

        if self._open and not self._board.silent:
            self._board.schedule(deliver)

    def close(self, flush: bool = False) -> None:
        if self._open:
            self._open = False
            self._board.schedule(lambda: self._receiver.detach(self.arrival, "closed the link"))
