"""Whole runs under `privacy: {epsilon: ...}`."""

import json
import shutil

import numpy as np
import pytest
import torch

import dasgd_node
from dasgd_node.errors import InputError, StorageError
from dasgd_node.node.life import Node
from dasgd_node.privacy import masks, private_gate
from dasgd_node.privacy.gate import Fact
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.group import Group
from tests import problems
from tests.faults import QUICK, Network
from tests.harness import ROOT, metrics, over_grpc, ring, simulated, summary
from tests.node.test_checkpoints import interrupt
from tests.schedules import play_private, require_one_model

PRIVATE = {"privacy": {"epsilon": 3}}


def blobs(count=3, **training):
    sections = problems.blobs(**{"batch_size": None, "iterations": 30} | training)
    return ring(count, network=QUICK, **sections, **PRIVATE)


def spending(folder):
    return json.loads((folder / "budget.json").read_text())["spending"]


def steps(folder):
    return spending(folder)["training"][0]["count"]


def test_a_default_run_over_grpc_learns_and_spends_its_budget_and_no_more(tmp_path):
    over_grpc(blobs(iterations=None) | {"network": {}}, tmp_path)
    ended = summary(tmp_path / "n1")
    assert 2.9 < ended["epsilon"] <= 3
    assert (ended["delta"], ended["stop_reason"]) == (1e-5, "budget")
    assert steps(tmp_path / "n1") == ended["iterations"] == ended["stopped_at"]
    assert np.mean([summary(tmp_path / f"n{i}")["local_test_accuracy"] for i in range(3)]) > 0.8
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
    shown = [row["epsilon"] for row in metrics(tmp_path / "n1")]
    assert shown == sorted(shown)
    assert shown[-1] == pytest.approx(ended["epsilon"])


def test_two_runs_with_one_seed_differ_and_add_to_the_tally(tmp_path):
    for name in ("first", "second"):
        simulated(blobs(), tmp_path / name)
    first, second = (summary(tmp_path / name / "n0") for name in ("first", "second"))
    assert len({path.read_bytes() for path in tmp_path.glob("*/n0/model.safetensors")}) == 2
    assert first["tally"] == {"epsilon": first["epsilon"], "runs": 1}
    assert second["tally"]["runs"] == 2
    assert 2**0.5 * second["epsilon"] < second["tally"]["epsilon"] < 2 * second["epsilon"]


def test_only_public_facts_and_noisy_sums_leave_and_no_status_has_a_loss(tmp_path, monkeypatch):
    tags, send, statuses, report = set(), Group.send, [], Node._report
    monkeypatch.setattr(Group, "send", lambda *call: tags.add(call[2]) or send(*call))
    monkeypatch.setattr(
        Node, "_report", lambda n, row: (report(n, row), statuses.append(n.status()))
    )
    simulated(blobs(), tmp_path)
    told = {tag for tag in tags if tag.upper() in Fact.__members__}
    assert told == {"settings", "sizes", "state", "gradients", "scores"}
    assert not any(status.HasField("loss") or status.scores for status in statuses)
    assert not any("test_loss" in row for row in metrics(tmp_path / "n0"))


def test_a_word_that_one_person_holds_is_in_no_other_sites_folder(tmp_path):
    random = np.random.default_rng(0)
    for site in range(3):
        lines = ["patient,diagnosis,dose,outcome"]
        for person in range(300):
            kind = random.choice(["flu", "cold"])
            outcome = "yes" if kind == "flu" else "no"
            row = f"P{site}-{person:04},{kind},{random.normal():.3f},{outcome}"
            lines += [row] * 2
        # Many rows of one person, in an input and in the target.
        lines += [f"P0-9999,zebrapox,0.{n},quaggaitis" for n in range(40)] * (site == 0)
        (tmp_path / f"{site}.csv").write_text("\n".join(lines))
    peers = [{"id": f"n{site}", "data": {"path": f"{site}.csv"}} for site in range(3)]
    data = {"name": "csv", "target": "outcome"}
    document = ring(peers=peers, data=data, privacy={"epsilon": 8})
    simulated(document, tmp_path / "out", folder=tmp_path)
    for path in (tmp_path / "out").glob("n[12]/*.*"):
        assert not any(word in path.read_bytes() for word in (b"zebrapox", b"quagga", b"P0-"))
    rows = [{"diagnosis": kind, "dose": 0} for kind in ("flu", "cold")]
    assert dasgd_node.predict(tmp_path / "out" / "n1", rows) == ["yes", "no"]


