"""Kills and cuts at exact points, over the in-memory transport."""

import pytest

from dasgd_node.errors import NetworkError
from dasgd_node.node.life import Node
from tests import problems
from tests.faults import QUICK, LineNetwork
from tests.harness import ring, simulated, summary
from tests.schedules import play_default, play_full_batch

# Past the start, which needs every peer.
UNDER_WAY = 600


def line_ring(algorithm="auto", **network):
    return ring(network=QUICK | network, **problems.line(algorithm))


@pytest.mark.parametrize("seed", range(6))
def test_a_random_schedule_ends_at_the_optimum_with_the_tracker_sum_intact(tmp_path, seed):
    assert play_full_batch(seed, tmp_path).frames


@pytest.mark.parametrize("seed", range(12))
def test_a_random_schedule_of_the_default_method_ends_with_one_model(tmp_path, seed):
    assert play_default(seed, tmp_path).frames


# An iteration of `paper` on this ring is 40 frames: two rounds of x, then two of y.
@pytest.mark.parametrize(
    "phase", [pytest.param(p, marks=[pytest.mark.long] * (p % 8 > 0)) for p in range(0, 40, 4)]
)
def test_a_kill_at_any_phase_leaves_the_survivors_at_their_own_optimum(tmp_path, phase):
    victim = f"n{phase // 4 % 5}"
    network = LineNetwork(line_ring("paper"), tmp_path, [(UNDER_WAY + phase, "kill", victim)]).run()
    assert not network.errors
    assert max(network.tracker_gaps) < 1e-9
    for peer in set(network.topology.ids) - {victim}:
        assert summary(tmp_path / peer)["missing"] == [victim]
        assert network.distance_to_optimum(peer) < 1e-6


@pytest.mark.parametrize("wiped", [False, True], ids=["with its checkpoint", "with an empty disk"])
def test_a_node_that_returns_catches_up_and_counts_again(tmp_path, wiped):
    events = [(UNDER_WAY, "kill", "n2"), (300, "start", "n2", wiped)]
    network = LineNetwork(line_ring(), tmp_path, events).run()
    told = summary(tmp_path / "n2")
    assert told["missing"] == []
    assert network.distance_to_optimum("n2") < 1e-6
    counted = {peer: part["iterations"] for peer, part in told["took_part"].items()}
    assert 0 < counted["n2"] < counted["n0"] == told["iterations"]


def test_training_goes_on_while_a_link_is_down_and_when_it_returns(tmp_path):
    events = [(UNDER_WAY, "cut", "n0", "n1"), (1500, "heal", "n0", "n1")]
    network = LineNetwork(line_ring({"name": "paper", "mixing_rounds": 1}), tmp_path, events).run()
    told = summary(tmp_path / "n0")
    assert {part["iterations"] for part in told["took_part"].values()} == {told["iterations"]}
    assert len(network.tracker_gaps) >= told["iterations"] - 2
    assert max(network.tracker_gaps) < 1e-9
    assert network.distance_to_optimum("n0") < 1e-6


SPLIT = [(UNDER_WAY, "cut", "n1", "n2"), (0, "cut", "n4", "n0")]


def test_in_a_split_the_larger_part_finishes_and_the_smaller_saves_and_fails(tmp_path):
    network = LineNetwork(line_ring(rejoin_timeout=0.5), tmp_path, SPLIT).run()
    assert summary(tmp_path / "n3")["missing"] == ["n0", "n1"]
    assert network.distance_to_optimum("n3") < 1e-6
    assert set(network.errors) == {"n0", "n1"}
    for peer, error in network.errors.items():
        assert isinstance(error, NetworkError)
        assert "n3" in str(error)
        assert summary(tmp_path / peer)["stop_reason"] == "no_quorum"
        assert (tmp_path / peer / "checkpoint.safetensors").exists()
        assert not (tmp_path / peer / "model.safetensors").exists()

    # Starting everyone again hands the finished model to the two that lack it.
    assert not LineNetwork(line_ring(linger=60), tmp_path).run().errors
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    assert summary(tmp_path / "n0")["missing"] == ["n0", "n1"]


def test_a_smaller_part_merges_when_the_link_returns(tmp_path):
    network = LineNetwork(line_ring(), tmp_path, [*SPLIT, (200, "heal", "n1", "n2")]).run()
    assert summary(tmp_path / "n0")["missing"] == []
    assert network.distance_to_optimum("n0") < 1e-6


def test_the_quorum_can_be_set(tmp_path):
    network = LineNetwork(line_ring(quorum=5, rejoin_timeout=0.3), tmp_path, SPLIT).run()
    assert len(network.errors) == 5

    # With two devices gone for good, a lower quorum resumes the same run.
    network = LineNetwork(
        line_ring(quorum=3), tmp_path, [(0, "kill", "n0"), (0, "kill", "n1")]
    ).run()
    assert network.distance_to_optimum("n3") < 1e-6
    assert summary(tmp_path / "n3")["took_part"]["n0"]["iterations"] > 0


def test_a_stop_request_after_some_nodes_have_stopped_ends_the_run_for_all(tmp_path):
    nodes = []

    def hurry_once_one_has_stopped(row):
        if row["stepsize"] == 0:
            nodes[0].hurry()

    class Noted(Node):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            nodes.append(self)

    data = {"name": "digits", "partition": "dirichlet"}
    document = ring(data=data, algorithm="paper", training={"batch_size": "full", "l2": 0.01})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dasgd_node.launch.simulation.Node", Noted)
        simulated(document, tmp_path, on_metrics=hurry_once_one_has_stopped)
    told = [summary(tmp_path / f"n{index}") for index in range(5)]
    assert {node["stop_reason"] for node in told} == {"converged", "stopped"}
    assert len({node["iterations"] for node in told}) == 1


def test_a_power_cut_of_all_nodes_at_different_iterations_resumes(tmp_path):
    ids = [f"n{index}" for index in range(5)]
    cuts = [(UNDER_WAY, "kill", "n0"), (300, "kill", "n1"), *((200, "kill", p) for p in ids[2:])]
    LineNetwork(line_ring(checkpoint_every=1e-9), tmp_path, cuts).run()
    saved = {(tmp_path / peer / "metrics.jsonl").read_text().count("\n") for peer in ids}
    assert len(saved) >= 3

    network = LineNetwork(line_ring(peer_timeout=5), tmp_path).run()
    counted = summary(tmp_path / "n0")["took_part"]
    assert counted["n0"]["iterations"] < counted["n1"]["iterations"] < counted["n4"]["iterations"]
    assert summary(tmp_path / "n0")["missing"] == []
    assert network.distance_to_optimum("n0") < 1e-6
