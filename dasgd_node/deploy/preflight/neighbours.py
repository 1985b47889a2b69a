"""The check of each edge. An edge works if either end can dial the other."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

import grpc

from dasgd_node.deploy.preflight.findings import Finding
from dasgd_node.errors import InputError, NetworkError
from dasgd_node.topology.peers import Peer
from dasgd_node.transport.channels import Trouble, diagnose
from dasgd_node.transport.rehearsal import Contact, Rehearsal

RETRY_SECONDS = 0.5
_NOT_DIALLED = Trouble(
    "it only dials out, and has not dialled this device",
    "start its node or this check there meanwhile, and open this device's port to it",
)


def check_neighbours(rehearsal: Rehearsal, peers: list[Peer], wait: float) -> Iterator[Finding]:
    """Try each neighbour until it answers, or dials in, or `wait` seconds have passed."""
    deadline, over = time.monotonic() + wait, Event()

    def check(peer: Peer) -> Finding:
        subject, trouble = f"neighbour {peer.id}", _NOT_DIALLED
        if peer.listen and not peer.address:
            mend = "give it one in the topology, or `listen: false`"
            return Finding(subject, "it has no address", mend, InputError)
        while True:
            if peer.listen and peer.address:
                try:
                    return _judge(rehearsal, subject, rehearsal.dial(peer.id, peer.address))
                except grpc.RpcError as error:
                    found = diagnose(error)
                    trouble = Trouble(f"{peer.address}: {found.cause}", found.mend)
            if contact := rehearsal.visits.get(peer.id):
                return _judge(rehearsal, subject, contact)
            if time.monotonic() > deadline or over.wait(RETRY_SECONDS):
                return Finding(subject, trouble.cause, trouble.mend, NetworkError)

    with ThreadPoolExecutor(max(len(peers), 1)) as pool:
        try:
            for done in as_completed([pool.submit(check, peer) for peer in peers]):
                yield done.result()
        finally:
            over.set()


def _judge(rehearsal: Rehearsal, subject: str, contact: Contact) -> Finding:
    assert rehearsal.handshake is not None
    if mismatch := rehearsal.handshake.mismatch(contact.hello):
        mend = "give both devices the same topology file, model code and release"
        return Finding(subject, mismatch, mend, InputError)
    text = ("it dialled in; " if contact.dialled_in else "") + "certificate and settings agree"
    if speed := contact.speed:
        text += (
            f"; round trip {speed.round_trip * 1e3:.1f} ms, at least "
            f"{speed.sending * 8e-6:,.1f} Mbit/s out and {speed.receiving * 8e-6:,.1f} in"
        )
    return Finding(subject, text)
