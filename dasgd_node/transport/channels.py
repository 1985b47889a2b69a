"""Every gRPC channel and server option, each with its reason."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from urllib.parse import quote

import grpc

from dasgd_node.errors import InputError
from dasgd_node.transport.tls import Identity, certified_name
from dasgd_node.transport.wire import MAX_FRAME_BYTES

SERVICE = "dasgd.v1.Node"

# gRPC's keepalive stays off. Heartbeat frames show life instead, so no server can object to
# too many pings.
_COMMON = [("grpc.max_receive_message_length", MAX_FRAME_BYTES)]


def _use_system_resolver() -> None:
    """gRPC's own resolver knows only DNS, so not pi-1.local. It reads this when it first starts."""
    os.environ.setdefault("GRPC_DNS_RESOLVER", "native")


def open_channel(identity: Identity, peer: str, address: str) -> grpc.Channel:
    """A fresh channel that accepts only `peer`'s certificate at `address`."""
    _use_system_resolver()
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
    # The target is a URI, in which the % before an IPv6 zone would start an escape.
    return grpc.secure_channel(f"dns:///{quote(address, safe=':[]')}", credentials, options)


def open_server(identity: Identity, address: str, calls: int) -> grpc.Server:
    """A server, bound but not started, for clients with a certificate from the same authority."""
    _use_system_resolver()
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


@dataclass(frozen=True)
class Trouble:
    """Why a call failed, and what to do about it."""

    cause: str
    mend: str


_SAME_AUTHORITY = "compare ca.crt and the clocks on both devices, and run this check there too"
_SILENCE = Trouble("no answer", "check that the device is on and no firewall drops the port")
# gRPC gives all of these one status code, and tells them apart only in words.
_SIGNS = {
    ("connection refused",): Trouble(
        "nothing listens there", "start its node or this check there, and check the port"
    ),
    ("errors resolving", "resolution failed"): Trouble(
        "the host name does not resolve", "correct the name, or use the IP address"
    ),
    ("unreachable", "no route"): Trouble(
        "no route leads there", "check that the device is on and on a network that this one reaches"
    ),
    ("hostname verification", "peer name"): Trouble(
        "its certificate names another peer", "correct its address, or the --id it was started with"
    ),
    ("certificate_verify_failed", "bad_signature"): Trouble(
        "its certificate is expired or from another authority", _SAME_AUTHORITY
    ),
    ("wrong_version_number",): Trouble(
        "it does not speak TLS", "another program has that port; correct the address"
    ),
    ("socket closed", "connection reset", "broken pipe", "alert"): Trouble(
        "it hung up, as it does if it refuses this certificate", _SAME_AUTHORITY
    ),
    ("locally cancelled", "deadline exceeded", "timed out", "timeout"): _SILENCE,
}


def diagnose(error: grpc.RpcError) -> Trouble:
    details = error.details() or error.code().name
    if error.code() == grpc.StatusCode.PERMISSION_DENIED:
        return Trouble(f"{details:.300}", "give both devices the same topology file")
    if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
        return Trouble(f"{details:.400}", "see that device's log")
    for signs, trouble in _SIGNS.items():
        if any(sign in details.lower() for sign in signs):
            return trouble
    return Trouble(f"{details:.300}", "try again, and see that device's log")


def explain(error: grpc.RpcError) -> str:
    """A failed call in a few words."""
    return diagnose(error).cause
