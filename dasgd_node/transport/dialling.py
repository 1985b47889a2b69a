"""Keeping a link to one neighbour up, from the dialling end."""

import threading

import grpc

from dasgd_node.transport.channels import SERVICE, explain, open_channel
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.streams import StreamLink, pump, read_hello
from dasgd_node.transport.tls import Identity

FIRST_RETRY_SECONDS = 0.05
LAST_RETRY_SECONDS = 1.0
# The end that does not lead dials too, but later, in case only that direction gets through.
FOLLOW_SECONDS = 2.0


class Dialler(threading.Thread):
    """Dials whenever the mesh has no link to `peer`. Each try resolves the address afresh."""

    def __init__(
        self,
        mesh: Mesh,
        handshake: Handshake,
        identity: Identity,
        peer: str,
        address: str,
        leads: bool,
        timeout: float,
    ) -> None:
        super().__init__(name=f"dasgd-dial-{peer}", daemon=True)
        self._mesh, self._handshake, self._identity = mesh, handshake, identity
        self._peer, self._address, self._leads, self._timeout = peer, address, leads, timeout
        self._closed = threading.Event()
        self._link = StreamLink()

    def close(self) -> None:
        self._closed.set()
        self._link.close()

    def run(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while True:
            wanted = self._wanted()
            if not self._leads and self._closed.wait(FOLLOW_SECONDS):
                return
            if wanted and self._wanted():
                pause = (
                    FIRST_RETRY_SECONDS if self._dial() else min(1.5 * pause, LAST_RETRY_SECONDS)
                )
            if self._closed.wait(pause):
                return

    def _wanted(self) -> bool:
        return not (self._mesh.linked(self._peer) or self._mesh.barred(self._peer))

    def _dial(self) -> bool:
        """Connect and carry frames until the link breaks. False if it never came up."""
        mesh, peer = self._mesh, self._peer
        link = self._link = StreamLink()
        link.send([self._handshake.hello()])
        with open_channel(self._identity, peer, self._address) as channel:
            call = channel.stream_stream(f"/{SERVICE}/Exchange")(link.outgoing())
            link.cancel = call.cancel
            try:
                mismatch = self._handshake.mismatch(read_hello(call, link, self._timeout))
                if not mismatch and not self._closed.is_set():
                    self._handshake.mismatches.pop(peer, None)
                    pump(mesh, mesh.attach(peer, link), call)
                    return True
            except grpc.RpcError as error:
                refused = error.code() == grpc.StatusCode.FAILED_PRECONDITION
                mismatch = error.details() if refused else None
                mesh.note_trouble(peer, f"{self._address}: {explain(error)}")
            finally:
                link.close()
        if mismatch:
            self._handshake.note(mesh, peer, mismatch)
        return False
