"""Running the product as users do: topology files, the command line and real processes."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.errors import Interrupted
from dasgd_node.topology.reading import parse_topology

ROOT = Path(__file__).parent.parent
DASGD = [sys.executable, "-m", "dasgd_node"]


def ring(count=5, **sections):
    """A topology as plain data. `sections` replace the defaults; `edges` replaces the ring."""
    document = {
        "peers": [{"id": f"n{index}"} for index in range(count)],
        "model": "linear",
        "data": "digits",
        "privacy": "trusted",
    }
    return document | ({} if "edges" in sections else {"graph": "ring"}) | sections


def write_topology(folder, document):
    path = folder / "topology.yaml"
    path.write_text(yaml.safe_dump(document))
    return path


def dasgd(*arguments, timeout=240, **options):
    """Run one command to its end. No command may ever show a traceback."""
    command = [*DASGD, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)
    assert "Traceback" not in result.stderr, result.stderr
    return result


def simulated(document, out, given=None, on_metrics=None, leaving=None, folder=ROOT):
    """Simulate in this process, which spares importing torch again. `given` is by peer index."""
    from dasgd_node.launch.simulation import simulate
    from dasgd_node.node.life import Setup
    from dasgd_node.objective.task import Given

    topology = parse_topology(document, folder)
    setups = [
        Setup(topology, peer, out, given(index) if given else Given(), on_metrics)
        for index, peer in enumerate(topology.ids)
    ]
    return simulate(setups, leaving)


def over_grpc(document, out, given=None, on_metrics=None):
    """Like `simulated`, with each node in a thread behind its own sockets."""
    from dasgd_node.node.life import Setup
    from dasgd_node.node.networked import run_networked
    from dasgd_node.objective.task import Given

    topology = parse_topology(with_addresses(document), out)
    make_certificates(out / "certs", topology.ids)
    failed, errors = threading.Event(), []

    def run(index, peer):
        setup = Setup(topology, peer, out, given(index) if given else Given(), on_metrics)
        return run_networked(setup, failed.is_set, on_failure=note)

    def note(error):
        errors.append(error)
        failed.set()

    with ThreadPoolExecutor(len(topology.ids)) as pool:
        try:
            return list(pool.map(run, range(len(topology.ids)), topology.ids))
        except Interrupted:
            raise errors[0] from None
        finally:
            failed.set()


def listening(topology, peer, status=None):
    """An endpoint with no node behind it, and its mesh."""
    from dasgd_node.transport import node_pb2 as pb
    from dasgd_node.transport.calls import Calls
    from dasgd_node.transport.endpoint import Endpoint
    from dasgd_node.transport.membership import Membership
    from dasgd_node.transport.mesh import Mesh
    from dasgd_node.transport.tls import Identity

    mesh = Mesh(peer, topology.links, topology.network.busy_timeout, lambda: False)
    identity = Identity.load(topology.resolve(topology.network.certs), peer)
    calls = Calls(mesh, lambda: pb.StatusReply(peer=peer) if status is None else status)
    return Endpoint(topology, mesh, Membership(topology, identity), calls, lambda: None), mesh


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in held]


def with_addresses(document):
    ports = free_ports(len(document["peers"]))
    peers = zip(document["peers"], ports, strict=True)
    return document | {"peers": [{"address": f"127.0.0.1:{port}"} | peer for peer, port in peers]}


def eventually(condition, what, timeout=120):
    """Wait for `condition()` to be true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def metrics(folder):
    """The complete rows that a node has written so far."""
    path = folder / "metrics.jsonl"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def iteration(folder):
    rows = metrics(folder)
    return rows[-1]["iteration"] if rows else -1


def real_data(name):
    if not (folder := os.environ.get("DASGD_TEST_DATA")):
        pytest.skip("set DASGD_TEST_DATA to a folder that holds mnist/ and mushroom/")
    return Path(folder).absolute() / name


class Devices:
    """`dasgd node` processes on loopback, with certificates. Use the `devices` fixture."""

    def __init__(self, folder, document):
        self.document = with_addresses(document)
        self.ids = [peer["id"] for peer in self.document["peers"]]
        self.folder, self.out = folder, folder / "out"
        self.path = write_topology(folder, self.document)
        self.processes = {}
        self._started = []
        make_certificates(folder / "certs", self.ids)

    def start(self, *ids, path=None, extra=(), env=None):
        for peer in ids or self.ids:
            command = [*DASGD, "node", path or self.path, "--id", peer, "--out", self.out, *extra]
            environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
            with (self.folder / f"{peer}.log").open("a") as log:
                process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            self.processes[peer] = process
            self._started.append(process)

    def wait(self, *ids, timeout=240):
        """The exit codes."""
        codes = [self.processes[peer].wait(timeout) for peer in ids or self.ids]
        for peer in ids or self.ids:
            assert "Traceback" not in self.log(peer), self.log(peer)
        return codes

    def log(self, peer):
        return (self.folder / f"{peer}.log").read_text()

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
