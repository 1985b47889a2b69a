"""Signed lists of peers, revoked keys and twins, between endpoints on real sockets."""

import json
import shutil

import pytest

from dasgd_node.deploy.applying import draft, hand_over
from dasgd_node.deploy.certificates import Certificates, make_certificates
from dasgd_node.errors import InputError, StorageError
from dasgd_node.node.presence import stored_membership
from dasgd_node.topology.agreement import run_settings
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.calls import Calls
from dasgd_node.transport.endpoint import Endpoint
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import MAX_LIST_BYTES, PeerList, SignedList
from dasgd_node.transport.mesh import Mesh
from dasgd_node.transport.operating import Operator
from dasgd_node.transport.tls import Identity
from tests.harness import eventually, free_ports, ring

EDGES = [{"between": ["a", "n0"]}, {"between": ["a", "n1"]}]
# The operator's folder, and the devices' copy from before any change.
CERTS = ("certs", "devices")


class Fleet:
    """Endpoints with no training behind them. n0 to n2 listen, and all others only dial out."""

    def __init__(self, folder):
        self.folder, self.certs, self.meshes, self._endpoints = folder, folder / "certs", {}, {}
        self.ports = dict(zip(("n0", "n1", "n2", "spare"), free_ports(4), strict=True))

    def topology(self, *ids, certs="certs", **sections):
        peers = [
            {"id": peer, "address": f"127.0.0.1:{self.ports[peer]}"}
            if peer in self.ports
            else {"id": peer, "listen": False}
            for peer in ids
        ]
        network = {"peer_timeout": 3, "certs": certs}
        document = ring(peers=peers, network=network, **{"graph": "star"} | sections)
        return parse_topology(document, self.folder)

    def start(self, topology, *ids, name=None, run="first"):
        for peer in ids:
            own = name or peer
            mesh = self.meshes[own] = Mesh(peer, topology.links, 600, lambda: False)
            membership = stored_membership(topology, peer, self.folder / own)
            membership.run = run
            calls = Calls(mesh, lambda peer=peer: pb.StatusReply(peer=peer))
            self._endpoints[own] = Endpoint(topology, mesh, membership, calls, lambda: None)
            self._endpoints[own].open(Handshake(peer, membership))

    def stop(self, *names):
        for name in names or list(self._endpoints):
            self._endpoints.pop(name).close()

    def apply(self, topology):
        operator = Operator(topology, 30)
        replies = operator.status(with_list=True).items()
        answers = {peer: reply for peer, reply in replies if not isinstance(reply, str)}
        change = draft(topology, operator, answers)
        hand_over(topology, operator, change.signed, list(answers)[:1])
        return change

    def until_together(self, *names):
        """These reach one another and nobody else, in one view."""

        def together():
            found = [self.meshes[name].reach() for name in names]
            ids = {self.meshes[name].me for name in names}
            return len({view for view, _ in found}) == 1 and found[0][1].rows.keys() == ids

        eventually(together, f"{names} to link", 60)

    def numbers(self, *names):
        return [self.meshes[name].membership.current.peers.number for name in names]


@pytest.fixture
def fleet(tmp_path):
    make_certificates(tmp_path / "certs", ["n0", "n1", "n2", "a", "b"])
    # The devices do not see what the operator does to the folder later.
    shutil.copytree(tmp_path / "certs", tmp_path / "devices")
    yield (made := Fleet(tmp_path))
    made.stop()


