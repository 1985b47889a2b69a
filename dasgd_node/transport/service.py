"""The calls that a node answers, and who may make them."""

import threading
from collections.abc import Callable, Iterator

import grpc

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.access import require_loaded, require_neighbour, require_operator
from dasgd_node.transport.channels import SERVICE
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.probing import answer_probe
from dasgd_node.transport.streams import StreamLink, pump, read_hello

Code = grpc.StatusCode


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
        handshake = require_loaded(context, self.handshake)
        link = StreamLink()
        link.cancel = context.cancel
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
        require_operator(context)
        return self._status().SerializeToString()

    def stop(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        require_operator(context)
        self._stop()
        return pb.StopReply().SerializeToString()

    def _neighbour(self, context: grpc.ServicerContext) -> str:
        return require_neighbour(context, self._mesh.me, self._mesh.declared.rows[self._mesh.me])
