"""The operator's side of a change of peers: the next list, signed, and handed to the network."""

import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

from dasgd_node.deploy.certificates import Certificates
from dasgd_node.errors import InputError, NetworkError
from dasgd_node.node.folder import MEMBERSHIP, replace_file, storing
from dasgd_node.topology.agreement import run_settings
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.membership import MAX_LIST_BYTES, PeerList, SignedList
from dasgd_node.transport.operating import Operator

_REFUSED = "refused the list"
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Change:
    """A list, and how it differs from the one that the network followed."""

    signed: SignedList
    added: list[str]
    removed: list[str]
    newly_revoked: int
    # Removed peers whose certificates are not at hand, so that only their ids are shut out.
    unrevoked: list[str]


def draft(topology: Topology, operator: Operator, answers: Mapping[str, pb.StatusReply]) -> Change:
    """The topology's list, numbered after all that the nodes and this machine know of."""
    folder = topology.resolve(topology.network.certs)
    certificates, number = Certificates(folder), max(a.list_number for a in answers.values())
    newest = [answer for answer in answers.values() if answer.list_number == number]
    # A newcomer that is waiting already has the new topology file.
    listed = [set(answer.listed) for answer in [a for a in newest if a.run] or newest]
    followed = set.union(*listed)
    runs = [answer.run for answer in answers.values() if answer.run]
    run = max(runs, key=runs.count, default="")
    earlier = list(_earlier_lists(topology, operator, answers))
    _require_same_roles(topology, answers)
    before = followed.union(*(peers.layout.ids for peers in earlier if run and peers.run == run))
    removed = sorted(before - set(topology.ids))
    keys = {peer: certificates.key(peer) for peer in removed}
    known = {key for peers in earlier for key in peers.revoked}
    revoked = known | certificates.revoked | set(filter(None, keys.values()))
    for peer in topology.peers:
        if peer.listen and not peer.address:
            raise InputError(
                f"{peer.id} needs an `address`, or `listen: false` if it only dials out"
            )
        if certificates.key(peer.id) in revoked:
            certificates.revoke(known)
            raise InputError(f"the key of {peer.id} is revoked; `dasgd certs` makes it a new one")
    peers = PeerList(
        number=1 + max([number, *(peers.number for peers in earlier)]),
        issued=time.time(),
        run=run,
        settings=run_settings(topology),
        layout=topology.layout(),
        quorum=topology.network.quorum,
        removed=sorted({*removed, *(p for e in earlier for p in e.removed)} - set(topology.ids)),
        revoked=sorted(revoked),
    )
    if len((signed := SignedList.sign(peers, operator.identity)).raw) > MAX_LIST_BYTES:
        raise InputError(f"the list of peers would be larger than {MAX_LIST_BYTES:,} bytes")
    added = [peer for peer in topology.ids if peer not in set.intersection(*listed)]
    gone = [peer for peer in removed if peer in followed]
    return Change(signed, added, gone, len(revoked - known), [p for p in gone if not keys[p]])


def hand_over(
    topology: Topology, operator: Operator, signed: SignedList, to: list[str]
) -> list[str]:
    """The nodes that took the list. Raises unless one did."""
    replies = operator.apply(signed.raw, to)
    reasons = {peer: why for peer, why in replies.items() if isinstance(why, str)}
    # A node that got it from a neighbour first may have moved to another port already.
    if not (took := [peer for peer in to if peer not in reasons]):
        peer = next((peer for peer, why in reasons.items() if _REFUSED in why), None)
        failure = InputError if peer else NetworkError
        raise failure(f"nothing was changed; {(peer := peer or to[0])} at {reasons[peer]}")
    folder = topology.resolve(topology.network.certs)
    with storing(folder):
        replace_file(folder / MEMBERSHIP, signed.raw)
        Certificates(folder).revoke(signed.peers.revoked)
    return took


def followers(operator: Operator, number: int, expected: set[str], seconds: float) -> set[str]:
    """The peers that follow the list, once those `expected` do or the time is up."""
    deadline = time.monotonic() + seconds
    while True:
        replies = operator.status().items()
        found = {p for p, r in replies if not isinstance(r, str) and r.list_number >= number}
        if expected <= found or time.monotonic() > deadline:
            return found
        time.sleep(_POLL_SECONDS)


def _earlier_lists(
    topology: Topology, operator: Operator, answers: Mapping[str, pb.StatusReply]
) -> Iterator[PeerList]:
    """Each part of a split network may follow another, and a third may be out of reach."""
    for raw in {answer.list for answer in answers.values() if answer.list}:
        with suppress(ValueError):
            yield SignedList.read(raw, operator.identity).peers
    path = topology.resolve(topology.network.certs) / MEMBERSHIP
    if path.exists():
        try:
            with storing(path, "read"):
                yield SignedList.read(path.read_bytes(), None).peers
        except ValueError as error:
            raise InputError(f"{path}, the last list from here, {error}; move it away") from None


def _require_same_roles(topology: Topology, answers: Mapping[str, pb.StatusReply]) -> None:
    for peer in topology.peers:
        if peer.id in answers and peer.is_relay != (peer.id in answers[peer.id].relays):
            raise InputError(
                f"{peer.id} cannot gain or lose `data: none` while it runs; give the new one "
                "another id"
            )
