"""A node's presence on the network: its server, its diallers and their patrol."""

import logging
import secrets
import threading
import time
from collections.abc import Callable

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from dasgd_node.errors import InputError
from dasgd_node.topology.layout import MAX_PEERS
from dasgd_node.topology.peers import Peer, is_loopback, split_address
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.calls import Calls
from dasgd_node.transport.channels import SERVICE, explain, open_channel, open_server
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import Membership
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.service import Service
from dasgd_node.transport.streams import StreamLink, patrol, pump, read_hello
from dasgd_node.transport.tls import Identity

log = logging.getLogger("dasgd")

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
    """Listens from the start, so that a taken port fails early. `open` lets neighbours in.

    The port and the diallers follow the membership's list as it changes.
    """

    def __init__(
        self,
        topology: Topology,
        mesh: Mesh,
        membership: Membership,
        calls: Calls,
        stop: Callable[[], None],
    ) -> None:
        assert membership.identity is not None
        self._mesh, self._membership, self._identity = mesh, membership, membership.identity
        self._own, self._timeout = topology.peer(mesh.me), topology.network.peer_timeout
        self._service = Service(mesh, calls, self._identity, stop, self._timeout)
        self._diallers: dict[str, Dialler] = {}
        self._closed, self._changing = threading.Event(), threading.Lock()
        self._address: str | None = None
        self._server: grpc.Server | None = None
        mesh.follow(membership)
        self._listen()

    def open(self, handshake: Handshake) -> None:
        self._service.handshake = handshake
        self._mesh.on_list = self._follow
        self._follow()
        arguments = self._mesh, self._timeout, self._closed
        threading.Thread(target=patrol, args=arguments, name="dasgd-patrol", daemon=True).start()

    def close(self) -> None:
        with self._changing:
            self._closed.set()
        self._service.handshake = None
        for dialler in self._diallers.values():
            dialler.close()
        for connection in self._mesh.connections():
            self._mesh.detach(connection, "left")
        if self._server:
            self._server.stop(grace=None).wait(self._timeout)
        for dialler in self._diallers.values():
            dialler.join(self._timeout)

    def _listen(self) -> None:
        """`bind` is this device's own affair, and the rest is the list's."""
        layout, own = self._membership.layout, self._own
        if own.id in layout.ids:
            own = layout.peer(own.id).model_copy(update={"bind": own.bind})
        if (address := listening_address(own)) == self._address:
            return
        if self._server:
            # The grace lets the answer to `dasgd apply` leave. The port is free at once.
            self._server.stop(grace=1)
        self._address = self._server = None
        if address:
            # Any peer may become a neighbour. Threads are made only as calls need them.
            server = open_server(self._identity, address, 2 * MAX_PEERS + SPARE_CALLS)
            server.add_generic_rpc_handlers([self._service.handler()])
            checks = health.HealthServicer()
            checks.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            server.start()
            self._address, self._server = address, server

    def _follow(self) -> None:
        with self._changing:
            mesh, handshake = self._mesh, self._service.handshake
            if self._closed.is_set() or handshake is None:
                return
            # Those were with a list that no longer counts.
            handshake.mismatches.clear()
            layout = self._membership.layout
            neighbours = layout.links.rows.get(mesh.me, {})
            dialled = [p for p in map(layout.peer, neighbours) if p.listen and p.address]
            for peer in self._diallers.keys() - {peer.id for peer in dialled}:
                self._diallers.pop(peer).retire()
            for other in dialled:
                if (dialler := self._diallers.get(other.id)) is None:
                    dialler = Dialler(mesh, handshake, other.id, self._timeout)
                later = layout.ids.index(mesh.me) > layout.ids.index(other.id)
                dialler.address = str(other.address)
                dialler.leads = later or not layout.peer(mesh.me).listen
                if other.id not in self._diallers:
                    self._diallers[other.id] = dialler
                    dialler.start()
            try:
                self._listen()
            except InputError as error:
                log.warning("%s; it only dials out for now", error, extra={"peer": mesh.me})


class Dialler(threading.Thread):
    """Dials whenever the mesh has no link to `peer`. Each try resolves `address` afresh."""

    def __init__(self, mesh: Mesh, handshake: Handshake, peer: str, timeout: float) -> None:
        super().__init__(name=f"dasgd-dial-{peer}", daemon=True)
        self.address, self.leads = "", True
        self._mesh, self._handshake, self._peer, self._timeout = mesh, handshake, peer, timeout
        self._closed = threading.Event()
        self._link = StreamLink()

    def retire(self) -> None:
        """Dial no more. A link that is up stays the mesh's to close."""
        self._closed.set()

    def close(self) -> None:
        self.retire()
        self._link.close()

    def run(self) -> None:
        pause = FIRST_RETRY_SECONDS
        while True:
            wanted = self._wanted()
            if not self.leads and self._closed.wait(FOLLOW_SECONDS):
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
        mesh, peer, address, identity = self._mesh, self._peer, self.address, self._identity
        link = self._link = StreamLink()
        link.send([self._handshake.hello(challenge := secrets.token_bytes(16))])
        with open_channel(identity, peer, address) as channel:
            call = channel.stream_stream(f"/{SERVICE}/Exchange")(link.outgoing())
            link.cancel = call.cancel
            try:
                answer = read_hello(call, link, self._timeout)
                if (key := self._accepted(answer, challenge)) and not self._closed.is_set():
                    born = time.monotonic() - answer.age
                    pump(mesh, mesh.attach(peer, link, key, answer.instance, born), call)
                    return True
            except grpc.RpcError as error:
                mesh.note_trouble(peer, f"{address}: {explain(error)}")
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
                    # So earlier releases refuse this protocol.
                    self._refused(pb.Refusal(reason=error.details()))
            finally:
                link.close()
        return False

    @property
    def _identity(self) -> Identity:
        assert self._handshake.membership.identity is not None
        return self._handshake.membership.identity

    def _accepted(self, answer: pb.Hello, challenge: bytes) -> str | None:
        """The other end's key, if both ends want the link."""
        mesh, handshake, peer = self._mesh, self._handshake, self._peer
        mismatch = handshake.compare(mesh, answer)
        try:
            key = handshake.key_in(answer, peer, challenge)
        except ValueError as error:
            handshake.note(mesh, peer, pb.Refusal(reason=f"{self.address} answered, but {error}"))
            return None
        if answer.HasField("refusal"):
            self._refused(answer.refusal)
        elif mismatch:
            handshake.note(mesh, peer, pb.Refusal(kind=pb.Refusal.MISMATCH, reason=mismatch))
        else:
            handshake.agreed(peer)
            return key
        return None

    def _refused(self, refusal: pb.Refusal) -> None:
        self._handshake.note(self._mesh, self._peer, refusal, by_peer=True)
        if refusal.kind == pb.Refusal.FOR_GOOD:
            self._mesh.expel(f"refused by {self._peer}: {refusal.reason:.600}")