def test_only_a_newer_list_that_this_operator_signed_for_this_run_is_taken(fleet, tmp_path, caplog):
    topology, wider = fleet.topology("n0"), fleet.topology("n0", "a")
    fleet.start(topology, "n0")
    make_certificates(tmp_path / "other", [])

    def signed(number, by=("certs", "operator"), run="first", layout=wider, **changed):
        settings = run_settings(topology) | changed
        peers = PeerList(number=number, run=run, settings=settings, layout=layout.layout())
        return SignedList.sign(peers, Identity.load(tmp_path / by[0], by[1])).raw

    def offered(raw):
        return Operator(topology, 30).apply(raw, ["n0"])["n0"]

    assert offered(held := signed(2, layout=topology)) == pb.ApplyReply() == offered(held)
    genuine = json.loads(signed(3))
    for raw, why in (
        (b"", "is not a signed list"),
        (genuine["list"].encode(), "is not a signed list"),
        (json.dumps(genuine | {"signature": ""}).encode(), "is not a signed list"),
        (signed(3).replace(b'number\\":3', b'number\\":4'), "signature does not match"),
        (signed(3, by=("certs", "a")), "must name operator.dasgd.internal"),
        (signed(3, by=("other", "operator")), "another authority"),
        (signed(1), "is older than list 2"),
        (signed(3, run="second"), "another run"),
        (signed(3, **{"privacy.epsilon": "100"}), "privacy.epsilon differs"),
        (signed(3, **{"model.name": "mlp"}), "model.name differs"),
        (signed(3) + b" " * MAX_LIST_BYTES, "larger than"),
    ):
        assert why in offered(raw)
        assert why in caplog.text
        assert (tmp_path / "n0" / "membership.json").read_bytes() == held
    assert (fleet.numbers("n0"), fleet.meshes["n0"].neighbours) == ([2], [])


def test_a_list_holds_nothing_of_a_peers_data_code_or_device(fleet):
    peers = [{"id": "n0", "device": "cuda", "bind": "10.0.0.1:1", "data": {"factory": "task:load"}}]
    layout = parse_topology(ring(peers=peers), fleet.folder).layout()
    assert layout.model_dump(exclude_defaults=True)["peers"] == [{"id": "n0"}]


def test_a_neighbour_that_passes_on_a_forged_list_is_dropped(fleet, caplog):
    topology = fleet.topology("n0", "a")
    fleet.start(topology, "n0", "a")
    fleet.until_together("n0", "a")
    peers = PeerList(number=1, settings=run_settings(topology), layout=topology.layout())
    forged = SignedList.sign(peers, Identity.load(fleet.certs, "a"))
    fleet.meshes["a"].connection("n0").link.send([pb.Frame(list=forged.raw).SerializeToString()])
    fleet.until_together("n0")
    assert "dropped a: it sent a list of peers that is not signed by this network's" in caplog.text
    assert fleet.numbers("n0") == [0]


def test_a_list_reaches_peers_that_were_away_and_survives_restarts(fleet, caplog):
    before, after = fleet.topology("n0", "n1", "a"), fleet.topology("n1", "n0", "a", "b")
    fleet.start(before, "n0", "n1")
    fleet.start(after, "b", run="")
    fleet.until_together("n0", "n1")
    eventually(lambda: "refused by n1: b is not on the list" in caplog.text, "the refusal")
    assert "refused b: b is not on the list" in caplog.text

    assert fleet.apply(after).added == ["b"]
    # The only neighbour that `a` knows of is its neighbour no more.
    fleet.start(before, "a")
    fleet.until_together("n0", "n1", "a", "b")
    assert fleet.meshes["a"].links() == {"n1": "up"}

    fleet.stop()
    fleet.start(before, "n1")
    assert (fleet.numbers("n1"), fleet.meshes["n1"].neighbours) == ([1], ["n0", "a", "b"])
    (fleet.folder / "n0" / "membership.json").write_text("{")
    with pytest.raises(StorageError, match=r"membership\.json is not a signed list.*move it away"):
        fleet.start(before, "n0")


