"""Two endpoints on real sockets, with no training behind them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from dasgd_node.collectives.gossip import swap
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.endpoint import Endpoint
from dasgd_node.transport.group import Group
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import Mesh
from tests.harness import eventually, free_ports, ring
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

    def start(self, peer, handshake=None):
        busy = self.topology.network.busy_timeout
        mesh = self.meshes[peer] = Mesh(peer, self.topology.weights, busy, lambda: False)
        mesh.parcel_limit = 1 << 27
        self.endpoints[peer] = Endpoint(self.topology, mesh, pb.StatusReply, lambda: None)
        self.endpoints[peer].open(handshake or Handshake(peer, {}, {}))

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
