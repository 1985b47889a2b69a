"""Both ends of the Probe call, which tests an edge without joining it."""

import time
from collections.abc import Callable

import grpc
from google.protobuf.message import DecodeError

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.access import require_loaded
from dasgd_node.transport.channels import SERVICE
from dasgd_node.transport.handshake import Handshake

MAX_PADDING = 2 * 1024 * 1024
FIRST_PADDING = 16 * 1024
# Padding stops growing once it takes this long, so that a slow link that trains is not choked.
ENOUGH_SECONDS = 0.25
ROUND_TRIPS = 5


def answer_probe(
    raw: bytes, context: grpc.ServicerContext, handshake: Handshake | None
) -> tuple[pb.ProbeRequest, bytes]:
    """The request and the reply to it."""
    handshake = require_loaded(context, handshake)
    try:
        request = pb.ProbeRequest.FromString(raw)
    except DecodeError:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the probe is not protobuf")
    if max(len(request.padding), request.reply_bytes) > MAX_PADDING:
        context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a probe is at most {MAX_PADDING} bytes")
    reply = pb.ProbeReply(padding=bytes(request.reply_bytes))
    if request.HasField("hello"):
        reply.hello.CopyFrom(_hello(handshake))
    return request, reply.SerializeToString()


def probe(channel: grpc.Channel, handshake: Handshake, timeout: float) -> tuple[pb.Hello, pb.Speed]:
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
    last = pb.ProbeRequest(hello=_hello(handshake), speed=speed)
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


def _hello(handshake: Handshake) -> pb.Hello:
    return pb.Frame.FromString(handshake.hello()).hello
