"""Failures of real `dasgd node` processes."""

import shutil
import signal

import numpy as np
from safetensors.torch import load_file

from tests import problems
from tests.harness import eventually, iteration, ring, summary, write_topology

SCRIPTED = "tests.problems:scripted_mse"


def braked(devices, tmp_path, count=3, **network):
    """A run of the line that has begun, and takes as long an iteration as the file says."""
    brake = tmp_path / "brake"
    brake.write_text("0.1")
    nodes = devices(ring(count, network={"linger": 0} | network, **problems.line(loss=SCRIPTED)))
    nodes.start(env={"BRAKE": str(brake)})
    eventually(lambda: iteration(nodes.out / "n0") > 2, "the first iterations")
    return nodes, brake


def distance(nodes, peer, indices):
    saved = problems.line_vector(load_file(nodes.out / peer / "model.safetensors"))
    return np.abs(saved - problems.line_optimum(indices)).max()


def test_survivors_of_kill_9_finish_and_hand_the_model_to_the_late_returner(devices, tmp_path):
    nodes, brake = braked(devices, tmp_path, linger=200)
    nodes.processes["n0"].kill()
    brake.unlink()
    eventually(lambda: len(list(nodes.out.glob("*/model.safetensors"))) == 2, "the survivors")
    assert distance(nodes, "n1", [1, 2]) < 1e-6

    nodes.start("n0")
    assert nodes.wait() == [0, 0, 0]
    assert "lost n0" in nodes.log("n1")
    assert "Missing at the end: n0" in nodes.log("n0")
    assert len({path.read_bytes() for path in nodes.out.glob("*/model.safetensors")}) == 1


def test_a_node_back_with_an_empty_disk_brings_the_full_optimum(devices, tmp_path):
    nodes, brake = braked(devices, tmp_path)
    brake.write_text("1")
    nodes.processes["n2"].kill()
    nodes.processes["n2"].wait()
    shutil.rmtree(nodes.out / "n2")
    nodes.start("n2")
    eventually(lambda: "n2 joined again" in nodes.log("n0"), "the return")
    brake.unlink()
    assert nodes.wait() == [0, 0, 0]
    assert distance(nodes, "n2", [0, 1, 2]) < 1e-6


def test_a_frozen_peer_is_noticed_a_busy_one_is_not_and_ctrl_c_works(devices, tmp_path):
    nodes, brake = braked(devices, tmp_path, peer_timeout=3)
    brake.write_text("4")
    reached = iteration(nodes.out / "n0")
    eventually(lambda: iteration(nodes.out / "n0") > reached + 1, "a long gradient")
    brake.write_text("0.1")
    assert "lost" not in nodes.log("n0")

    nodes.processes["n2"].send_signal(signal.SIGSTOP)
    eventually(lambda: "lost n2 (silent for 3 s)" in nodes.log("n0"), "the freeze to be noticed")
    nodes.processes["n1"].send_signal(signal.SIGSTOP)
    nodes.processes["n0"].send_signal(signal.SIGINT)
    assert nodes.wait("n0") == [130]
    assert summary(nodes.out / "n0")["stop_reason"] == "interrupted"

    brake.unlink()
    for peer in ("n1", "n2"):
        nodes.processes[peer].send_signal(signal.SIGCONT)
    assert nodes.wait("n1", "n2") == [0, 0]
    assert distance(nodes, "n2", [1, 2]) < 1e-6


def test_nodes_start_in_any_order_say_whom_they_await_and_give_up_in_time(devices, tmp_path):
    nodes = devices(ring(2, **problems.line(iterations=5)))
    (tmp_path / "hasty").mkdir()
    hasty = nodes.document | {"network": {"start_timeout": 1, "certs": "../certs"}}
    nodes.start("n0", path=write_topology(tmp_path / "hasty", hasty))
    assert nodes.wait("n0") == [3]
    assert "gave up after 1 s of waiting for n1" in nodes.log("n0")

    nodes.start("n1")
    address = nodes.document["peers"][0]["address"]
    awaited = f"waiting for n0 ({address}: nothing listens there)"
    eventually(lambda: awaited in nodes.log("n1"), "n1 to say whom it awaits")
    nodes.start("n0")
    assert nodes.wait() == [0, 0]
