"""Links over real sockets and TLS."""

import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from dasgd_node.collectives.gossip import swap
from dasgd_node.errors import InputError
from dasgd_node.transport import handshake, wire
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.channels import open_channel
from dasgd_node.transport.endpoint import Dialler
from dasgd_node.transport.mesh import Regroup
from dasgd_node.transport.tls import Identity
from tests import problems
from tests.harness import ROOT, eventually, ring
from tests.transport.pair import Pair


@pytest.fixture
def pair(tmp_path):
    made = []

    def make(**options):
        made.append(Pair(tmp_path, **options))
        return made[0]

    yield make
    made[0].close()


def link_state(pair, peer, other):
    return pair.meshes[peer].links()[other]


def test_a_vector_many_times_the_message_cap_arrives_whole(pair):
    pair().swap(45_000_001)


def test_a_second_node_on_a_port_fails_and_names_it(pair):
    ends = pair()
    ends.start("n0")
    with pytest.raises(InputError, match=f"{ends.port}.*already running"):
        ends.start("n0")


def test_peers_are_dialled_directly_whatever_proxy_is_set(pair, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("http_proxy", "https_proxy", "grpc_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "no_grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        pair().swap(10)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_an_idle_link_stays_up(pair):
    """Heartbeats come ten to a timeout."""
    ends = pair(peer_timeout=2)
    groups = ends.groups()
    time.sleep(4)
    ends.swap(10, groups)


def test_vanishing_packets_are_noticed_and_the_link_returns(pair):
    """The vector that the loss cuts short is never delivered."""
    ends = pair(bytes_a_second=4e6, peer_timeout=1.5)
    groups = ends.groups()
    with ThreadPoolExecutor(1) as pool:
        swapping = pool.submit(ends.swap, 20_000_000, groups)
        eventually(lambda: ends.relay.forwarded > 1_000_000, "part of the vector")
        ends.relay.silence()
        assert isinstance(swapping.exception(60), Regroup)
    assert link_state(ends, "n0", "n1") == "silent for 1.5 s"
    ends.relay.restore()
    ends.swap(1000)


def test_a_transfer_that_outlasts_the_timeout_is_not_a_death(pair):
    """The relay makes this take at least twice the timeout."""
    pair(bytes_a_second=2e6, peer_timeout=2).swap(8_000_000)


def test_retries_never_back_off_past_a_second(pair, monkeypatch):
    """The dialler's pauses are recorded and skipped until they add up to a minute."""
    pauses, run = [], Dialler.run

    def hurried(dialler):
        wait = dialler._closed.wait
        dialler._closed.wait = lambda pause: pauses.append(pause) or wait(pause / 100)
        run(dialler)

    monkeypatch.setattr(Dialler, "run", hurried)
    ends = pair()
    ends.start("n1")
    eventually(lambda: sum(pauses) > 60, "a minute of retries")
    ends.swap(10)
    assert max(pauses) <= 1


def test_a_node_whose_own_work_hangs_withdraws(pair):
    ends = pair(peer_timeout=2, busy_timeout=2)
    waiting, _ = ends.groups()
    with pytest.raises(Regroup):
        swap(waiting, "y", np.zeros(4, np.uint8))
    assert "n1 has been busy for over 2 s" in ends.meshes["n1"].barred("n0")
    ends.swap(10)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"beta": "1.2"}, "beta differs: 1.3 at n0, 1.2"),
        ({"beta": "1.3", "shapes": {"w": "(3,)"}}, "model shape of w differs"),
        ({"beta": "1.3", "run": "older"}, "different runs"),
    ],
)
def test_the_handshake_refuses_a_peer_that_differs_and_both_learn_how(pair, other, words):
    ends = pair()
    ours, theirs = ends.start("n0", {"w": "(2,)"}, "newer", beta="1.3"), ends.start("n1", **other)
    assert words in eventually(lambda: theirs.mismatches.get("n0"), "the refusal")
    assert words in ours.mismatches["n1"]
    assert not ends.meshes["n0"].linked("n1")


def test_the_handshake_refuses_another_protocol(pair):
    hello = pb.Hello(protocol=handshake.PROTOCOL + 1, peer="n1")
    assert "protocol differs" in pair().start("n0").mismatch(hello)


def parcel(view, size, data=b""):
    return wire.parcel_frames(pb.Header(view=view, size=size), memoryview(data))


@pytest.mark.parametrize(
    ("frames", "fault"),
    [
        (lambda view: parcel(view, 4, b"1234") * 1500, "sent a flood of parcels"),
        (lambda view: [wire.HEARTBEAT] * 200_000, "sent a flood of frames"),
        (lambda view: parcel(view, 1 << 40), "announced 1,099,511,627,776 bytes"),
        (lambda view: parcel(view, 2, b"1234"), "sent more bytes than it announced"),
        (lambda view: [b"\xff\xff"], "sent a frame that is not protobuf"),
        (lambda view: [wire.report_frame([pb.Report(peer="n9")])], "reported links"),
    ],
)
def test_a_peer_that_breaks_the_protocol_is_dropped_and_named(pair, caplog, frames, fault):
    ends = pair()
    view = ends.groups()[0].view
    (sending,) = ends.meshes["n1"].connections()
    sending.link.send(frames(view))
    eventually(lambda: not ends.meshes["n0"].linked("n1"), "the drop")
    assert f"dropped n1: it {fault}" in caplog.text
    assert len(ends.meshes["n0"]._inboxes["n1"]) <= ends.meshes["n0"].inbox_limit
    eventually(lambda: "has dropped n1" in link_state(ends, "n1", "n0"), "the next refusal")


def test_the_standard_health_service_answers(pair, tmp_path):
    ends = pair()
    ends.start("n0")
    identity = Identity.load(tmp_path / "certs", "operator")
    with open_channel(identity, "n0", ends.relay.address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), 30)
    assert reply.status == reply.SERVING


def test_the_oldest_allowed_grpc_and_protobuf_exchange_with_the_installed_ones(devices):
    oldest = ROOT / ".venv" / "oldest"
    if not oldest.exists():
        pytest.skip("scripts/generate installs the oldest toolchain")
    old = {"PYTHONPATH": f"{oldest}{os.pathsep}{ROOT}"}
    probe = "import grpc, google.protobuf as p; print(grpc.__version__, p.__version__)"
    versions = subprocess.check_output([sys.executable, "-c", probe], env=os.environ | old).split()
    declared = (ROOT / "pyproject.toml").read_bytes()
    assert b"grpcio>=" + versions[0] in declared
    assert b"protobuf>=" + versions[1] in declared

    network = devices(ring(2, **problems.line(iterations=20)))
    network.start("n0", env=old)
    network.start("n1")
    assert network.wait() == [0, 0]
