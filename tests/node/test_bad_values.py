"""Empty shards, values that are not finite, and peers that send what they should not."""

import time

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from dasgd_node.data.catalogue import given_source
from dasgd_node.errors import DivergedError, InputError, NetworkError
from dasgd_node.objective.task import Given
from dasgd_node.privacy.gate import Gate
from dasgd_node.transport.group import Group
from dasgd_node.transport.mesh import Mesh
from tests import problems
from tests.faults import QUICK, LineNetwork
from tests.harness import metrics, over_grpc, ring, simulated, summary


@pytest.fixture
def sent(monkeypatch):
    """Whether each vector that a node handed to its gate was finite."""
    finite, gossip, mean = [], Gate.gossip, Gate.mean

    def gossiped(gate, fact, plan, vector):
        finite.append(vector.isfinite().all())
        return gossip(gate, fact, plan, vector)

    def summed(gate, fact, pieces, bounds):
        finite.extend(piece.values.isfinite().all() for piece in pieces)
        return mean(gate, fact, pieces, bounds)

    monkeypatch.setattr(Gate, "gossip", gossiped)
    monkeypatch.setattr(Gate, "mean", summed)
    return finite


def only_n1(**objects):
    return lambda index: Given(**objects) if index == 1 else Given()


def test_an_empty_shard_names_its_node(tmp_path):
    empty = given_source(TensorDataset(torch.ones(0, 4), torch.ones(0)))
    with pytest.raises(InputError, match="n1: its data has no samples"):
        simulated(ring(3, **problems.line()), tmp_path, only_n1(source=empty))


@pytest.mark.parametrize("algorithm", ["auto", "paper"])
def test_a_nan_batch_names_node_and_sample_and_reaches_no_neighbour(tmp_path, sent, algorithm):
    rows = TensorDataset(torch.ones(5000, 4), torch.ones(5000))
    rows.tensors[0][4321, 2] = torch.nan
    document = ring(3, **problems.line(algorithm, batch_size=256, epochs=50, loss="bce"))
    with pytest.raises(InputError, match="n1: sample 4321 of its data holds NaN"):
        simulated(document, tmp_path, only_n1(source=given_source(rows)))
    assert all(sent)
    assert not list(tmp_path.glob("*/model.safetensors"))


def failing(when):
    """A loss that is NaN, with its gradient, on the calls that `when` picks."""
    calls = iter(range(10**9))

    def loss(output, target):
        error = torch.nn.functional.mse_loss(output.flatten(), target)
        return error * torch.nan if output.requires_grad and when(next(calls)) else error

    return loss


def with_loss(when):
    return lambda index: Given(loss=failing(when if index == 1 else lambda call: False))


def test_paper_ends_with_an_error_when_a_gradient_is_not_finite(tmp_path, sent):
    with pytest.raises(DivergedError, match="gradient at n1 was not finite"):
        simulated(ring(3, **problems.line("paper")), tmp_path, with_loss(lambda call: call == 9))
    assert len(sent) > 9
    assert all(sent)


def test_auto_backs_off_from_a_gradient_that_is_not_finite_and_recovers(tmp_path, sent):
    document = ring(3, **problems.line(batch_size=8, iterations=1500, l2=0))
    result = simulated(document, tmp_path / "hit", with_loss(lambda call: call == 100))
    clean = simulated(document, tmp_path / "clean", with_loss(lambda call: False))
    assert summary(tmp_path / "hit" / "n0")["backoffs"] == 1
    assert result["test_loss"] < 1.1 * clean["test_loss"]
    assert all(sent)


@pytest.mark.parametrize("call", range(74, 77))
def test_one_bad_gradient_at_the_very_end_does_not_lose_the_run(tmp_path, call):
    # Line 1 and 11 probes make call 76 the last iteration's.
    document = ring(3, **problems.line(batch_size=8, iterations=65, l2=0))
    simulated(document, tmp_path, with_loss(lambda number: number == call))
    losses = [row["loss"] for row in metrics(tmp_path / "n1")]
    assert None in losses[-6:]
    assert (tmp_path / "n1" / "model.safetensors").exists()


def test_auto_never_saves_a_run_that_keeps_diverging(tmp_path):
    document = ring(3, **problems.line(batch_size=8))
    with pytest.raises(DivergedError, match=r"diverged at iteration .* n1"):
        simulated(document, tmp_path, with_loss(lambda call: call > 30))
    assert not list(tmp_path.glob("*/model.safetensors"))
    assert summary(tmp_path / "n1")["stop_reason"] in ("diverged", "interrupted")


@pytest.mark.parametrize(
    ("algorithm", "spoil", "fault"),
    [
        ("paper", lambda data: np.full_like(data, 255), "sent values that are not finite"),
        ("paper", lambda data: data[:-8], "sent 32 bytes where 40 were due"),
        ("auto", lambda data: np.full_like(data, 127), "sent values that are not finite"),
        ("auto", lambda data: data[:-8], "sent 48 bytes where 56 were due"),
    ],
)
def test_a_peer_that_sends_bad_vectors_is_dropped_and_named(
    tmp_path, monkeypatch, caplog, algorithm, spoil, fault
):
    send, calls = Group.send, iter(range(10**9))

    def faulty(group, peers, tag, data):
        vector = group.me == "n2" and tag in ("x", "y", "gradients")
        return send(group, peers, tag, spoil(data) if vector and next(calls) > 30 else data)

    monkeypatch.setattr(Group, "send", faulty)
    document = ring(network=QUICK | {"rejoin_timeout": 0.5}, **problems.line(algorithm))
    network = LineNetwork(document, tmp_path).run()
    assert f"dropped n2: it {fault}" in caplog.text
    assert {peer: type(error) for peer, error in network.errors.items()} == {"n2": NetworkError}
    assert summary(tmp_path / "n0")["missing"] == ["n2"]
    assert network.distance_to_optimum("n0") < 1e-6


def test_a_slow_node_changes_nothing_and_its_inbox_stays_bounded(tmp_path, monkeypatch):
    depths, receive = [], Mesh.receive

    def watched(mesh, connection, raw):
        receive(mesh, connection, raw)
        depths.append(len(mesh._inboxes[connection.peer]))

    def given(index):
        model = problems.line_model()
        torch.nn.init.ones_(model.weight), torch.nn.init.ones_(model.bias)
        if index == 2:
            model.register_forward_hook(lambda *_: time.sleep(0.02))
        return Given(model)

    document = ring(**problems.line("paper", iterations=25))
    simulated(document, tmp_path / "one", given)
    monkeypatch.setattr(Mesh, "receive", watched)
    over_grpc(document, tmp_path, given)
    together, apart = (load_file(f / "n0/model.safetensors") for f in (tmp_path / "one", tmp_path))
    assert torch.equal(together["weight"], apart["weight"])
    assert 1 <= max(depths) <= 3


def test_nodes_with_other_settings_refuse_each_other_and_say_which(tmp_path):
    def given(index):
        return Given(torch.nn.Linear(4, 1, bias=index == 0))

    with pytest.raises(InputError, match=r"refused.*model shape of bias differs"):
        over_grpc(ring(2, **problems.line()), tmp_path, given)