def test_classes_too_small_to_be_named_are_learnt_and_each_site_keeps_its_own_words(tmp_path):
    names = ["a long name for the first class", "and one for the second class"]
    for site in range(3):
        rows = [f"{row % 2 * 10 + row / 100 + site / 7},{names[row % 2]}" for row in range(40)]
        (tmp_path / f"{site}.csv").write_text("\n".join(["size,kind", *rows]))
    files, out = sorted(tmp_path.glob("*.csv")), tmp_path / "out"
    dasgd_node.simulate("mlp", files, target="kind", out=out, privacy={"epsilon": 4})
    card = (out / "n0" / "model.json").read_text()
    assert not any(name in card for name in names)
    assert dasgd_node.predict(out / "n0", [{"size": 0.3}, {"size": 10.3}]) == names


def test_after_a_loss_the_rest_add_more_noise_and_no_mask_is_used_again(tmp_path, monkeypatch):
    keys, keystream, noises, masked_mean = [], masks._keystream, {}, private_gate.masked_mean
    monkeypatch.setattr(masks, "_keystream", lambda key, n: keys.append(key) or keystream(key, n))

    def noted(group, tag, pieces, *rest):
        if tag == "gradients":
            noises.setdefault(len(group.members), []).extend(p.values for p in pieces)
        masked_mean(group, tag, pieces, *rest)

    monkeypatch.setattr(private_gate, "masked_mean", noted)
    monkeypatch.setattr(
        "dasgd_node.objective.private.PrivateGradients.sum", lambda _, x, *rest: (0 * x, None)
    )
    events = [(0, "until", "training"), (60, "kill", "n3")]
    assert not Network(blobs(4, iterations=100), tmp_path, events).run().errors
    sigma = spending(tmp_path / "n0")["training"][0]["sigma"]
    for members in (4, 3):
        assert float(torch.cat(noises[members]).std()) == pytest.approx(
            sigma / (members - 1) ** 0.5, rel=0.03
        )
    # The two ends of a pair make each mask.
    assert max(np.unique(np.array(keys), return_counts=True)[1]) == 2


def test_steps_that_a_crash_of_all_peers_undid_stay_spent(tmp_path):
    document = blobs() | {"network": QUICK | {"checkpoint_every": 1e9}}
    crash = [(0, "until", "training"), (40, "kill", "n0"), (0, "kill", "n1"), (0, "kill", "n2")]
    Network(document, tmp_path, crash).run()
    spent = max(steps(tmp_path / f"n{index}") for index in range(3))
    assert 5 < spent < 25
    require_one_model(Network(document | {"network": {}}, tmp_path).run())
    assert [row["iteration"] for row in metrics(tmp_path / "n0")] == [*range(spent, 31)]
    assert steps(tmp_path / "n0") == 30


def test_a_peer_that_lost_its_folder_learns_what_was_spent_and_gives_no_scores(
    tmp_path, monkeypatch
):
    interrupt(blobs(), tmp_path, 10)
    shutil.rmtree(tmp_path / "n2")
    given, noisy_sum = {}, private_gate.PrivateGate._sum

    def noted(gate, fact, values, sigma):
        given[gate.me] = values.any()
        return noisy_sum(gate, fact, values, sigma)

    monkeypatch.setattr(private_gate.PrivateGate, "_sum", noted)
    simulated(blobs() | {"network": {}}, tmp_path)
    assert spending(tmp_path / "n2") == spending(tmp_path / "n0")
    assert summary(tmp_path / "n2")["tally"]["runs"] == 1
    assert given == {"n0": True, "n1": True, "n2": False}


def test_a_folder_restored_from_a_backup_cannot_spend_the_budget_again(tmp_path):
    interrupt(blobs(), tmp_path / "run", 5)
    shutil.copytree(tmp_path / "run", tmp_path / "backup")
    interrupt(blobs(), tmp_path / "run", 20)
    spent, ran = steps(tmp_path / "run" / "n0"), []
    simulated(blobs(), tmp_path / "backup", on_metrics=ran.append)
    assert ran[0]["iteration"] == spent + 1


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (lambda n: f"{n % 9},{n},{n % 2}", "'customer_id' may say whose row it is"),
        (lambda n: f"{n},2.{n:03},{n % 2}" if n != 7 else '7,"1,5",1', "may mean 2 or 2000"),
    ],
    ids=["who", "decimal mark"],
)
def test_no_guess_from_other_rows_decides_how_a_person_counts(tmp_path, row, message):
    (tmp_path / "rows.csv").write_text("\n".join(["customer_id,size,y", *map(row, range(180))]))
    document = ring(1, data={"name": "csv", "path": "rows.csv", "target": "y", "classes": [0, 1]})
    with pytest.raises(InputError, match=message):
        simulated(document | PRIVATE, tmp_path / "out", folder=tmp_path)


