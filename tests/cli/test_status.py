import json
import os
import subprocess
from contextlib import closing

import pytest

from dasgd_node.topology.reading import load_topology
from dasgd_node.transport import node_pb2 as pb
from tests.deploy.running import ENDLESS, prepared, running
from tests.harness import DASGD, dasgd, listening, metrics, ring, write_topology


def answering(path, status):
    """A server with n0's certificate that reports `status`."""
    return closing(listening(load_topology(path), "n0", status)[0])


def test_status_shows_each_nodes_own_figures_and_those_it_cannot_dial(tmp_path):
    peers = [{"id": "n0"}, {"id": "n1"}, {"id": "n2", "listen": False}]
    path = prepared(tmp_path, ring(peers=peers, **ENDLESS))
    with running(path) as network:
        network.until_paused()
        n0, n1, n2 = json.loads(dasgd("status", path, "--json", "--timeout", 60).stdout)["peers"]
        table = dasgd("status", path, "--timeout", 60)
    for told in (n0, n1, n2):
        row = metrics(network.out / told["peer"])[3]
        for key in ("iteration", "stepsize", "loss"):
            assert told[key] == row[key]
    assert (n0["state"], n0["links"]) == ("training", {"n1": "up", "n2": "up"})
    assert (n0["through"], n2["reachable"], n2["through"]) == (None, True, "n0")
    rows = [line.split() for line in table.stdout.splitlines()]
    assert table.returncode == 0
    assert (*rows[1][:3], rows[1][-1]) == ("n0", "training", "3/1000000", "2/2")
    assert rows[3][:3] == ["n2", "training", "3/1000000"]


def test_status_says_why_a_node_or_a_link_is_missing(tmp_path):
    path = prepared(tmp_path, ring(2))
    nobody = dasgd("status", path)
    assert (nobody.returncode, "no node answered: n0 (127.0.0.1:" in nobody.stderr) == (3, True)
    with running(path, "n1") as network:
        network.until(lambda: network.nodes, "n1 to start")
        network.until(lambda: "listens" in network.nodes["n1"].status().links["n0"], "a dial")
        shown = dasgd("status", path, "--timeout", 60).stdout
    address = network.topology.peer("n0").address
    assert f"n0: {address}: nothing listens there" in shown
    assert f"n1: no link to n0 ({address}: nothing listens there)" in shown
    assert "waiting" in shown


def test_a_peers_text_stays_text(tmp_path):
    path, text = prepared(tmp_path, ring(2)), "\x1b[2J[/red]\x9b\nn1 fine"
    status = pb.StatusReply(peer=text, state=text, links={text: text}, loss=float("nan"))
    with answering(path, status):
        shown = dasgd("status", path, "--timeout", 60).stdout
        data = dasgd("status", path, "--json", "--timeout", 60).stdout
    assert r"(\x1b[2J[/red]\x9b\nn1 fine)" in shown
    assert all(line.isprintable() for line in (shown + data).split("\n"))
    told = json.loads(data, parse_constant=pytest.fail)["peers"][0]
    assert (told["peer"], told["state"], told["loss"]) == ("n0", text, None)


def test_watch_follows_the_nodes_and_ends_when_they_are_gone(tmp_path):
    path, status = prepared(tmp_path, ring(2, network={"peer_timeout": 0.1})), pb.StatusReply()
    command = [*DASGD, "status", path, "--watch", "--json", "--timeout", "60"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watch:
        try:
            seen = (json.loads(line)["peers"][0] for line in watch.stdout)
            assert not next(seen)["reachable"]
            with answering(path, status):
                for status.iteration in (1, 2):
                    assert any(told.get("iteration") == status.iteration for told in seen)
            assert watch.wait(120) == 0
        finally:
            watch.kill()


def test_status_names_what_it_lacks(tmp_path):
    assert "no launch is running" in dasgd("status", tmp_path).stderr
    assert "give its --out" in dasgd("status", write_topology(tmp_path, ring(2))).stderr
    path = prepared(tmp_path, ring(2))
    (tmp_path / "certs" / "operator.key").unlink()
    result = dasgd("status", path)
    assert (result.returncode, "operator.key" in result.stderr) == (2, True)


@pytest.mark.parametrize("command", ["status", "stop", "certs", "deploy compose", "check", "apply"])
def test_the_operators_commands_do_not_import_torch(tmp_path, command):
    path = prepared(tmp_path, ring(2))
    result = dasgd(*command.split(), path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode in (0, 3)
    assert ("yaml" in imported, "torch" in imported) == (True, False)
