"""Runs on slow links and slow devices, by a clock that charges what each test sets."""

import json

import pytest
import torch
from torch import nn

from dasgd_node.errors import InputError
from dasgd_node.node import pacing
from dasgd_node.node.pacing import Timed
from dasgd_node.optim.vectors import sketch
from dasgd_node.topology.reading import parse_topology
from tests.faults import QUICK, Network
from tests.harness import ROOT, metrics, ring, simulated, summary
from tests.node.test_checkpoints import interrupt, noisy, trace

SLOW_LINKS = (0, "weather", 0.05, 1 / 30_000)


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


def timed(document, out, *conditions):
    network = Network(document | {"network": QUICK}, out, conditions, Timed.LINKS).run()
    assert not network.errors
    assert len(network.models()) == 1
    return summary(out / "n0")


@pytest.fixture
def local_steps(monkeypatch):
    monkeypatch.setattr(pacing, "choose_pace", lambda *facts: (3, 8 if facts[-1] >= 8 else 1))


def test_a_slow_link_gets_fewer_bits_and_fewer_exchanges(tmp_path):
    ending = timed(digits(2, iterations=96), tmp_path, SLOW_LINKS)
    assert ending["pace"]["bits"] == 3
    assert ending["pace"]["local_steps"] > 1
    assert ending["test_accuracy"] > 0.93
    assert "3-bit values every" in events(tmp_path / "n1")[-1]["message"]


def test_low_traffic_reaches_the_same_score_on_a_thirtieth_of_the_bytes(tmp_path):
    document = digits(3, iterations=120)
    simulated(document, tmp_path / "usual")
    simulated(document | {"network": {"traffic": "Low"}}, tmp_path / "low")
    usual, low = (summary(tmp_path / name / "n1") for name in ("usual", "low"))
    assert low["bytes_sent"] < usual["bytes_sent"] / 30
    assert low["test_accuracy"] > usual["test_accuracy"] - 0.015
    assert len({(tmp_path / f"low/n{i}/model.safetensors").read_bytes() for i in range(3)}) == 1


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"privacy": {"epsilon": 3}, "training": {}}, "masks cannot be rounded"),
        ({"algorithm": "paper"}, "`paper` exchanges whole vectors"),
        ({"training": {"batch_size": "full"}}, "only on exact sums"),
    ],
)
def test_low_traffic_is_refused_where_it_could_save_nothing(keys, reason):
    with pytest.raises(InputError, match=reason):
        parse_topology(digits(3) | keys | {"network": {"traffic": "low"}}, ROOT)


@pytest.mark.parametrize("choice", [{"algorithm": "paper"}, {"pace": "fixed"}], ids=str)
def test_paper_and_a_fixed_pace_give_the_same_model_on_any_link(tmp_path, choice):
    timed(digits(2, iterations=12, **choice), tmp_path, SLOW_LINKS)
    simulated(digits(2, iterations=12, **choice), tmp_path / "memory")
    model = "n0/model.safetensors"
    assert (tmp_path / model).read_bytes() == (tmp_path / "memory" / model).read_bytes()


def test_only_the_slow_device_takes_smaller_batches(tmp_path):
    timed(digits(3, iterations=40, batch_size=32), tmp_path, (0, "slow", "n0", 0.004))
    slow, *others = (summary(tmp_path / f"n{index}") for index in range(3))
    assert slow["pace"]["batch_size"] in (7, 8)
    assert [other["pace"]["batch_size"] for other in others] == [32, 32]
    assert slow["test_accuracy"] > 0.9
    # Its interim scores are of fewer samples, and still count as a third of the network's.
    rows = [metrics(tmp_path / f"n{index}")[-1] for index in range(3)]
    mean = sum(row["local_test_loss"] for row in rows) / 3
    assert rows[0]["test_loss"] == pytest.approx(mean, rel=0.03)


@pytest.mark.parametrize(("partition", "local"), [("paper", True), ("by-class", False)])
@pytest.mark.usefixtures("local_steps")
def test_local_steps_are_given_up_where_each_peer_fits_its_own_classes(tmp_path, partition, local):
    assert simulated(digits(5, partition, iterations=120), tmp_path)["test_accuracy"] > 0.95
    assert summary(tmp_path / "n0")["pace"]["local_steps"] == (8 if local else 1)
    rows = metrics(tmp_path / "n0")
    assert (len({row["bytes_sent"] for row in rows}) < len(rows) / 3) == local


@pytest.mark.usefixtures("local_steps")
def test_a_run_with_local_steps_resumes_bit_for_bit(tmp_path):
    document = digits(3, iterations=60)
    simulated(document, tmp_path / "unbroken")
    interrupt(document, tmp_path / "broken", 27)
    simulated(document, tmp_path / "broken")
    assert summary(tmp_path / "broken/n2")["pace"]["local_steps"] == 8
    assert trace(tmp_path / "broken/n2") == trace(tmp_path / "unbroken/n2")


@pytest.mark.parametrize("frames", [30, 100])
def test_a_run_with_local_steps_outlives_a_kill_and_a_return(tmp_path, frames):
    faults = [(0, "until", "local steps"), (frames, "kill", "n1"), (100, "start", "n1")]
    ending = timed(digits(4, iterations=400), tmp_path, SLOW_LINKS, *faults)
    assert ending["missing"] == []
    assert ending["pace"]["local_steps"] >= 8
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


@pytest.mark.parametrize("shape", [(30, 1), (7, 100), (127, 1021), (512, 512)])
@pytest.mark.parametrize(("width", "error"), [(17, 0.5), (1021, 0.1)])
def test_a_sketch_is_linear_and_keeps_the_length_even_at_rank_one(shape, width, error):
    torch.manual_seed(0)
    a, b = torch.outer(*map(torch.randn, shape)).flatten(), torch.randn(shape).flatten()
    assert torch.allclose(sketch(a - b, width), sketch(a, width) - sketch(b, width), atol=1e-3)
    assert float(sketch(a, width).norm()) == pytest.approx(float(a.norm()), rel=error)
