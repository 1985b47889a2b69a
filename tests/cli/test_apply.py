"""The operator's commands for a network that changes, against a real relay."""

import os

import pytest

from dasgd_node.cli.main import main
from dasgd_node.deploy.certificates import Certificates
from dasgd_node.topology.reading import load_topology
from dasgd_node.transport.revocation import read_revoked
from tests import problems
from tests.deploy.running import ENDLESS, prepared, running
from tests.harness import eventually, ring, summary, write_topology

HUB = {"id": "hub", "data": "none"}


@pytest.fixture
def command(capsys, caplog, monkeypatch):
    """Runs one in this process. Gives its exit code and all that it said."""
    monkeypatch.setattr("dasgd_node.cli.main.start_logging", lambda: None)

    def run(*arguments):
        caplog.clear()
        return main(list(map(str, arguments))), capsys.readouterr().out + caplog.text

    return run


def test_apply_changes_nothing_but_the_peers_and_a_relay_needs_no_torch(devices, command):
    network = devices(ring(peers=[HUB, {"id": "a", "listen": False}], graph="star"))
    path, document = network.path, network.document
    assert command("apply", path)[0] == 3
    network.start("hub", env={"PYTHONPROFILEIMPORTTIME": "1"})
    eventually(lambda: "waiting for a" in network.log("hub"), "the relay")
    assert "import time" in network.log("hub")
    assert " torch\n" not in network.log("hub")

    hub, a = document["peers"]
    for changed, told in (
        ({"privacy": {"epsilon": 3}}, "nothing was changed; hub at"),
        ({"model": "mlp"}, "model.name differs: mlp at the list, linear at the run"),
        ({"peers": [hub, {"id": "b"}]}, "b needs an `address`"),
        ({"peers": [hub | {"data": None}, a]}, "hub cannot gain or lose `data: none`"),
    ):
        code, said = command("apply", write_topology(network.folder, document | changed))
        assert (code, told in said) == (2, True), said
    assert not list(network.folder.glob("**/membership.json"))

    (network.folder / "certs" / "a.crt").unlink()
    peers = [hub, {"id": "b", "listen": False}]
    code, said = command("apply", write_topology(network.folder, document | {"peers": peers}))
    assert (code, said.splitlines()[:3]) == (
        0,
        ["Handed list 1 of the peers to hub.", "Added: b.", "Removed: a."],
    )
    assert "a.crt is not here" in said
    assert "Not reached yet: b." in said


def test_a_stop_at_a_relay_ends_the_sites_behind_it_and_then_the_relay(tmp_path, command):
    sites = [{"id": peer, "listen": False} for peer in ("n0", "n1")]
    sections = problems.blobs() | ENDLESS
    path = prepared(tmp_path, ring(peers=[HUB, *sites], graph="star", **sections))
    with running(path) as network:
        network.until(lambda: len(network._paused) == 2, "the sites to train")
        assert command("stop", path, "--timeout", 60)[0] == 0
        network.finish()
    assert summary(network.out / "n1")["stop_reason"] == "stopped"
    assert summary(network.out / "hub")["finished"]


@pytest.mark.parametrize("relays", [["hub.example.org:443"], ["a.example.org:1", "[::1]:2"]])
def test_init_and_deploy_write_the_layout_for_sites_that_only_dial_out(tmp_path, command, relays):
    assert command("init", tmp_path, *(f"--relay={relay}" for relay in relays))[0] == 0
    topology = load_topology(path := tmp_path / "topology.yaml")
    assert [peer.address for peer in topology.peers if peer.listen] == relays
    assert {len(topology.links.rows[site]) for site in topology.sites} == {len(relays)}

    hub, certs = topology.ids[0], tmp_path / "certs"
    assert command("certs", path)[0] == 0
    lost = Certificates(certs).key("north")
    assert command("certs", path, "--revoke", "--id", "north")[0] == 0
    assert command("deploy", "compose", path, "--id", hub, "--id", "north")[0] == 0
    bundles = tmp_path / "bundles" / "compose"
    assert {bundle.name for bundle in bundles.glob("[!.]*")} == {hub, "north"}
    assert os.listdir(bundles / hub / "task") == ["topology.yaml"]
    told = {peer: (bundles / peer / "README.txt").read_text() for peer in (hub, "north")}
    assert ("Take the model" in told[hub], "Take the model" in told["north"]) == (False, True)
    assert read_revoked(bundles / hub / "certs" / "revoked.json") == {lost}
    assert Certificates(bundles / "north" / "certs").key("north") != lost
