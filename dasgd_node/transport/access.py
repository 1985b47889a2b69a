"""Who a caller is. TLS has verified its certificate; the name in it decides what it may do."""

from collections.abc import Iterable

import grpc

from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.tls import OPERATOR, certified_name


def require_neighbour(context: grpc.ServicerContext, me: str, neighbours: Iterable[str]) -> str:
    """The neighbour that is calling. Any other call ends here."""
    peer = next((peer for peer in neighbours if _holds(context, peer)), "")
    if not peer:
        context.abort(grpc.StatusCode.PERMISSION_DENIED, f"the caller is not a neighbour of {me}")
    return peer


def require_operator(context: grpc.ServicerContext) -> None:
    if not _holds(context, OPERATOR):
        context.abort(
            grpc.StatusCode.PERMISSION_DENIED, "this call needs the operator's certificate"
        )


def require_loaded(context: grpc.ServicerContext, handshake: Handshake | None) -> Handshake:
    """A peer has no handshake until it has read its data and model."""
    if handshake is None:
        context.abort(grpc.StatusCode.UNAVAILABLE, "it is still loading its data")
    assert handshake is not None
    return handshake


def _holds(context: grpc.ServicerContext, holder: str) -> bool:
    names = context.auth_context().get("peer_dns", ())
    return list(names) == [certified_name(holder).encode()]
