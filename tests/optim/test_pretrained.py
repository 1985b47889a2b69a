"""The stepsize of a model that begins pretrained."""

import math
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from dasgd_node.data.catalogue import given_source
from dasgd_node.errors import InputError, Interrupted
from dasgd_node.node import pacing
from dasgd_node.objective.features import last_layer_input
from dasgd_node.objective.task import Given
from dasgd_node.optim import auto, pretrained
from dasgd_node.optim.pretrained import DRIFT, LEAST_STEPSIZE, drift_squares, stepsize_limit
from dasgd_node.topology.agreement import run_settings
from dasgd_node.topology.reading import parse_topology
from tests.harness import ROOT, metrics, ring, simulated, summary

WIDTH = 32


def delicate(structured=True):
    """Small weights before a normalisation, so that a usual step replaces them."""
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(WIDTH, WIDTH, bias=False),
        nn.LayerNorm(WIDTH, eps=1e-12, elementwise_affine=False),
        nn.Linear(WIDTH, 2),
    )
    structure = structured * torch.randn(WIDTH, 1) * torch.randn(WIDTH)
    model[0].weight.data = 3e-4 * (torch.randn(WIDTH, WIDTH) + structure)
    return model


def given(build=delicate):
    def of(index):
        inputs = torch.randn(200, WIDTH, generator=torch.Generator().manual_seed(index))
        return Given(build(), given_source(TensorDataset(inputs, (inputs[:, 0] > 0).long())))

    return of


def run(**sections):
    return ring(3, **{"training": {"iterations": 60, "batch_size": 16}} | sections)


def stepsizes(folder):
    return [row["stepsize"] for row in metrics(folder)]


def models(out):
    return {path.read_bytes() for path in out.rglob("model.safetensors")}


@pytest.mark.parametrize(
    ("drift", "factor"), [(DRIFT, 1), (DRIFT / 4, 2), (DRIFT * 2.25, 2 / 3), (DRIFT * 10, 0.1)]
)
def test_the_limit_leads_to_the_drift_that_is_wanted(drift, factor):
    assert stepsize_limit(1e-3, 7 * drift**2, 7) == pytest.approx(1e-3 * factor)


def test_the_limit_where_nothing_moves_nothing_is_seen_or_everything_jumps():
    assert stepsize_limit(1e-3, 0, 1) == math.inf
    assert stepsize_limit(1e-3, *drift_squares([], []).tolist()) == 1e-3
    assert stepsize_limit(LEAST_STEPSIZE, 1, 1) == LEAST_STEPSIZE


def test_drift_is_relative_to_the_spread_and_a_lone_row_has_one_too():
    h = torch.tensor([[99.0, 7.0], [101.0, 9.0]])
    assert drift_squares([h], [h + 0.5]).tolist() == [0.25, 2]
    assert drift_squares([torch.full((1, 2), 4.0)], [torch.full((1, 2), 5.0)]).tolist() == [1, 4]


def test_the_last_layers_input_is_seen_past_checkpointing_and_heads_on_other_rows():
    body, last, boxes = nn.Conv1d(2, 3, 1), nn.Conv1d(3, 4, 1), nn.Linear(4, 1)
    inputs = torch.randn(5, 2, 7)
    with last_layer_input(nn.ModuleList([body, last, boxes])) as seen:
        hidden = checkpoint(lambda x: body(x).tanh(), inputs, use_reentrant=False)
        boxes(last(hidden).mT.flatten(0, 1)).sum().backward()
    assert torch.equal(seen[0], hidden.mT.flatten(0, 1))
    assert not last._forward_pre_hooks


def test_a_pretrained_model_moves_by_the_drift_and_all_members_decide_alike(tmp_path, monkeypatch):
    drifts = []

    def noting(eta, moved, spread):
        drifts.append(math.sqrt(moved / spread))
        return stepsize_limit(eta, moved, spread)

    monkeypatch.setattr(pretrained, "stepsize_limit", noting)
    assert simulated(run(), tmp_path, given())["test_accuracy"] > 0.85
    taken = stepsizes(tmp_path / "n0")
    assert taken == stepsizes(tmp_path / "n1") == stepsizes(tmp_path / "n2")
    assert taken[0] == pytest.approx(1e-4)
    assert max(taken) < auto.CEILING / 2
    assert torch.tensor(drifts[-45:]).median() == pytest.approx(DRIFT, rel=0.2)


def test_a_fresh_model_is_not_watched(tmp_path, monkeypatch):
    monkeypatch.delattr(pretrained, "drift_squares")
    simulated(run(), tmp_path, given(lambda: delicate(structured=False)))
    assert stepsizes(tmp_path / "n0")[0] == 1e-3


