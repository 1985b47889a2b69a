import json
import subprocess

from tests.deploy.running import ENDLESS, prepared, running
from tests.harness import DASGD, dasgd, eventually, iteration, ring, summary, write_topology


def assert_stopped_with_one_model(out, ids):
    assert {summary(out / peer)["stop_reason"] for peer in ids} == {"stopped"}
    assert len({(out / peer / "model.safetensors").read_bytes() for peer in ids}) == 1


def test_stop_at_one_node_settles_those_that_cannot_be_dialled(tmp_path):
    peers = [{"id": "hub"}, {"id": "a", "listen": False}, {"id": "b", "listen": False}]
    path = prepared(tmp_path, ring(peers=peers, graph="star", **ENDLESS))
    with running(path) as network:
        network.until_paused()
        result = dasgd("stop", path, "--timeout", 60)
        assert (result.returncode, "Asked hub to stop" in result.stdout) == (0, True)
        network.finish()
    assert_stopped_with_one_model(network.out, network.topology.ids)
    again = dasgd("stop", path)
    assert (again.returncode, "no node answered" in again.stderr) == (3, True)


def test_a_launch_is_seen_and_stopped_through_its_folder(tmp_path):
    out = tmp_path / "out"
    command = [*DASGD, "launch", write_topology(tmp_path, ring(2, **ENDLESS)), "--out", out]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launch:
        try:
            eventually(lambda: iteration(out / "n0") > 0, "training")
            told = json.loads(dasgd("status", out, "--json", "--timeout", 60).stdout)["peers"]
            assert [peer["state"] for peer in told] == ["training"] * 2
            assert dasgd("stop", out, "--timeout", 60).returncode == 0
            assert "stopped on request" in launch.communicate(timeout=240)[0]
        finally:
            launch.kill()
    assert (launch.returncode, summary(out)["stop_reason"]) == (0, "stopped")
    assert_stopped_with_one_model(out, ["n0", "n1"])
