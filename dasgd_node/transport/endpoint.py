"""A node's presence on the network: its server, its diallers and their patrol."""

import threading
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from dasgd_node.errors import InputError
from dasgd_node.topology.peers import Peer, is_loopback, split_address
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.channels import SERVICE, explain, open_channel, open_server
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.service import Service
from dasgd_node.transport.streams import StreamLink, patrol, pump, read_hello
from dasgd_node.transport.tls import Identity

# Status, stop and health calls that may run beside the neighbours' streams.
SPARE_CALLS = 16
FIRST_RETRY_SECONDS = 0.05
LAST_RETRY_SECONDS = 1.0
# The end that does not lead dials too, but later, in case only that direction gets through.
FOLLOW_SECONDS = 2.0


def listening_address(peer: Peer) -> str | None:
    """Where a peer binds. An advertised address may be a router's, so only its port is used."""
    if peer.bind or not peer.listen:
        return peer.bind
    if peer.address is None:
        raise InputError(f"{peer.id} needs an `address`, or `listen: false` if it only dials out")
    return peer.address if is_loopback(peer.address) else f"[::]:{split_address(peer.address)[1]}"


class Endpoint:
    """Listens from the start, so that a taken port fails early. `open` lets neighbours in."""

    def __init__(
        self,
        topology: Topology,
        mesh: Mesh,
        status: Callable[[], pb.StatusReply],
        stop: Callable[[], None],
    ) -> None:
        self._topology, self._mesh = topology, mesh
        self._timeout = topology.network.peer_timeout
        address = listening_address(topology.peer(mesh.me))
        self.identity = Identity.load(topology.resolve(topology.network.certs), mesh.me)
        self._service = Service(mesh, status, stop, self._timeout)
        self._diallers: list[Dialler] = []
        self._closed = threading.Event()
        self._server = None
        if address:
            calls = 2 * len(mesh.declared.rows[mesh.me]) + SPARE_CALLS
            self._server = open_server(self.identity, address, calls)
            self._server.add_generic_rpc_handlers([self._service.handler()])
            checks = health.HealthServicer()
            checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
            health_pb2_grpc.add_HealthServicer_to_server(checks, self._server)
            self._server.start()

    def open(self, handshake: Handshake) -> None:
        topology, mesh = self._topology, self._mesh
        self._service.handshake = handshake
        me = topology.peer(mesh.me)
        for peer in map(topology.peer, mesh.declared.rows[me.id]):
            if peer.listen and peer.address:
                leads = not me.listen or topology.ids.index(me.id) > topology.ids.index(peer.id)
                self._diallers.append(
                    Dialler(
                        mesh, handshake, self.identity, peer.id, peer.address, leads, self._timeout
                    )
                )
                self._diallers[-1].start()
        arguments = mesh, self._timeout, self._closed
        threading.Thread(target=patrol, args=arguments, name="dasgd-patrol", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._service.handshake = None
        for dialler in self._diallers:
            dialler.close()
        for connection in self._mesh.connections():
            self._mesh.detach(connection, "left")
        if self._server:
            self._server.stop(grace=None).wait(self._timeout)
        for dialler in self._diallers:
            dialler.join(self._timeout)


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
