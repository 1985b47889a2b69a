"""Every gRPC channel and server option, each with its reason."""

from concurrent.futures import ThreadPoolExecutor

import grpc

from dasgd_node.errors import InputError
from dasgd_node.transport.tls import Identity, certified_name
from dasgd_node.transport.wire import MAX_FRAME_BYTES

SERVICE = "dasgd.v1.Node"

# gRPC's keepalive stays off. Heartbeat frames show life instead, so no server can object to
# too many pings.
_COMMON = [("grpc.max_receive_message_length", MAX_FRAME_BYTES)]


def open_channel(identity: Identity, peer: str, address: str) -> grpc.Channel:
    """A fresh channel that accepts only `peer`'s certificate at `address`."""
    credentials = grpc.ssl_channel_credentials(
        identity.authority, identity.key, identity.certificate
    )
    options = [
        *_COMMON,
        # Certificates name peers, not hosts, so a device may change its address.
        ("grpc.ssl_target_name_override", certified_name(peer)),
        # A proxy that is set for downloads must not carry the model.
        ("grpc.enable_http_proxy", 0),
        # A shared pool would carry the backoff of failed attempts, up to 120 s, into this one.
        ("grpc.use_local_subchannel_pool", 1),
        # Retries would keep a copy of what was sent, and a stream cannot be replayed anyway.
        ("grpc.enable_retries", 0),
    ]
    return grpc.secure_channel(f"dns:///{address}", credentials, options)


def open_server(identity: Identity, address: str, calls: int) -> grpc.Server:
    """A server, bound but not started, for clients with a certificate from the same authority."""
    server = grpc.server(
        ThreadPoolExecutor(calls, "dasgd-serve"),
        # With gRPC's default, a node started twice would silently share its port.
        options=[*_COMMON, ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=calls,
    )
    credentials = grpc.ssl_server_credentials(
        [(identity.key, identity.certificate)], identity.authority, require_client_auth=True
    )
    try:
        server.add_secure_port(address, credentials)
    except RuntimeError:
        raise InputError(
            f"cannot listen on {address}: the port is in use (is this node already running?), "
            "or the address is not this device's (set `bind`)"
        ) from None
    return server


def explain(error: grpc.RpcError) -> str:
    """A failed call in a few words."""
    details = error.details() or error.code().name
    for sign, meaning in (
        ("connection refused", "nothing listens there"),
        ("resolv", "the host name does not resolve"),
        ("dns", "the host name does not resolve"),
        ("unreachable", "no route leads there"),
        ("no route", "no route leads there"),
        ("hostname verification", "its certificate names another peer"),
        ("peer name", "its certificate names another peer"),
        ("certificate_verify_failed", "its certificate is expired or from another authority"),
        ("locally cancelled", "no answer"),
    ):
        if sign in details.lower():
            return meaning
    return f"{details:.300}"
