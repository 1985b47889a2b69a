"""The calls that a node answers, and who may make them.

TLS has verified a caller's certificate; the name in it decides what the caller may do.
"""

import threading
from collections.abc import Callable, Iterable, Iterator

import grpc
from google.protobuf.message import DecodeError

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.channels import SERVICE
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.streams import StreamLink, pump, read_hello
from dasgd_node.transport.tls import OPERATOR, certified_name

Code = grpc.StatusCode
MAX_PADDING = 2 * 1024 * 1024


class Service:
    """dasgd.v1.Node. Exchanges are put off until `handshake` is set."""

    def __init__(
        self,
        mesh: Mesh,
        status: Callable[[], pb.StatusReply],
        stop: Callable[[], None],
        timeout: float,
    ) -> None:
        self.handshake: Handshake | None = None
        self._mesh, self._status, self._stop, self._timeout = mesh, status, stop, timeout

    def handler(self) -> grpc.GenericRpcHandler:
        # Messages pass as raw bytes, which `wire` reads and writes with fewer copies.
        methods = {
            "Exchange": grpc.stream_stream_rpc_method_handler(self.exchange),
            "Probe": grpc.unary_unary_rpc_method_handler(self.probe),
            "Status": grpc.unary_unary_rpc_method_handler(self.status),
            "Stop": grpc.unary_unary_rpc_method_handler(self.stop),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def exchange(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        mesh, peer = self._mesh, self._neighbour(context)
        handshake = _require_loaded(context, self.handshake)
        link = StreamLink()
        link.cancel = context.cancel
        # Python awaits this thread when it exits, so the thread must not outlast the call.
        if not context.add_callback(link.close):
            return
        hello = read_hello(incoming, link, self._timeout)
        if hello.peer != peer:
            context.abort(Code.PERMISSION_DENIED, f"the certificate names {peer}, not the caller")
        if mismatch := handshake.mismatch(hello):
            handshake.note(mesh, peer, mismatch)
            context.abort(Code.FAILED_PRECONDITION, mismatch)
        if reason := mesh.barred(peer):
            context.abort(Code.UNAVAILABLE, reason)
        handshake.mismatches.pop(peer, None)
        link.send([handshake.hello()])
        arguments = mesh, mesh.attach(peer, link), incoming
        threading.Thread(target=pump, args=arguments, name=f"dasgd-{peer}", daemon=True).start()
        yield from link.outgoing()

    def probe(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        self._neighbour(context)
        return answer_probe(request, context, self.handshake)[1]

    def status(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        _require_operator(context)
        return self._status().SerializeToString()

    def stop(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        _require_operator(context)
        self._stop()
        return pb.StopReply().SerializeToString()

    def _neighbour(self, context: grpc.ServicerContext) -> str:
        return require_neighbour(context, self._mesh.me, self._mesh.declared.rows[self._mesh.me])


def answer_probe(
    raw: bytes, context: grpc.ServicerContext, handshake: Handshake | None
) -> tuple[pb.ProbeRequest, bytes]:
    """The request and the reply to it. A probe tests an edge without joining it."""
    handshake = _require_loaded(context, handshake)
    try:
        request = pb.ProbeRequest.FromString(raw)
    except DecodeError:
        context.abort(Code.INVALID_ARGUMENT, "the probe is not protobuf")
    if max(len(request.padding), request.reply_bytes) > MAX_PADDING:
        context.abort(Code.INVALID_ARGUMENT, f"a probe is at most {MAX_PADDING} bytes")
    reply = pb.ProbeReply(padding=bytes(request.reply_bytes))
    if request.HasField("hello"):
        reply.hello.CopyFrom(hello_of(handshake))
    return request, reply.SerializeToString()


def hello_of(handshake: Handshake) -> pb.Hello:
    return pb.Frame.FromString(handshake.hello()).hello


def require_neighbour(context: grpc.ServicerContext, me: str, neighbours: Iterable[str]) -> str:
    """The neighbour that is calling. Any other call ends here."""
    peer = next((peer for peer in neighbours if _holds(context, peer)), "")
    if not peer:
        context.abort(Code.PERMISSION_DENIED, f"the caller is not a neighbour of {me}")
    return peer


def _require_operator(context: grpc.ServicerContext) -> None:
    if not _holds(context, OPERATOR):
        context.abort(Code.PERMISSION_DENIED, "this call needs the operator's certificate")


def _require_loaded(context: grpc.ServicerContext, handshake: Handshake | None) -> Handshake:
    """A peer has no handshake until it has read its data and model."""
    if handshake is None:
        context.abort(Code.UNAVAILABLE, "it is still loading its data")
    assert handshake is not None
    return handshake


def _holds(context: grpc.ServicerContext, holder: str) -> bool:
    names = context.auth_context().get("peer_dns", ())
    return list(names) == [certified_name(holder).encode()]
