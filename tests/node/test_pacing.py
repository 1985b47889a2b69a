"""Runs on slow links and slow devices."""

import copy
import json
import time
from contextlib import ExitStack, closing

import pytest
import torch
from torch import nn

from dasgd_node.algorithm.pace import Pace
from dasgd_node.node import pacing
from dasgd_node.node.disagreement import from_mean, sketch
from dasgd_node.objective.task import Given
from tests.faults import QUICK, Network
from tests.harness import free_ports, metrics, over_grpc, ring, simulated, summary
from tests.node.test_checkpoints import interrupt, noisy, trace
from tests.relay import Relay


def digits_model():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)
    )


def digits(count, partition="iid", algorithm="auto", **training):
    return ring(
        count,
        model={"factory": "tests.node.test_pacing:digits_model"},
        data={"name": "digits", "partition": partition},
        algorithm=algorithm,
        training={"batch_size": 16} | training,
    )


def events(folder):
    path = folder / "events.jsonl"
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def behind_relays(document, out, bytes_a_second, given=None):
    with ExitStack() as stack:
        for peer, port in zip(document["peers"], free_ports(len(document["peers"])), strict=True):
            relay = stack.enter_context(closing(Relay(port, bytes_a_second)))
            peer |= {"address": relay.address, "bind": f"127.0.0.1:{port}"}
        over_grpc(document, out, given)
    return summary(out / "n0")


@pytest.fixture
def local_steps(monkeypatch):
    monkeypatch.setattr(pacing, "choose_pace", lambda *facts: Pace(8, 8 if facts[-1] >= 8 else 1))


def test_a_slow_link_gets_fewer_bits_and_fewer_exchanges(tmp_path):
    ending = behind_relays(digits(2, iterations=96), tmp_path, 30_000)
    assert ending["pace"]["bits"] == 8
    assert ending["pace"]["local_steps"] > 1
    assert ending["test_accuracy"] > 0.93
    assert "8-bit values every" in events(tmp_path / "n1")[-1]["message"]


@pytest.mark.parametrize("choice", [{"algorithm": "paper"}, {"pace": "fixed"}], ids=str)
def test_paper_and_a_fixed_pace_give_the_same_model_on_any_link(tmp_path, choice):
    # Nodes that are threads would draw their first weights from one generator at the same time.
    start = digits_model()

    def given(_):
        return Given(copy.deepcopy(start))

    behind_relays(digits(2, iterations=3, **choice), tmp_path, 300_000, given)
    simulated(digits(2, iterations=3, **choice), tmp_path / "memory", given)
    model = "n0/model.safetensors"
    assert (tmp_path / model).read_bytes() == (tmp_path / "memory" / model).read_bytes()


def test_only_the_slow_device_takes_smaller_batches(tmp_path):
    def given(index):
        model, seconds = digits_model(), 0.004 if index else 0.02
        model.register_forward_pre_hook(lambda _, inputs: time.sleep(seconds * len(inputs[0]) / 8))
        return Given(model)

    over_grpc(digits(3, iterations=40, batch_size=32), tmp_path, given)
    slow, *others = (summary(tmp_path / f"n{index}") for index in range(3))
    assert slow["pace"]["batch_size"] <= 16
    assert [other["pace"]["batch_size"] for other in others] == [32, 32]
    assert slow["test_accuracy"] > 0.9
    # Its interim scores are of fewer samples, and still count as a third of the network's.
    rows = [metrics(tmp_path / f"n{index}")[-1] for index in range(3)]
    mean = sum(row["local_test_loss"] for row in rows) / 3
    assert rows[0]["test_loss"] == pytest.approx(mean, rel=0.03)


@pytest.mark.usefixtures("local_steps")
@pytest.mark.parametrize(("partition", "steps"), [("paper", 8), ("by-class", 1)])
def test_local_steps_are_given_up_where_each_peer_fits_its_own_classes(tmp_path, partition, steps):
    assert simulated(digits(5, partition, iterations=120), tmp_path)["test_accuracy"] > 0.95
    assert summary(tmp_path / "n0")["pace"]["local_steps"] == steps
    rows = metrics(tmp_path / "n0")
    assert (len({row["bytes_sent"] for row in rows}) < len(rows) / 3) == (steps > 1)


@pytest.mark.usefixtures("local_steps")
def test_a_run_with_local_steps_resumes_bit_for_bit(tmp_path):
    document = digits(3, iterations=60)
    simulated(document, tmp_path / "unbroken")
    interrupt(document, tmp_path / "broken", 27)
    simulated(document, tmp_path / "broken")
    assert summary(tmp_path / "broken/n2")["pace"]["local_steps"] == 8
    assert trace(tmp_path / "broken/n2") == trace(tmp_path / "unbroken/n2")


@pytest.mark.usefixtures("local_steps")
@pytest.mark.parametrize("frames", [300, 450])
def test_a_run_with_local_steps_outlives_a_kill_and_a_return(tmp_path, frames):
    faults = [(frames, "kill", "n1"), (200, "start", "n1")]
    network = Network(digits(4, iterations=200) | {"network": QUICK}, tmp_path, faults)
    network._check_trackers = lambda replica: None
    assert not network.run().errors
    assert len({path.read_bytes() for path in tmp_path.glob("n?/model.safetensors")}) == 1
    ending = summary(tmp_path / "n0")
    assert (ending["missing"], ending["pace"]["local_steps"]) == ([], 8)
    assert ending["test_accuracy"] > 0.95
    told = [(event["event"], event["peers"]) for event in events(tmp_path / "n0")]
    assert told.index(("lost", ["n1"])) < told.index(("joined", ["n1"]))


def test_the_metrics_show_disagreement_and_where_the_time_went(tmp_path):
    spread = {}
    for rounds in (1, 50):
        algorithm = {"name": "paper", "mixing_rounds": rounds}
        simulated(noisy(algorithm, count=5, iterations=10), out := tmp_path / str(rounds))
        last = metrics(out / "n0")[-1]
        spread[rounds] = last["disagreement"]
        assert 0 < last["gradient_seconds"] + last["waiting_seconds"] <= last["seconds"] + 0.01
    assert spread[50] < 1e-3 * spread[1]


def test_the_disagreement_is_the_distance_from_the_mean():
    torch.manual_seed(0)
    points = torch.randn(3000) + 0.01 * torch.randn(4, 3000)
    sketches = list(map(sketch, points))
    for point, own in zip(points, sketches, strict=True):
        true = float((point - points.mean(0)).norm())
        assert from_mean(own, sketches) == pytest.approx(true, rel=0.5)
