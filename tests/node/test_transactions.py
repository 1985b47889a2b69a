"""Members commit an iteration whole or not at all, and end with one model."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from dasgd_node.collectives.trees import all_gather
from dasgd_node.data.catalogue import given_source
from dasgd_node.errors import DasgdError
from dasgd_node.node import trainer
from dasgd_node.node.life import Node
from dasgd_node.node.pacing import Timed
from dasgd_node.objective.task import Given
from dasgd_node.optim import direction
from dasgd_node.optim.stopping import Progress
from dasgd_node.privacy.gate import Fact
from dasgd_node.transport.group import Group
from tests import problems
from tests.faults import QUICK, Network
from tests.harness import ROOT, metrics, ring, simulated, summary
from tests.node.test_checkpoints import interrupt
from tests.schedules import require_one_model


def blobs(count=3, **network):
    return ring(count, network=QUICK | network, **problems.blobs(iterations=100))


@pytest.mark.parametrize("frames", range(0, 24, 2))
def test_a_link_that_drops_at_any_point_of_a_stop_leaves_all_settled(tmp_path, frames):
    # The stop is heard in the iteration that ends with the pacer's first exchange.
    events = [(0, "stop", "n0"), (0, "until", "training"), (frames, "cut", "n0", "n1")]
    network = Network(blobs(), tmp_path, events, Timed.LINKS).run()
    require_one_model(network)
    assert {summary(tmp_path / peer)["stop_reason"] for peer in network.nodes} == {"stopped"}


def test_peers_whose_states_differ_at_one_commit_notice_and_one_copies_the_other(tmp_path):
    class Tampering(Network):
        def tamper(self):
            replica = self.nodes["n1"].replica
            settling = Progress(replica.state.progress.iteration, 5, 40, reason="stopped")
            replica.state = replace(replica.state, progress=settling)

    interrupt(blobs(), tmp_path, 9)
    network = Tampering(blobs(), tmp_path)
    plug = network.plug
    network.plug = lambda mesh: (mesh.me == "n1" and network.tamper(), plug(mesh))
    require_one_model(network.run())
    assert len({summary(tmp_path / peer)["iterations"] for peer in network.nodes}) == 1


@pytest.mark.parametrize("times", [1, 10**9], ids=["once", "always"])
def test_a_call_out_of_order_bans_nobody(tmp_path, monkeypatch, times):
    iterate, calls = trainer.Trainer._iterate, iter(range(10**9))

    def wayward(self, state):
        if self._group.me == "n1" and state.progress.iteration == 7 and next(calls) < times:
            all_gather(self._group, "stray", 0, int)
        return iterate(self, state)

    monkeypatch.setattr(trainer.Trainer, "_iterate", wayward)
    network = Network(blobs(2, rejoin_timeout=0.2), tmp_path).run()
    assert not network.bans
    if times == 1:
        require_one_model(network)
    else:
        assert type(network.errors["n0"]) is DasgdError
        assert "n1 sent 'stray' where 'gradients' was due" in str(network.errors["n0"])


def test_a_peer_killed_just_before_saving_hands_on_the_model_that_another_saved(tmp_path):
    early = [(0, "until", "training"), (50, "kill", "n2")]
    Network(blobs(), tmp_path, [*early, (0, "until", "n1 is saving"), (0, "kill", "n1")]).run()
    Network(blobs(), tmp_path, [(0, "kill", "n0")]).run()
    assert not Network(blobs(linger=60), tmp_path).run().errors
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    assert not list(tmp_path.glob("*/replaced-model.safetensors"))


def test_two_parts_that_both_finished_agree_on_one_model_and_keep_the_other(tmp_path, caplog):
    split = [(0, "until", "training"), (50, "cut", "n0", "n1")]
    apart = Network(blobs(2, quorum=1), tmp_path, split).run().models()
    assert len(apart) == 2
    network = Network(blobs(2, quorum=1, linger=60), tmp_path).run()
    require_one_model(network)
    (replaced,) = tmp_path.glob("*/replaced-model.safetensors")
    assert {replaced.read_bytes(), *network.models()} == apart
    assert "the run was finished twice; taking the model of" in caplog.text


def test_the_others_linger_for_a_peer_that_was_killed_while_saving(tmp_path):
    events = [(0, "until", "n2 is saving"), (0, "kill", "n2"), (10**9, "start", "n2")]
    require_one_model(Network(blobs(linger=60, rejoin_timeout=5), tmp_path, events).run())


def test_peers_with_and_without_bfloat16_hold_the_same_x_after_every_exchange(tmp_path):
    held, nodes = {}, {}

    class Noted(Node):
        def _build(self, spec):
            learner = self._task.learner(spec)
            learner.model.bfloat16 = self._mesh.me in ("n0", "n3")
            nodes[self._mesh.me] = self
            return super()._build(spec)

    def note(row):
        x = nodes[row["peer"]].replica.state.iterate.x
        held.setdefault(row["iteration"], set()).add(x.numpy().tobytes())

    def given(_):
        layers = nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 250), nn.ReLU(), nn.Linear(250, 10)
        return Given(nn.Sequential(nn.Flatten(), *layers))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dasgd_node.launch.simulation.Node", Noted)
        simulated(ring(4, training={"iterations": 20}), tmp_path, given, note)
    precisions = [summary(tmp_path / f"n{index}")["precision"] for index in range(4)]
    assert precisions == ["bfloat16", "float32", "float32", "bfloat16"]
    assert [len(versions) for versions in held.values()] == [1] * 21
    assert len(set.union(*held.values())) == 21


@pytest.mark.parametrize(
    ("count", "width"),
    [(5, 300), (16, 300), (48, 24), pytest.param(256, 24, marks=pytest.mark.long)],
)
def test_no_peer_sends_over_two_and_a_half_model_copies_in_any_iteration(tmp_path, count, width):
    def given(index):
        layers = nn.Linear(100, width), nn.Linear(width, width + 1), nn.Linear(width + 1, 2)
        rows = torch.randn(20, 100), torch.arange(20) % 2
        return Given(nn.Sequential(*layers), given_source(rows))

    training = {"iterations": 4, "batch_size": 4, "precision": "full"}
    simulated(ring(count, training=training, algorithm={"settle": False}), tmp_path, given)
    copy = 4 * sum(parameter.numel() for parameter in given(0).model.parameters())
    for index in range(count):
        sent = torch.tensor([row["bytes_sent"] for row in metrics(tmp_path / f"n{index}")])
        assert 0.9 < sent.diff().max() / copy < 2.5


def test_only_one_peer_orthogonalises_each_matrix(tmp_path, monkeypatch):
    shapes = []

    def given(_):
        layers = nn.Linear(64, 200), nn.Linear(200, 300), nn.Linear(300, 10)
        return Given(nn.Sequential(nn.Flatten(), *layers))

    monkeypatch.setattr(
        direction, "scale_by_orthogonalising", lambda u, s, p: shapes.append(s) or u
    )
    simulated(ring(training={"iterations": 6}), tmp_path, given)
    # Line 1 makes a direction too.
    assert sorted(shapes) == [(200, 64)] * 7 + [(300, 200)] * 7


def test_all_that_crosses_a_link_is_a_fact_of_the_gate_or_holds_no_data(tmp_path, monkeypatch):
    tags, send = set(), Group.send
    monkeypatch.setattr(Group, "send", lambda *call: tags.add(call[2]) or send(*call))
    for name in ("auto", "paper"):
        document = blobs(checkpoint_every=1e-9) | {"algorithm": name}
        Network(document, tmp_path / name, [(0, "weather", 1, 0)], Timed.LINKS).run()
    facts = {fact.name.lower() for fact in Fact}
    meeting = {"progress", "model", "code", "plan"}
    assert tags - facts == {*meeting, "timed", "padding", "leaving", "saved"}
    listed = (ROOT / "docs" / "privacy.md").read_text()
    assert [fact for fact in facts if f"| `{fact}` |" not in listed] == []