@pytest.mark.parametrize("adapter", [True, False])
def test_a_frozen_pretrained_model_is_watched_only_under_more_than_a_head(
    tmp_path, monkeypatch, adapter
):
    watched = []
    monkeypatch.setattr(pretrained, "stepsize_limit", lambda eta, *_: watched.append(eta) or eta)

    def build():
        model = delicate()
        model[0].requires_grad_(False)
        return model.insert(1, nn.Linear(WIDTH, WIDTH)) if adapter else model

    simulated(run(training={"iterations": 4}), tmp_path, given(build))
    assert stepsizes(tmp_path / "n0")[0] == 1e-3
    assert bool(watched) == adapter


@pytest.fixture(params=[1, 8], ids=["in step", "local steps"])
def either_pace(request, monkeypatch):
    monkeypatch.setattr(pacing, "choose_pace", lambda *facts: (32, request.param))


def test_a_resumed_run_equals_an_unbroken_one(tmp_path, either_pace):
    simulated(run(), tmp_path / "unbroken", given())
    leaving = threading.Event()
    with pytest.raises(Interrupted):
        leave = lambda row: row["iteration"] < 10 or leaving.set()  # noqa: E731
        simulated(run(), tmp_path / "resumed", given(), leave, leaving)
    simulated(run(), tmp_path / "resumed", given())
    assert len(models(tmp_path)) == 1
    assert max(stepsizes(tmp_path / "resumed" / "n0")) < auto.CEILING / 2


@pytest.mark.parametrize("at", [20, 40], ids=["adapting", "settling"])
def test_backing_off_goes_under_the_stepsize_that_failed(tmp_path, monkeypatch, either_pace, at):
    step = auto.Auto.step

    def kicked(method, state, it):
        it.gradient(state.x * (math.nan if it.number == at else 1))
        return step(method, state, it)

    monkeypatch.setattr(auto.Auto, "step", kicked)
    simulated(run(), tmp_path, given())
    assert summary(tmp_path / "n0")["backoffs"] == 1
    assert len(models(tmp_path)) == 1
    failed = max(max(stepsizes(tmp_path / peer)[: at + 10]) for peer in ("n0", "n1", "n2"))
    assert 0 < max(stepsizes(tmp_path / "n0")[at + 10 :]) <= failed / 4


def test_a_private_runs_noise_leaves_pretrained_weights_whole_and_the_head_free(tmp_path):
    def build():
        model = delicate()
        model[0].weight.data *= 100
        return model

    simulated(run(training={}, privacy={"epsilon": 3}), tmp_path, given(build))
    saved, start = load_file(tmp_path / "n0" / "model.safetensors"), build().state_dict()
    moved = {name: (saved[name] - start[name]).norm() / start[name].norm() for name in start}
    assert 0.01 < moved["0.weight"] < 0.15
    assert moved["2.weight"] > 0.5


def test_privacy_does_not_brake_fresh_matrices():
    tensors = [p.detach() for p in delicate(structured=False).parameters()]
    assert pretrained.private_reaches(tensors, hidden=1) == [math.inf] * 3


@pytest.mark.parametrize(
    "sections",
    [{}, {"training": {"iterations": 30, "batch_size": "full"}}, {"privacy": {"epsilon": 3}}],
    ids=["minibatches", "full batch", "private"],
)
def test_no_step_is_longer_than_max_stepsize(tmp_path, sections):
    document = run(algorithm={"max_stepsize": 2e-4}, training={"iterations": 20}) | sections
    simulated(document, tmp_path, given(lambda: nn.Linear(WIDTH, 2)))
    assert max(stepsizes(tmp_path / "n0")) == 2e-4


def test_max_stepsize_is_no_setting_of_a_run_until_it_is_given():
    unset, chosen = (parse_topology(ring(algorithm=a), ROOT) for a in ({}, {"max_stepsize": 0.1}))
    assert "max_stepsize" not in unset.algorithm.model_dump()
    assert run_settings(chosen) == run_settings(unset) | {"algorithm.max_stepsize": "0.1"}


@pytest.mark.parametrize(
    ("algorithm", "message"),
    [
        ({"name": "paper", "max_stepsize": 0.1}, "`paper` does not use max_stepsize"),
        ({"max_stepsize": 1e-12}, "must be above tau"),
    ],
)
def test_a_max_stepsize_that_cannot_work_is_refused(algorithm, message):
    with pytest.raises(InputError, match=message):
        parse_topology(ring(algorithm=algorithm), ROOT)
