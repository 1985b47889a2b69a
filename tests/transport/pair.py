"""Two endpoints on real sockets, with no training behind them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dasgd_node.collectives.gossip import swap
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.group import Group
from dasgd_node.transport.handshake import Handshake
from tests.harness import eventually, free_ports, listening, ring
from tests.relay import Relay


class Pair:
    """n1 dials n0 through a relay."""

    def __init__(self, folder, bytes_a_second=None, **network):
        (self.port,) = free_ports(1)
        self.relay = Relay(self.port, bytes_a_second)
        listener = {"id": "n0", "address": self.relay.address, "bind": f"127.0.0.1:{self.port}"}
        peers = [listener, {"id": "n1", "listen": False}]
        self.topology = parse_topology(ring(peers=peers, network=network), folder)
        make_certificates(folder / "certs", self.topology.ids)
        self.meshes, self.endpoints = {}, {}

    def start(self, peer, shapes=None, run="", **settings):
        """Returns its handshake. `settings` stand in for the topology's."""
        endpoint, mesh = listening(self.topology, peer)
        self.endpoints[peer], self.meshes[peer], mesh.parcel_limit = endpoint, mesh, 1 << 27
        mesh.membership.settings, mesh.membership.run = settings, run
        endpoint.open(handshake := Handshake(peer, mesh.membership, shapes or {}))
        return handshake

    def groups(self):
        """Both ends' groups, once they are linked. Starts the ends that are not up."""
        for peer in sorted({"n0", "n1"} - set(self.meshes)):
            self.start(peer)

        def agreed():
            groups = [Group(self.meshes[peer]) for peer in ("n0", "n1")]
            return groups[0].view == groups[1].view and len(groups[0].members) == 2 and groups

        return eventually(agreed, "the link")

    def swap(self, size, groups=None):
        """Trade random bytes, and check that they arrive whole."""
        sent = np.random.default_rng(0).integers(0, 256, (2, size), np.uint8)
        with ThreadPoolExecutor(2) as pool:
            first, second = pool.map(swap, groups or self.groups(), "yy", sent)
        assert np.array_equal(first["n1"], sent[1])
        assert np.array_equal(second["n0"], sent[0])

    def close(self):
        for endpoint in self.endpoints.values():
            endpoint.close()
        self.relay.close()
