"""Other operating systems, as far as Linux can stand in for them."""

import platform
import re
import threading
from types import SimpleNamespace

import pytest
import torch

from dasgd_node.deploy.preflight.device import check_device
from dasgd_node.errors import InputError
from dasgd_node.launch import local, processes
from dasgd_node.topology.reading import parse_topology
from tests import problems
from tests.harness import ROOT, over_grpc, ring, simulated

UNIX_ONLY = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "syslog", "termios", "tty"}


def test_no_module_needs_unix_to_be_imported():
    for path in ROOT.glob("dasgd_node/**/*.py"):
        imported = re.findall(r"(?m)^(?:import|from) (\w+)", path.read_text())
        assert not UNIX_ONLY.intersection(imported), path


def test_windows_is_refused_with_the_reason_before_anything_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    topology = parse_topology(ring(2), ROOT)
    for start in (
        lambda: processes.launch(topology, tmp_path, threading.Event(), print),
        lambda: simulated(ring(2), tmp_path),
        lambda: list(check_device(topology, "n0")),
    ):
        with pytest.raises(InputError, match=r"cannot run on Windows.*WSL 2"):
            start()
    assert not list(tmp_path.iterdir())


@pytest.mark.long
def test_a_launch_works_the_way_of_macos_with_spawned_nodes_and_ports_let_go(tmp_path, monkeypatch):
    for module in (local, processes):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    topology = parse_topology(ring(2, **problems.line(iterations=5)), ROOT)
    ending = processes.launch(topology, tmp_path, threading.Event(), lambda statuses: None)
    assert ending["finished_peers"] == ["n0", "n1"]


def test_only_a_nodes_own_thread_calls_torch(tmp_path):
    """MPS crashes if two threads use it at once."""
    callers = set()

    def note(frame, event, function):
        if event == "c_call" and isinstance(getattr(function, "__self__", None), torch.Tensor):
            callers.add(threading.get_ident())

    threading.setprofile(note)
    try:
        over_grpc(ring(2, **problems.line(iterations=3)), tmp_path)
    finally:
        threading.setprofile(None)
    assert len(callers) == 2
