"""The preflight from start to end."""

import datetime
import logging
from collections.abc import Generator, Iterator
from contextlib import closing

from dasgd_node.deploy.preflight.device import check_device
from dasgd_node.deploy.preflight.findings import Finding
from dasgd_node.deploy.preflight.neighbours import check_neighbours
from dasgd_node.errors import InputError
from dasgd_node.node.agreement import shared_settings
from dasgd_node.topology.peers import Peer
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.endpoint import listening_address
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.rehearsal import Rehearsal
from dasgd_node.transport.tls import Identity

log = logging.getLogger("dasgd")

RENEW_WITHIN = datetime.timedelta(days=30)


def preflight(topology: Topology, me: Peer, wait: float) -> Iterator[Finding]:
    """Findings as they are made. One failure does not hide the others."""
    try:
        identity = Identity.load(topology.resolve(topology.network.certs), me.id)
    except InputError as error:
        yield Finding.of("certificate", error)
        yield from check_device(topology, me.id)
        yield Finding("neighbours", "not tried", "mend the certificate first")
        return
    ending = identity.expires - datetime.datetime.now(datetime.UTC) < RENEW_WITHIN
    renew = f"renew it with `dasgd certs TOPOLOGY --renew --id {me.id}`" if ending else ""
    yield Finding("certificate", f"valid until {identity.expires:%Y-%m-%d}", renew)

    neighbours = [topology.peer(peer) for peer in topology.weights.rows[me.id]]
    with closing(Rehearsal(topology, me.id, identity)) as rehearsal:
        shapes: dict[str, str] = {}
        if (yield from _check_port(rehearsal, me)):
            # A second copy of the data and model could take the running node's memory.
            for peer in (peer for peer in neighbours if not peer.listen):
                mend = "see its link with `dasgd status`"
                yield Finding(f"neighbour {peer.id}", "it dials the running node alone", mend)
            neighbours = [peer for peer in neighbours if peer.listen]
        else:
            shapes = yield from check_device(topology, me.id)
        rehearsal.handshake = Handshake(me.id, shared_settings(topology), shapes)
        if neighbours:
            names = ", ".join(peer.id for peer in neighbours)
            log.info("trying %s for up to %g s; each must run its node or this check", names, wait)
        yield from check_neighbours(rehearsal, neighbours, wait)


def _check_port(rehearsal: Rehearsal, me: Peer) -> Generator[Finding, None, bool]:
    """Take the node's port. Returns whether the node itself has it."""
    address = None
    try:
        if address := listening_address(me):
            rehearsal.listen(address)
        yield Finding("port", f"listening on {address}" if address else "none; it only dials out")
    except InputError as error:
        if address and rehearsal.node_is_at(address):
            yield Finding("port", f"this peer's node runs on {address}; its data is left alone")
            return True
        yield Finding.of("port", error)
    return False
