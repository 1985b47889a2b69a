"""The sites of one view, and parcels to and from the neighbours among them."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NoReturn

import numpy as np

from dasgd_node.topology.weights import Weights
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.mesh import Mesh, Regroup
from dasgd_node.transport.seals import Seals
from dasgd_node.transport.tls import Identity

Clock = Callable[[], float]


class OutOfStep(Regroup):
    """A neighbour is in another collective call. That is this package's fault, and not its own."""


class Group:
    """What `collectives` is built on. It lasts for one view, and every method may raise Regroup."""

    def __init__(self, mesh: Mesh, clock: Clock = time.monotonic) -> None:
        with mesh.changed:
            self.view, self.weights = mesh.current()
            self.declared = mesh.declared.among_sites
            # The peers, relays included, to which this one has a link of its own.
            self.linked = set(mesh.reach()[1].rows.get(mesh.me, ()))
        self.me, self.clock = mesh.me, clock
        self.members = list(self.weights.rows)
        self.edge_weights = self.weights.rows[self.me]
        self.seconds_waited = 0.0
        # Bits that ride on every parcel and gather those of the parcels that arrive.
        self.votes = 0
        # How many links the news of a vote has had the time to cross, in all.
        self.hops = 0
        self._mesh = mesh
        self._seals: Seals | None = None
        self._sent: Counter[str] = Counter()
        self._received: Counter[str] = Counter()

    @classmethod
    def alone(cls, me: str) -> "Group":
        return cls(Mesh(me, Weights({me: {}}), float("inf"), lambda: False))

    def seal(self, identity: Identity | None) -> None:
        """Agree on keys with the neighbours behind relays. All members must call this first."""
        if not (relayed := [peer for peer in self.edge_weights if peer not in self.linked]):
            return
        seals = Seals(self.me, self.view, identity)
        self.send(relayed, "seal", np.frombuffer(seals.offer, np.uint8))
        for peer in relayed:
            try:
                seals.agree(peer, self.receive(peer, "seal").tobytes())
            except ValueError as error:
                self.reject(peer, f"offered a key through a relay that cannot be used: {error}")
        self._seals = seals

    def send(self, peers: Iterable[str], tag: str, data: np.ndarray) -> None:
        """Send bytes to some neighbours. They are copied, so `data` may change afterwards."""
        for peer in peers:
            header = pb.Header(view=self.view, sequence=self._sent[peer], tag=tag, votes=self.votes)
            content = data.data
            if peer not in self.linked:
                header.source, header.target = self.me, peer
                content = self._seals.seal(header, content) if self._seals else content
            header.size = len(content)
            self._mesh.post(header, peer, content)
            self._sent[peer] += 1

    def receive(self, peer: str, tag: str) -> np.ndarray:
        """The bytes that a neighbour sent next."""
        began = self.clock()
        parcel = self._mesh.collect(self.view, peer)
        self.seconds_waited += self.clock() - began
        if parcel.header.sequence != self._received[peer]:
            self.reject(peer, "sent a parcel out of turn")
        data = parcel.data
        if self._seals and peer not in self.linked and parcel.header.tag == tag:
            try:
                data = self._seals.open(parcel.header, data.data)
            except ValueError as error:
                self.reject(peer, str(error))
        if parcel.header.tag != tag:
            self._mesh.renew()
            raise OutOfStep(f"{peer} sent {parcel.header.tag!a:.40} where {tag!a} was due")
        self._received[peer] += 1
        self.votes |= parcel.header.votes
        return data

    def check(self) -> None:
        """Notice a change of view without any parcel, as a peer that trains alone must."""
        self._mesh.check(self.view)

    def reject(self, peer: str, fault: str) -> NoReturn:
        """Drop a neighbour for what it sent."""
        self._mesh.ban(peer, fault)
        raise Regroup
