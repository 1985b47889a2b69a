"""`dasgd launch` and `dasgd demo`, as real processes."""

import os
import signal
import subprocess
import threading

import psutil
import pytest
from safetensors.torch import load_file

from dasgd_node.launch import processes
from dasgd_node.models.built_in import cnn
from dasgd_node.topology.reading import parse_topology
from tests import problems
from tests.harness import (
    DASGD,
    ROOT,
    dasgd,
    eventually,
    iteration,
    metrics,
    ring,
    summary,
    write_topology,
)

ENDLESS = problems.line({"settle": False}, batch_size=8, loss="tests.problems:scripted_mse")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(ROOT)}


@pytest.fixture
def running(tmp_path):
    """A launch of three nodes that is under way, with all the processes that it started."""
    command = [*DASGD, "launch", write_topology(tmp_path, ring(3, **ENDLESS)), "--out", tmp_path]
    with (tmp_path / "log").open("w") as log:
        launcher = subprocess.Popen(
            command, stdout=log, stderr=log, env=ENVIRONMENT, start_new_session=True
        )
    eventually(lambda: iteration(tmp_path / "n2") > 0, "training")
    family = psutil.Process(launcher.pid).children(recursive=True)
    yield launcher, family
    for process in [launcher, *alive(family)]:
        process.kill()
    launcher.wait()
    assert "Traceback" not in (tmp_path / "log").read_text()


def alive(family):
    def is_alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return list(filter(is_alive, family))


def node_process(family, peer):
    metrics_file = f"{peer}/metrics.jsonl"
    return next(
        p for p in alive(family) if any(f.path.endswith(metrics_file) for f in p.open_files())
    )


@pytest.mark.long
def test_the_demo_reaches_97_percent_and_every_node_stops_by_its_own_rule(tmp_path):
    result = dasgd("demo", cwd=tmp_path)
    out = tmp_path / "runs" / "demo-1"
    assert result.returncode == 0
    assert "\x1b" not in result.stdout
    assert "The run converged" in result.stdout
    assert summary(out)["test_accuracy"] >= 0.97
    for peer in (f"n{index}" for index in range(5)):
        assert summary(out / peer)["stop_reason"] == "converged"
        assert metrics(out / peer)[-1]["stepsize"] < 1e-9
    assert len({path.read_bytes() for path in out.glob("*/model.safetensors")}) == 1
    cnn((1, 8, 8), 10).load_state_dict(load_file(out / "n0" / "model.safetensors"))
    assert not list(out.rglob("*.key"))


def test_ctrl_c_saves_every_node_at_one_iteration_and_leaves_no_process(running, tmp_path):
    launcher, family = running
    os.killpg(launcher.pid, signal.SIGINT)
    assert launcher.wait(60) == 130
    eventually(lambda: not alive(family), "all processes to end")
    assert len({summary(tmp_path / peer)["iterations"] for peer in ("n0", "n1", "n2")}) == 1
    assert len(list(tmp_path.glob("*/checkpoint.safetensors"))) == 3


@pytest.mark.long
def test_memory_levels_off(running, tmp_path):
    node, sizes = node_process(running[1], "n0"), []
    for mark in (500, 3000):
        eventually(lambda mark=mark: iteration(tmp_path / "n0") > mark, f"iteration {mark}", 250)
        sizes.append(node.memory_info().rss)
    assert sizes[1] - sizes[0] < 3e6


def test_a_killed_launcher_leaves_no_process(running):
    launcher, family = running
    launcher.kill()
    eventually(lambda: not alive(family), "all processes to end")


def test_a_launch_outlives_one_killed_node_but_not_the_loss_of_its_quorum(running, tmp_path):
    launcher, family = running
    node_process(family, "n1").kill()
    eventually(lambda: metrics(tmp_path / "n0")[-1]["members"] == 2, "the others to go on")
    node_process(family, "n2").kill()
    assert launcher.wait(60) == 3
    eventually(lambda: not alive(family), "all processes to end")


def test_a_launch_kills_a_frozen_node_once_the_others_have_finished(tmp_path, monkeypatch):
    monkeypatch.setattr(processes, "STRAGGLER_SECONDS", 1)
    document = ring(3, **ENDLESS, network={"peer_timeout": 2, "linger": 0})
    document["training"] = document["training"] | {"iterations": 300}
    frozen = []

    def freeze(statuses):
        if statuses[2].iteration and not frozen:
            frozen.append(node_process(psutil.Process().children(recursive=True), "n2"))
            frozen[0].suspend()

    ending = processes.launch(parse_topology(document, ROOT), tmp_path, threading.Event(), freeze)
    assert (ending["finished_peers"], ending["missing"]) == (["n0", "n1"], ["n2"])
    assert not alive(frozen)


def test_a_nodes_failure_ends_the_launch_and_names_it(tmp_path):
    (tmp_path / "task.py").write_text(
        "from tests.problems import line_data\n"
        "def load(index, count):\n"
        "    return line_data(index, count) if index != 1 else 1 / 0\n"
    )
    document = ring(3, **ENDLESS | {"data": {"factory": "task:load"}})
    # Capturing the output also waits for every process that inherited it.
    result = dasgd("launch", write_topology(tmp_path, document), "--out", tmp_path, env=ENVIRONMENT)
    assert result.returncode == 2
    assert "error: n1: the data factory task:load failed: ZeroDivisionError" in result.stderr
    assert "task.py, line 3" in result.stderr
