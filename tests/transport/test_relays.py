"""Sites that meet at peers with no data."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasgd_node.collectives.gossip import swap
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.topology.graphs import distances, named_graph
from dasgd_node.topology.weights import Weights
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport import wire
from dasgd_node.transport.group import Group
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh, Regroup
from dasgd_node.transport.tls import Identity

SECRET = np.frombuffer(b"the weights of one site" * 100, np.uint8)


@given(st.sampled_from(["ring", "exponential"]), st.lists(st.booleans(), min_size=2, max_size=12))
def test_neighbours_in_w_have_a_route_that_passes_only_relays(name, is_relay):
    ids = [f"p{index}" for index in range(len(is_relay))]
    relays = {peer for peer, relay in zip(ids[1:], is_relay, strict=False) if relay}
    pairs = [(ids[i], ids[j]) for i, j in named_graph(name, len(ids), 0, 0)]
    links = Weights.metropolis(ids, pairs, relays)
    sites = links.among_sites
    sites.check()
    assert distances(sites.rows, "p0").keys() == set(ids) - relays
    for source, target in ((a, b) for a in sites.rows for b in sites.rows[a]):
        path = [source]
        while path[-1] != target:
            path.append(links.next_hop(path[-1], source, target))
            assert path[-1] in links.rows[path[-2]] and len(path) <= len(ids)
        assert set(path[1:-1]) <= relays


class Hub(Switchboard):
    """`a` and `b` behind one relay. It records what the relay gets, and can alter what it sends."""

    def __init__(self, certs):
        super().__init__()
        make_certificates(certs, "ab")
        self.identities = {peer: Identity.load(certs, peer) for peer in "ab"}
        self.seen, self.altered = b"", lambda frame: frame
        links = Weights.metropolis(["hub", "a", "b"], [("a", "hub"), ("b", "hub")], ["hub"])
        self.meshes = {peer: Mesh(peer, links, 30, lambda: False, self.lock) for peer in links.rows}
        self.plug_all(self.meshes.values())

    def carry(self, mesh, connection, frame):
        self.seen += frame * mesh.is_relay
        super().carry(mesh, connection, self.altered(frame) if mesh.me == "b" else frame)

    def swap(self):
        def at(group):
            group.seal(self.identities[group.me])
            return swap(group, "y", SECRET)

        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(at, [Group(self.meshes[peer]) for peer in "ab"]))


def test_a_relay_passes_parcels_on_and_cannot_read_them(tmp_path):
    hub = Hub(tmp_path)
    at_a, at_b = hub.swap()
    assert at_a["b"].tobytes() == at_b["a"].tobytes() == SECRET.tobytes()
    assert len(hub.seen) > 2 * len(SECRET)
    assert b"one site" not in hub.seen


def flipped(frame):
    frame.chunk = bytes([frame.chunk[0] ^ 1]) + frame.chunk[1:]


@pytest.mark.parametrize("change", [flipped, lambda frame: setattr(frame.header, "votes", 4)])
def test_a_parcel_that_a_relay_changed_is_not_used(tmp_path, caplog, change):
    def altered(raw):
        if (frame := pb.Frame.FromString(raw)).header.tag == "y":
            change(frame)
        return frame.SerializeToString()

    hub = Hub(tmp_path)
    hub.altered = altered
    with pytest.raises(Regroup):
        hub.swap()
    assert "dropped a: it sent a parcel whose seal is broken" in caplog.text
    assert [Group(hub.meshes[peer]).members for peer in "ab"] == [["a"], ["b"]]


def test_a_site_cannot_pass_for_another_through_a_relay(tmp_path, caplog):
    hub = Hub(tmp_path)
    header = pb.Header(view=Group(hub.meshes["a"]).view, source="b", target="a")
    hub.meshes["a"].connection("hub").link.send(wire.parcel_frames(header, memoryview(b"")))
    assert "dropped a: it sent a parcel between peers that are not neighbours" in caplog.text

    hub = Hub(tmp_path)
    hub.identities["a"] = hub.identities["b"]
    with pytest.raises(Regroup):
        hub.swap()
    assert "must name a.dasgd.internal" in caplog.text