def test_a_removed_peer_is_shut_out_at_once_and_both_ends_say_so(fleet, caplog):
    theirs = fleet.topology("n0", "a", "b", certs="devices")
    fleet.start(theirs, "n0", "a", "b")
    fleet.until_together("n0", "a", "b")
    change = fleet.apply(fleet.topology("n0", "a"))
    assert (change.removed, change.newly_revoked) == (["b"], 1)
    assert not fleet.meshes["n0"].linked("b")
    assert (
        eventually(lambda: fleet.meshes["b"].expelled, "b") == "b has been removed from the network"
    )

    def tries_again(name, reason):
        caplog.clear()
        fleet.stop(name)
        shutil.rmtree(fleet.folder / name, ignore_errors=True)
        fleet.start(theirs, "b", name=name, run="")
        assert reason in eventually(lambda: fleet.meshes[name].expelled, "the refusal")
        assert f"refused b: {reason}" in caplog.text
        assert f"refused by n0: {reason}" in caplog.text
        assert fleet.numbers(name) == [0]

    tries_again("b", "b has been removed")
    # Nor does the key count in a later run, whose topology lists its id.
    fleet.stop("n0", "a")
    shutil.rmtree(fleet.folder / "n0")
    fleet.start(theirs, "n0", run="")
    tries_again("b", "the key of b has been revoked")
    with pytest.raises(InputError, match="the key of b is revoked"):
        fleet.apply(fleet.topology("n0", "a", "b"))


def test_a_removed_device_can_be_added_again_with_a_new_key(fleet):
    both = fleet.topology("n0", "a")
    fleet.start(both, "n0", "a")
    fleet.until_together("n0", "a")
    fleet.apply(fleet.topology("n0"))
    eventually(lambda: fleet.meshes["a"].expelled, "the news")
    fleet.stop("a")
    assert "former key is revoked" in Certificates(fleet.certs).provide("a")
    fleet.apply(both)
    fleet.start(both, "a")
    fleet.until_together("n0", "a")


def test_a_lost_key_is_replaced_and_refused_even_where_it_only_answers(fleet, caplog):
    ours, theirs = (
        fleet.topology("n0", "n1", "a", edges=EDGES, graph=None, certs=c) for c in CERTS
    )
    fleet.start(theirs, "n0", "n1", "a")
    fleet.until_together("n0", "n1", "a")
    fleet.stop("n1")
    Certificates(fleet.certs).replace("n1")
    assert fleet.apply(ours).newly_revoked == 1

    fleet.start(theirs, "n1", name="finder")
    eventually(lambda: "answered, but its key is revoked" in caplog.text, "a's refusal")
    fleet.until_together("n0", "a")
    fleet.stop("finder")
    fleet.start(ours, "n1")
    fleet.until_together("n0", "n1", "a")


def test_a_replaced_operators_key_is_refused(fleet):
    ours, theirs = (fleet.topology("n0", certs=certs) for certs in CERTS)
    fleet.start(theirs, "n0")
    Certificates(fleet.certs).replace("operator")
    fleet.apply(ours)
    assert "has been revoked" in Operator(theirs, 30).status()["n0"]


def test_a_node_moves_to_the_address_that_a_list_gives_it(fleet):
    fleet.start(fleet.topology("n0", "n1"), "n0", "n1")
    fleet.until_together("n0", "n1")
    fleet.ports["n1"] = fleet.ports["spare"]
    fleet.apply(moved := fleet.topology("n0", "n1"))
    eventually(lambda: getattr(Operator(moved, 30).status()["n1"], "through", 1) == "", "the port")


def test_the_second_node_with_an_id_is_refused_and_the_first_is_undisturbed(fleet):
    topology = fleet.topology("n0", "a")
    fleet.start(topology, "n0", "a")
    fleet.until_together("n0", "a")
    view = fleet.meshes["n0"].reach()[0]
    fleet.start(topology, "a", name="twin")
    why = eventually(lambda: fleet.meshes["twin"].expelled, "the refusal")
    assert "another node with the id a is running already" in why
    assert (fleet.meshes["n0"].reach()[0], fleet.meshes["a"].expelled) == (view, None)


def test_a_restart_after_a_freeze_is_not_taken_for_a_twin(fleet):
    topology = fleet.topology("n0", "a")
    fleet.start(topology, "n0", "a")
    fleet.until_together("n0", "a")
    frozen = fleet.meshes["a"]
    frozen.connection("n0").link.send = lambda frames: None
    fleet._endpoints["a"]._diallers["n0"].retire()
    fleet.start(topology, "a", name="again")
    fleet.until_together("n0", "again")
    assert fleet.meshes["again"].expelled is None
