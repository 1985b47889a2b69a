import re
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import yaml

from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.deploy.preflight.checks import preflight
from dasgd_node.topology.peers import split_address
from dasgd_node.topology.reading import load_topology, parse_topology
from tests.deploy.running import prepared, running
from tests.harness import dasgd, ring, summary

PAIR = [{"id": "n0"}, {"id": "n1", "listen": False}]


def findings(path, me, wait=120, **changes):
    """By subject, from a preflight in this process whose topology differs by `changes`."""
    topology = parse_topology(yaml.safe_load(path.read_text()) | changes, path.parent)
    return {found.subject: found for found in preflight(topology, topology.peer(me), wait)}


def verdicts(found):
    return {subject: finding.verdict for subject, finding in found.items()}


def test_devices_that_check_at_once_see_each_other_before_any_trains(tmp_path):
    path = prepared(tmp_path, ring(peers=[*PAIR, {"id": "n2"}]))
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(findings, path, peer) for peer in ("n1", "n2")]
        result = dasgd("check", path, "--connect", "--id", "n0", "--wait", 120)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "n0 is ready.")
    for expected in (
        r"ok    certificate: valid until 2\d\d\d",
        r"ok    data: 4\d\d training samples",
        r"ok    model: 650 trained values",
        r"accelerator: ",
        r"ok    memory: needs about \d",
        r"ok    neighbour n1: it dialled in; .* round trip [\d.]+ ms, at least [\d,.]+ Mbit/s out",
        r"ok    neighbour n2: .* round trip",
    ):
        assert re.search(expected, result.stdout), result.stdout
    for other in others:
        assert not any(finding.failure for finding in other.result().values())
        assert "round trip" in other.result()["neighbour n0"].text


def test_a_check_with_other_settings_does_not_end_a_waiting_neighbour(tmp_path):
    path = prepared(tmp_path, ring(peers=[*PAIR, {"id": "n2"}], training={"iterations": 10}))
    with running(path, "n1", "n2") as network:
        found = findings(path, "n0", training={"iterations": 11})
        for peer in ("n1", "n2"):
            assert found[f"neighbour {peer}"].verdict == "FAIL"
            assert f"iterations differs: 11 at n0, 10 at {peer}" in found[f"neighbour {peer}"].text
            assert not network.nodes[peer]._handshake.mismatches
        network.start("n0")
        network.finish()
    assert summary(network.out / "n1")["iterations"] == 10


def test_a_check_beside_a_running_node_leaves_its_links_alone(tmp_path):
    document = ring(2, training={"iterations": 10}, network={"peer_timeout": 120})
    path = prepared(tmp_path, document)
    with running(path) as network:
        network.until_paused()
        links = [node._mesh.connections() for node in network.nodes.values()]
        found = findings(path, "n0")
        assert [node._mesh.connections() for node in network.nodes.values()] == links
        network.finish()
    assert verdicts(found) == {"certificate": "ok", "port": "ok", "neighbour n1": "ok"}
    assert "node runs" in found["port"].text


def test_every_failure_is_shown_at_once_with_its_mend(tmp_path):
    data = {"name": "csv", "path": "absent.csv", "target": "y"}
    path = prepared(tmp_path, ring(peers=[*PAIR, {"id": "n2"}], data=data))
    address = split_address(load_topology(path).peer("n0").address)
    with socket.create_server(address) as taken, ThreadPoolExecutor() as pool:
        # It hangs up, so that the check need not wait to learn that this is no node.
        taken.settimeout(120)
        pool.submit(lambda: taken.accept()[0].close())
        result = dasgd("check", path, "--connect", "--id", "n0", "--wait", 0)
    assert result.returncode == 2
    for expected in (
        r"FAIL  port: cannot listen .* the port is in use",
        r"FAIL  data and model: .*absent.csv",
        r"FAIL  neighbour n1: it only dials out.*\n +mend: .*open this device's port",
        r"FAIL  neighbour n2: .*nothing listens there\n +mend: start its node",
    ):
        assert re.search(expected, result.stdout), result.stdout


def test_a_neighbour_from_another_authority_or_under_another_name_is_named(tmp_path):
    path, apart = prepared(tmp_path, ring(3)), tmp_path / "apart"
    make_certificates(apart / "certs", ["n0"])
    n0, n1, n2 = yaml.safe_load(path.read_text())["peers"]
    with running(path, "n1") as network:
        network.until(lambda: network.nodes, "n1 to listen")
        foreign = findings(apart / shutil.copy(path, apart), "n0", wait=0)["neighbour n1"]
        swapped = [n0, n1 | {"address": n2["address"]}, n2 | {"address": n1["address"]}]
        misnamed = findings(path, "n0", wait=0, peers=swapped)["neighbour n2"]
    assert ("another authority" in foreign.text, "ca.crt" in foreign.mend) == (True, True)
    assert ("names another peer" in misnamed.text, "address" in misnamed.mend) == (True, True)


def test_a_missing_certificate_does_not_hide_a_missing_accelerator(tmp_path):
    path = prepared(tmp_path, ring(peers=[{"id": "n0", "device": "cuda:99"}, {"id": "n1"}]))
    (tmp_path / "certs" / "n0.crt").unlink()
    failures = [found.text for found in findings(path, "n0").values() if found.failure]
    assert ("dasgd certs" in failures[0], "cuda:99 is not available" in failures[1]) == (True, True)


@pytest.mark.parametrize(("classes", "verdict"), [("ab", "ok"), ("a", "warn")])
def test_a_site_with_one_class_is_no_failure(tmp_path, classes, verdict):
    rows = [f"{row / 7},{classes[row % len(classes)]}" for row in range(80)]
    (tmp_path / "own.csv").write_text("\n".join(["x,y", *rows]))
    path = prepared(tmp_path, ring(2, data={"name": "csv", "path": "own.csv", "target": "y"}))
    assert findings(path, "n1", wait=0)["data"].verdict == verdict


def test_connect_needs_an_id(tmp_path):
    result = dasgd("check", prepared(tmp_path, ring(2)), "--connect")
    assert (result.returncode, "--id" in result.stderr) == (2, True)
