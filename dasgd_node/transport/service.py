"""The calls that a node answers, and who may make them.

TLS has verified a caller's certificate; the name in it decides what the caller may do.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import grpc
from cryptography import x509
from google.protobuf.message import DecodeError, Message

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.calls import MOST_SECONDS, Calls
from dasgd_node.transport.channels import SERVICE
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.streams import StreamLink, heartbeat_seconds, pump, read_hello
from dasgd_node.transport.tls import OPERATOR, Identity, certified_name, key_of

log = logging.getLogger("dasgd")

Code = grpc.StatusCode
Request = TypeVar("Request", bound=Message)
MAX_PADDING = 2 * 1024 * 1024
# A link that goes on for this many heartbeats after a rival has dialled is not a dead process's.
PROOF_OF_LIFE = 3


class Service:
    """dasgd.v1.Node. Exchanges are put off until `handshake` is set."""

    def __init__(
        self, mesh: Mesh, calls: Calls, identity: Identity, stop: Callable[[], None], timeout: float
    ) -> None:
        self.handshake: Handshake | None = None
        self._mesh, self._calls, self._identity = mesh, calls, identity
        self._stop, self._timeout = stop, timeout
        # By id, the last process that found that id linked already, and since when it has tried.
        self._rivals: dict[str, tuple[int, float]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        # Messages pass as raw bytes, which `wire` reads and writes with fewer copies.
        methods = {
            "Exchange": grpc.stream_stream_rpc_method_handler(self.exchange),
            "Probe": grpc.unary_unary_rpc_method_handler(self.probe),
            "Status": grpc.unary_unary_rpc_method_handler(self.status),
            "Stop": grpc.unary_unary_rpc_method_handler(self.stop),
            "Apply": grpc.unary_unary_rpc_method_handler(self.apply),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def exchange(self, incoming: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        mesh, handshake = self._mesh, _require_loaded(context, self.handshake)
        link = StreamLink()
        link.cancel = context.cancel
        # Python awaits this thread when it exits, so the thread must not outlast the call.
        if not context.add_callback(link.close):
            return
        hello = read_hello(incoming, link, self._timeout)
        peer, key = hello.peer, _callers_key(context)
        if not _holds(context, peer):
            context.abort(Code.PERMISSION_DENIED, f"the certificate names {_holder(context)}")
        # The caller may be on a newer list than this node has.
        mismatch = handshake.compare(mesh, hello)
        unlisted = self._unlisted(hello, key)
        if refusal := unlisted or self._refusal(hello, mismatch):
            handshake.note(mesh, peer, refusal)
            yield handshake.hello(answering=hello, refusal=refusal, bare=unlisted is not None)
            return
        handshake.agreed(peer)
        link.send([handshake.hello(answering=hello)])
        connection = mesh.attach(peer, link, key, hello.instance, time.monotonic() - hello.age)
        arguments = mesh, connection, incoming
        threading.Thread(target=pump, args=arguments, name=f"dasgd-{peer}", daemon=True).start()
        yield from link.outgoing()

    def probe(self, request: bytes, context: grpc.ServicerContext) -> bytes:
        require_neighbour(context, self._mesh.me, self._mesh.neighbours, self._identity)
        return answer_probe(request, context, self.handshake)[1]

    def status(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        self._require_operator(context)
        request = _parsed(pb.StatusRequest, raw, context)
        reply, membership = self._calls.status(), self._mesh.membership
        if request.others:
            seconds = request.seconds if 0 < request.seconds < MOST_SECONDS else MOST_SECONDS
            reply.others.extend(self._calls.ask(request.others, pb.Call.STATUS, seconds).values())
        if request.list and membership:
            reply.list = membership.current.raw
        return reply.SerializeToString()

    def stop(self, _: bytes, context: grpc.ServicerContext) -> bytes:
        self._require_operator(context)
        self._stop()
        return pb.StopReply().SerializeToString()

    def apply(self, raw: bytes, context: grpc.ServicerContext) -> bytes:
        self._require_operator(context)
        # Only a node that has read its folder knows which run it is in.
        _require_loaded(context, self.handshake)
        try:
            self._mesh.take_list(_parsed(pb.ApplyRequest, raw, context).list)
        except ValueError as error:
            log.warning("refused a list of peers: it %s", error, extra={"peer": self._mesh.me})
            context.abort(Code.FAILED_PRECONDITION, f"it refused the list, which {error}")
        return pb.ApplyReply().SerializeToString()

    def _unlisted(self, hello: pb.Hello, key: str) -> pb.Refusal | None:
        mesh, peer = self._mesh, hello.peer
        if mesh.membership and (why := mesh.membership.shuts_out(peer, key, bool(hello.run))):
            return pb.Refusal(kind=pb.Refusal.FOR_GOOD, reason=why)
        if peer not in mesh.declared.rows:
            why = f"{peer} is not on the list of peers at {mesh.me}; `dasgd apply` adds it"
            return pb.Refusal(reason=why)
        return None

    def _refusal(self, hello: pb.Hello, mismatch: str | None) -> pb.Refusal | None:
        mesh, peer, now = self._mesh, hello.peer, time.monotonic()
        if mismatch:
            return pb.Refusal(kind=pb.Refusal.MISMATCH, reason=mismatch)
        if reason := mesh.barred(peer):
            return pb.Refusal(reason=reason)
        held = mesh.connection(peer)
        if not held or held.instance == hello.instance or now - hello.age < held.born:
            self._rivals.pop(peer, None)
            return None
        # Either the peer has restarted and its old link is dead, or it was started twice.
        if self._rivals.get(peer, (None,))[0] != hello.instance:
            self._rivals[peer] = hello.instance, now
        if held.heard > self._rivals[peer][1] + PROOF_OF_LIFE * heartbeat_seconds(self._timeout):
            reason = (
                f"another node with the id {peer} is running already, and is linked to {mesh.me}; "
                "stop that one first, or give each device its own id"
            )
            return pb.Refusal(kind=pb.Refusal.FOR_GOOD, reason=reason)
        return pb.Refusal(reason=f"{mesh.me} still has a link to an earlier start of {peer}")

    def _require_operator(self, context: grpc.ServicerContext) -> None:
        if not _holds(context, OPERATOR):
            context.abort(Code.PERMISSION_DENIED, "this call needs the operator's certificate")
        if _callers_key(context) in self._identity.revoked:
            context.abort(Code.PERMISSION_DENIED, "this operator's key has been revoked")


def answer_probe(
    raw: bytes, context: grpc.ServicerContext, handshake: Handshake | None
) -> tuple[pb.ProbeRequest, bytes]:
    """The request and the reply to it. A probe tests an edge without joining it."""
    handshake = _require_loaded(context, handshake)
    request = _parsed(pb.ProbeRequest, raw, context)
    if max(len(request.padding), request.reply_bytes) > MAX_PADDING:
        context.abort(Code.INVALID_ARGUMENT, f"a probe is at most {MAX_PADDING} bytes")
    reply = pb.ProbeReply(padding=bytes(request.reply_bytes))
    if request.HasField("hello"):
        reply.hello.CopyFrom(hello_of(handshake))
    return request, reply.SerializeToString()


def hello_of(handshake: Handshake) -> pb.Hello:
    return pb.Frame.FromString(handshake.hello()).hello


def require_neighbour(
    context: grpc.ServicerContext, me: str, neighbours: Iterable[str], identity: Identity
) -> str:
    """The neighbour that is calling. Any other call ends here."""
    peer = next((peer for peer in neighbours if _holds(context, peer)), "")
    if not peer:
        why = f"the caller is not a neighbour of {me}; a running network needs `dasgd apply`"
        context.abort(Code.PERMISSION_DENIED, why)
    if _callers_key(context) in identity.revoked:
        context.abort(Code.PERMISSION_DENIED, f"the key of {peer} has been revoked")
    return peer


def _parsed(kind: type[Request], raw: bytes, context: grpc.ServicerContext) -> Request:
    try:
        return kind.FromString(raw)
    except DecodeError:
        context.abort(Code.INVALID_ARGUMENT, "the request is not protobuf")
        raise


def _require_loaded(context: grpc.ServicerContext, handshake: Handshake | None) -> Handshake:
    """A peer has no handshake until it has read its data and model."""
    if handshake is None:
        context.abort(Code.UNAVAILABLE, "it is still loading its data")
    assert handshake is not None
    return handshake


def _holds(context: grpc.ServicerContext, holder: str) -> bool:
    names = context.auth_context().get("peer_dns", ())
    return list(names) == [certified_name(holder).encode()]


def _holder(context: grpc.ServicerContext) -> str:
    names = context.auth_context().get("peer_dns", ())
    return f"{b', '.join(name.partition(b'.')[0] for name in names).decode():.80}, not the caller"


def _callers_key(context: grpc.ServicerContext) -> str:
    (certificate,) = context.auth_context()["x509_pem_cert"]
    return key_of(x509.load_pem_x509_certificate(certificate))
