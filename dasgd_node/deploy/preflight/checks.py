"""The preflight from start to end: certificate, port, device and each edge."""

import datetime
import logging
import time
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from threading import Event

import grpc

from dasgd_node.deploy.preflight import Finding
from dasgd_node.errors import InputError, NetworkError
from dasgd_node.topology.peers import Peer
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.channels import Trouble, diagnose
from dasgd_node.transport.endpoint import listening_address
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import Membership
from dasgd_node.transport.preflight import Contact, PreflightServer
from dasgd_node.transport.tls import Identity

log = logging.getLogger("dasgd")

RENEW_WITHIN = datetime.timedelta(days=30)
RETRY_SECONDS = 0.5
_NOT_DIALLED = Trouble(
    "it only dials out, and has not dialled this device",
    "start its node or this check there meanwhile, and open this device's port to it",
)


def preflight(topology: Topology, me: Peer, wait: float) -> Iterator[Finding]:
    """Findings as they are made. One failure does not hide the others."""
    try:
        identity = Identity.load(topology.resolve(topology.network.certs), me.id)
    except InputError as error:
        yield Finding.of("certificate", error)
        yield from _check_device(topology, me)
        yield Finding("neighbours", "not tried", "mend the certificate first")
        return
    ending = identity.expires - datetime.datetime.now(datetime.timezone.utc) < RENEW_WITHIN
    renew = f"renew it with `dasgd certs TOPOLOGY --renew --id {me.id}`" if ending else ""
    yield Finding("certificate", f"valid until {identity.expires:%Y-%m-%d}", renew)

    neighbours = [topology.peer(peer) for peer in topology.links.rows[me.id]]
    with closing(PreflightServer(topology, me.id, identity)) as server:
        shapes: dict[str, str] = {}
        if (yield from _check_port(server, me)):
            # A second copy of the data and model could take the running node's memory.
            for peer in (peer for peer in neighbours if not peer.listen):
                mend = "see its link with `dasgd status`"
                yield Finding(f"neighbour {peer.id}", "it dials the running node alone", mend)
            neighbours = [peer for peer in neighbours if peer.listen]
        else:
            shapes = yield from _check_device(topology, me)
        server.handshake = Handshake(me.id, Membership(topology, identity), shapes)
        if neighbours:
            names = ", ".join(peer.id for peer in neighbours)
            log.info("trying %s for up to %g s; each must run its node or this check", names, wait)
        yield from _check_neighbours(server, neighbours, wait)


def _check_device(topology: Topology, me: Peer) -> Generator[Finding, None, dict[str, str]]:
    if me.is_relay:
        yield Finding("data and model", "none; it only passes sums on")
        return {}
    # A relay's machine may have no room for torch.
    from dasgd_node.deploy.preflight.device import check_device

    return (yield from check_device(topology, me.id))


def _check_port(server: PreflightServer, me: Peer) -> Generator[Finding, None, bool]:
    """Take the node's port. Returns whether the node itself has it."""
    address = None
    try:
        if address := listening_address(me):
            server.listen(address)
        yield Finding("port", f"listening on {address}" if address else "none; it only dials out")
    except InputError as error:
        if address and server.node_is_at(address):
            yield Finding("port", f"this peer's node runs on {address}; its data is left alone")
            return True
        yield Finding.of("port", error)
    return False


def _check_neighbours(server: PreflightServer, peers: list[Peer], wait: float) -> Iterator[Finding]:
    """Try each neighbour until it answers, or dials in, or `wait` seconds have passed.

    An edge works if either end can dial the other.
    """
    deadline, over = time.monotonic() + wait, Event()

    def check(peer: Peer) -> Finding:
        subject, trouble = f"neighbour {peer.id}", _NOT_DIALLED
        if peer.listen and not peer.address:
            mend = "give it one in the topology, or `listen: false`"
            return Finding(subject, "it has no address", mend, InputError)
        while True:
            if peer.listen and peer.address:
                try:
                    return _judge(server, subject, server.dial(peer.id, peer.address))
                except grpc.RpcError as error:
                    found = diagnose(error)
                    trouble = Trouble(f"{peer.address}: {found.cause}", found.mend)
            if contact := server.visits.get(peer.id):
                return _judge(server, subject, contact)
            if time.monotonic() > deadline or over.wait(RETRY_SECONDS):
                return Finding(subject, trouble.cause, trouble.mend, NetworkError)

    with ThreadPoolExecutor(max(len(peers), 1)) as pool:
        try:
            for done in as_completed([pool.submit(check, peer) for peer in peers]):
                yield done.result()
        finally:
            over.set()


def _judge(server: PreflightServer, subject: str, contact: Contact) -> Finding:
    assert server.handshake is not None
    if mismatch := server.handshake.mismatch(contact.hello):
        mend = "give both devices the same topology file, model code and release"
        return Finding(subject, mismatch, mend, InputError)
    text = ("it dialled in; " if contact.dialled_in else "") + "certificate and settings agree"
    if speed := contact.speed:
        text += (
            f"; round trip {speed.round_trip * 1e3:.1f} ms, at least "
            f"{speed.sending * 8e-6:,.1f} Mbit/s out and {speed.receiving * 8e-6:,.1f} in"
        )
    return Finding(subject, text)
