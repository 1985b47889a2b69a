"""An operator who changes the peers of a network over the in-memory transport."""

import itertools
from contextlib import suppress
from dataclasses import replace

from dasgd_node.data.catalogue import given_source
from dasgd_node.data.factories import load_function
from dasgd_node.deploy.certificates import Certificates
from dasgd_node.topology.agreement import run_settings
from dasgd_node.transport.membership import Outdated, PeerList, SignedList
from dasgd_node.transport.tls import Identity
from tests.faults import LineNetwork, Network
from tests.harness import ROOT


class Changing:
    """Mixed into a Network whose list of peers changes. `nK` holds the data of index K."""

    def __init__(self, document, *arguments):
        super().__init__(document, *arguments)
        self._document, self.signed = document, None
        self._certificates = Certificates(self.out / "certs")
        self.removed, self._apart = [], set()

    def given(self, mesh):
        load = load_function(self.topology.data.factory, ROOT)
        return replace(super().given(mesh), source=given_source(load(int(mesh.me[1:]), 0)))

    def apply(self, through, add=(), remove=()):
        """The operator hands a new list to `through`, or if that is down to any other."""
        listed = [peer for peer in self._document["peers"] if peer["id"] not in remove]
        self._document = self._document | {"peers": listed + [{"id": peer} for peer in add]}
        self.topology = topology = self.parsed(self._document, self.out)
        self.removed += remove
        peers = PeerList(
            number=self.signed.peers.number + 1 if self.signed else 1,
            settings=run_settings(topology),
            layout=topology.layout(),
            removed=self.removed,
            revoked=list(map(self._certificates.key, self.removed)),
        )
        self.signed = SignedList.sign(peers, Identity.load(self.out / "certs", "operator"))
        for peer in sorted(self._meshes, key=lambda peer: peer != through)[:1]:
            self.hand_list_to(peer)
        for peer in add:
            self.files[peer] = topology
            self.start(peer)

    def hand_list_to(self, peer):
        mesh = self._meshes[peer]
        self.hit |= {f"a change in {phase}" for phase in self.phases()}
        self.hit |= {"a change in a split"} if self._apart else set()
        self.schedule(lambda: mesh.dead or mesh.take_list(self.signed.raw))

    def split(self, *side):
        """No frame passes between these peers and the rest, whatever edges there come to be."""
        self._apart = set(side)
        for a, b in itertools.product(side, self._running.keys() - self._apart):
            self._disconnect(a, b)

    def merge(self):
        self._apart = set()
        for mesh in list(self._meshes.values()):
            self.plug(mesh)

    def plug(self, mesh):
        """Those with a newer list dial it too, though it may not know of them yet."""
        super().plug(mesh)
        for other in list(self._meshes.values()):
            if mesh.me in other.neighbours:
                self.connect(other.me, mesh.me)

    def connect(self, a, b):
        """As a handshake does, this first hands the newer list to the end that lacks it."""

        def shake():
            near, far = self._meshes.get(a), self._meshes.get(b)
            cut = frozenset((a, b)) in self._blocked or (a in self._apart) != (b in self._apart)
            if cut or not (near and far) or near.linked(b) or b not in near.neighbours:
                return
            with suppress(Outdated):
                if raw := near.membership.current.raw:
                    far.take_list(raw)
            if why := far.membership.shuts_out(a, near.membership.identity.own_key, False):
                return near.expel(why)
            with suppress(Outdated):
                if (raw := far.membership.current.raw) and a in far.declared.rows:
                    near.take_list(raw)
            same = near.declared == far.declared and not (near.barred(b) or far.barred(a))
            if same:
                self.join(a, b)

        self.schedule(shake)


class ChangingNetwork(Changing, Network):
    pass


class ChangingLineNetwork(Changing, LineNetwork):
    pass


def relayed(count, relays):
    """The peers and the graph of `count` sites that meet at these relays."""
    sites = [{"id": f"n{index}"} for index in range(count)]
    return {"peers": [{"id": name, "data": "none"} for name in relays] + sites, "graph": "star"}
