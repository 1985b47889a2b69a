"""A node's stand-in during a preflight, so that two devices can check the edge between them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.channels import SERVICE, open_channel, open_server
from dasgd_node.transport.endpoint import SPARE_CALLS
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.service import MAX_PADDING, answer_probe, hello_of, require_neighbour
from dasgd_node.transport.streams import StreamLink, read_hello
from dasgd_node.transport.tls import Identity

CHECKING = "it is running `dasgd check`, not its node"
FIRST_PADDING = 16 * 1024
# Padding stops growing once it takes this long, so that a slow link that trains is not choked.
ENOUGH_SECONDS = 0.25
ROUND_TRIPS = 5


@dataclass(frozen=True)
class Contact:
    """A neighbour's settings and, unless its node dialled, the edge's speed from this end."""

    hello: pb.Hello
    speed: pb.Speed | None
    dialled_in: bool


class PreflightServer:
    """Answers probes once `handshake` is set, and never joins a neighbour that is training."""

    def __init__(self, topology: Topology, me: str, identity: Identity) -> None:
        self.handshake: Handshake | None = None
        self.visits: dict[str, Contact] = {}
        self._me, self._identity = me, identity
        self._neighbours = list(topology.links.rows[me])
        self._timeout = topology.network.peer_timeout
        self._server: grpc.Server | None = None

    def listen(self, address: str) -> None:
        methods = {
            "Exchange": grpc.stream_stream_rpc_method_handler(self._exchange),
            "Probe": grpc.unary_unary_rpc_method_handler(self._probe),
        }
        server = open_server(self._identity, address, 2 * len(self._neighbours) + SPARE_CALLS)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, methods)])
        server.start()
        self._server = server

    def node_is_at(self, address: str) -> bool:
        """Whether this peer's own node answers there."""
        with open_channel(self._identity, self._me, address) as channel:
            try:
                request = health_pb2.HealthCheckRequest(service=SERVICE)
                health_pb2_grpc.HealthStub(channel).Check(request, timeout=self._timeout)
            except grpc.RpcError:
                return False
        return True

    def dial(self, peer: str, address: str) -> Contact:
        """Raises grpc.RpcError."""
        assert self.handshake is not None
        with open_channel(self._identity, peer, address) as channel:
            return Contact(*_measure(channel, self.handshake, self._timeout), dialled_in=False)

    def close(self) -> None:
        if self._server:
            # The grace lets the answer to a neighbour's last probe leave.
            self._server.stop(grace=1).wait(self._timeout)

    def _probe(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        peer = require_neighbour(context, self._me, self._neighbours, self._identity)
        request, reply = answer_probe(raw, context, self.handshake)
        if request.hello.peer == peer:
            theirs = request.speed
            ours = pb.Speed(
                round_trip=theirs.round_trip, sending=theirs.receiving, receiving=theirs.sending
            )
            self.visits[peer] = Contact(request.hello, ours, dialled_in=True)
        return reply

    def _exchange(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> None:
        peer = require_neighbour(context, self._me, self._neighbours, self._identity)
        link = StreamLink()
        link.cancel = context.cancel
        if (hello := read_hello(incoming, link, self._timeout)).peer == peer:
            self.visits[peer] = Contact(hello, None, dialled_in=True)
        # Even if the settings differ: told so, a node that is waiting to start would exit.
        context.abort(grpc.StatusCode.UNAVAILABLE, CHECKING)


def _measure(
    channel: grpc.Channel, handshake: Handshake, timeout: float
) -> tuple[pb.Hello, pb.Speed]:
    """The other end's settings, and the edge's speed. Raises grpc.RpcError."""
    call = channel.unary_unary(
        f"/{SERVICE}/Probe", pb.ProbeRequest.SerializeToString, pb.ProbeReply.FromString
    )

    def timed(request: pb.ProbeRequest) -> float:
        began = time.perf_counter()
        call(request, timeout=timeout)
        return time.perf_counter() - began

    speed = pb.Speed(
        round_trip=min(timed(pb.ProbeRequest()) for _ in range(ROUND_TRIPS)),
        sending=_rate(lambda size: timed(pb.ProbeRequest(padding=bytes(size)))),
        receiving=_rate(lambda size: timed(pb.ProbeRequest(reply_bytes=size))),
    )
    last = pb.ProbeRequest(hello=hello_of(handshake), speed=speed)
    return call(last, timeout=timeout).hello, speed


def _rate(transfer: Callable[[int], float]) -> float:
    """Bytes a second. It is a lower bound, since each transfer includes a round trip."""
    size, best, least = FIRST_PADDING, 0.0, float("inf")
    while size <= MAX_PADDING:
        seconds = transfer(size)
        best, least = max(best, size / seconds), min(least, seconds)
        if seconds - least > ENOUGH_SECONDS:
            break
        size *= 2
    return best