def test_deleting_the_checkpoints_does_not_renew_the_budget(tmp_path):
    simulated(blobs(), tmp_path)
    for path in tmp_path.glob("*/*.safetensors"):
        path.unlink()
    with pytest.raises(InputError, match="cannot afford to go on"):
        simulated(blobs(), tmp_path)


@pytest.mark.parametrize("privacy", ["trusted", {"epsilon": 8}])
def test_a_private_run_resumes_at_no_other_level(tmp_path, privacy):
    interrupt(blobs(), tmp_path, 3)
    with pytest.raises(StorageError, match=r"privacy\.\w+ differs"):
        simulated(blobs() | {"privacy": privacy}, tmp_path)


def test_a_damaged_record_of_spending_stops_the_run(tmp_path):
    interrupt(blobs(), tmp_path, 3)
    (tmp_path / "n1" / "budget.json").write_text("{")
    with pytest.raises(StorageError, match=r"budget\.json is damaged"):
        simulated(blobs(), tmp_path)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"algorithm": "paper"}, "`paper` shows neighbours each peer's own vectors"),
        ({"training": {"batch_size": 32}}, "training.batch_size: a private run plans its own"),
        ({"algorithm": {"initial_stepsize": 1}}, "algorithm.initial_stepsize: a private run"),
        ({"privacy": 3}, "neither `trusted` nor a budget"),
        ({"privacy": {"epsilon": 0}}, "privacy.epsilon: should be greater"),
        ({"privacy": {"epsilon:3": None}}, "write a space after the colon in 'epsilon:3'"),
        ({"privacy": {"epsilom": 3}}, "did you mean 'epsilon'"),
    ],
)
def test_what_cannot_be_private_is_refused_with_the_cause(sections, message):
    with pytest.raises(InputError, match=message):
        parse_topology(ring(**PRIVATE | sections), ROOT)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_schedule_of_faults_ends_with_one_model_within_the_budget(tmp_path, seed):
    assert play_private(seed, tmp_path).frames


class Lora(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.base = torch.nn.Linear(inputs, outputs).requires_grad_(False)
        self.down = torch.nn.Linear(inputs, 4, bias=False)
        self.up = torch.nn.Linear(4, outputs, bias=False)
        torch.nn.init.zeros_(self.up.weight)

    def forward(self, inputs):
        return self.base(inputs) + self.up(self.down(inputs))


def test_an_adapter_on_a_frozen_layer_learns_and_leaves_that_layer_alone():
    torch.manual_seed(0)
    start, sites = Lora(8, 3), [problems.blobs_data(index, 3) for index in range(3)]
    model = dasgd_node.simulate(start, sites, privacy={"epsilon": 8})
    inputs, labels = problems.blobs_data(3, 3).tensors
    assert (model(inputs).argmax(1) == labels).float().mean() > 0.8
    assert torch.equal(model.base.weight, start.base.weight)


def test_a_torchvision_model_trains_with_groupnorm_in_place_of_batchnorm():
    sites = [(torch.randn(6, 3, 32, 32), torch.arange(6) % 2) for _ in range(2)]
    data = {"data": {"name": "given", "classes": [0, 1]}}
    model = dasgd_node.simulate("shufflenet_v2_x0_5", sites, topology=data, iterations=2, **PRIVATE)
    kinds = {type(layer) for layer in model.modules()}
    assert not any(issubclass(kind, torch.nn.BatchNorm2d) for kind in kinds)
    assert any(issubclass(kind, torch.nn.GroupNorm) for kind in kinds)


def test_a_regression_learns_in_its_own_units_with_no_bounds_given():
    torch.manual_seed(0)
    inputs = torch.randn(4, 1000, 3)
    prices = 3e5 + 5e4 * (inputs[..., 0] - inputs[..., 1])
    model = dasgd_node.simulate("linear", list(zip(inputs[:3], prices[:3], strict=True)), **PRIVATE)
    assert (model(inputs[3]).flatten() - prices[3]).square().mean().sqrt() < 0.2 * prices.std()


def test_a_loss_that_couples_rows_is_refused_with_the_choices():
    def cox(risk, days):
        return (risk.flatten()[days.argsort()].logcumsumexp(0) - risk.flatten()).mean()

    sites = [(torch.randn(300, 3), torch.rand(300)) for _ in range(2)]
    with pytest.raises(InputError, match=r"not the mean of its rows' losses.*privacy: trusted"):
        dasgd_node.simulate(torch.nn.Linear(3, 1), sites, loss=cox, **PRIVATE)
