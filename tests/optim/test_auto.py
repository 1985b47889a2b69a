"""`auto`, with nothing tuned."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.data import TensorDataset

from dasgd_node.data.catalogue import given_source
from dasgd_node.node.trainer import Trainer
from dasgd_node.objective.task import Given
from dasgd_node.optim import auto
from dasgd_node.optim.direction import looks_trained, orthogonalised
from dasgd_node.optim.paper import next_stepsize
from dasgd_node.topology.settings import Algorithm
from tests import problems
from tests.harness import metrics, ring, simulated, summary


@given(st.integers(1, 40), st.integers(1, 40), st.floats(-12, 12), st.integers(0, 99))
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(
    rows, columns, size, seed
):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    values = torch.logspace(0, -1.5, len(right)) * 10**size
    levelled = left.mT @ orthogonalised((left * values @ right)[None])[0] @ right.mT
    assert ((levelled.diagonal() > 0.6) & (levelled.diagonal() < 1.25)).all()
    assert (levelled - levelled.diagonal().diag()).abs().max() < 0.05


@given(st.integers(1, 80), st.integers(1, 80), st.floats(0, 6), st.integers(0, 99))
def test_orthogonalising_in_bfloat16_is_stable_on_any_spectrum(rows, columns, decades, seed):
    torch.manual_seed(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns), full_matrices=False)
    matrix = (left * torch.logspace(0, -decades, len(right)) @ right)[None]
    coarse, fine = orthogonalised(matrix, torch.bfloat16).float(), orthogonalised(matrix)
    assert torch.linalg.svdvals(coarse).max() < 1.35
    assert (coarse * matrix).sum() > 0.8 * (fine * matrix).sum()


@given(st.integers(2, 200), st.integers(2, 200), st.integers(0, 99))
def test_fresh_weights_are_not_taken_for_trained_ones(rows, columns, seed):
    torch.manual_seed(seed)
    assert not looks_trained(nn.Linear(rows, columns).weight.detach()[None])


def test_weights_with_structure_are_taken_for_trained_ones():
    torch.manual_seed(0)
    assert looks_trained(torch.randn(1, 64, 99) + 0.5 * torch.randn(64, 1) * torch.randn(99))


@given(st.floats(0, 1e6))
def test_line_16_cuts_the_stepsize_once_the_ratio_passes_1_22(ratio):
    new = next_stepsize(1.0, ratio, Algorithm())
    assert 0 < new <= 1.3
    assert (new < 1) == (ratio > math.sqrt(1 + 0.49 * 0.99))


@pytest.mark.parametrize(("algorithm", "by_samples"), [("auto", True), ("paper", False)])
def test_auto_counts_samples_and_paper_counts_nodes(tmp_path, algorithm, by_samples):
    simulated(ring(**problems.line(algorithm)), tmp_path)
    saved = problems.line_vector(load_file(tmp_path / "n0" / "model.safetensors"))
    assert np.abs(saved - problems.line_optimum(range(5), by_samples)).max() < 1e-8
    assert np.abs(saved - problems.line_optimum(range(5), not by_samples)).max() > 1e-2


def test_the_sum_reaches_the_optimum_on_a_large_irregular_graph(tmp_path):
    document = ring(20, graph="random-regular", **problems.line())

    def given(index):
        return Given(problems.line_model(), given_source(problems.line_data(index % 5, 5)))

    simulated(document, tmp_path, given)
    saved = problems.line_vector(load_file(tmp_path / "n0" / "model.safetensors"))
    assert np.abs(saved - problems.line_optimum(range(5))).max() < 1e-6


def test_probing_is_sparse_and_ends_with_settling(tmp_path):
    calls = []

    def given(index):
        model = problems.line_model()
        model.register_forward_hook(lambda layer, *_: calls.append(layer.training) or None)
        return Given(model)

    simulated(ring(1, **problems.line(batch_size=8, iterations=240)), tmp_path, given)
    # Nine raise the stepsize to its ceiling, where it stays until the run settles.
    probes = 9 + 120 // 16
    # Line 1 and the final score take one gradient each.
    assert sum(calls) == 240 + probes + 2
    assert summary(tmp_path / "n0")["stop_reason"] == "budget"
    assert metrics(tmp_path / "n0")[-1]["stepsize"] < 1e-9


def test_two_classes_a_node_cost_batchnorm_nothing_much(tmp_path):
    document = ring(model="cnn", data={"name": "digits", "partition": "by-class"})
    assert simulated(document | {"training": {"epochs": 4}}, tmp_path)["test_accuracy"] > 0.97


def absolute_error(output, target):
    return (output.flatten() - target).abs().mean()


@pytest.mark.parametrize(
    ("offset", "scale", "loss"), [(3e5, 1e4, None), (0, 1e-6, None), (3e5, 1e4, absolute_error)]
)
def test_targets_far_from_unit_scale_are_fitted_and_the_model_answers_in_them(
    tmp_path, offset, scale, loss
):
    def rows(count):
        inputs = torch.randn(count, 4)
        return inputs, offset + scale * (inputs[:, 0] * inputs[:, 1] + inputs[:, 2])

    def build():
        return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1))

    torch.manual_seed(0)
    data = [TensorDataset(*rows(1000)) for _ in range(2)]
    document = ring(2, training={"epochs": 15})
    simulated(document, tmp_path, lambda index: Given(build(), given_source(data[index]), loss))
    model, (inputs, targets) = build(), rows(1000)
    model.load_state_dict(load_file(tmp_path / "n0" / "model.safetensors"))
    errors = (model(inputs).flatten() - targets).abs()
    assert (errors.mean() if loss else errors.square().mean().sqrt()) < 0.1 * scale


def test_a_run_that_blows_up_backs_off_and_recovers(tmp_path, monkeypatch):
    step = auto.Auto.step

    def kicked(method, state, it):
        return step(method, replace(state, y1=state.y1 * (1e5 if it.number == 70 else 1)), it)

    monkeypatch.setattr(auto.Auto, "step", kicked)
    result = simulated(ring(2, model="mlp", training={"epochs": 10}), tmp_path)
    assert summary(tmp_path / "n0")["backoffs"] == 1
    assert result["test_accuracy"] > 0.95


def test_a_short_run_evaluates_more_often_while_it_settles_but_not_every_few_steps(tmp_path):
    simulated(ring(2, training={"epochs": 2, "batch_size": 8}), tmp_path)
    ended = summary(tmp_path / "n0")
    scored = [row["iteration"] for row in metrics(tmp_path / "n0") if "test_loss" in row]
    gaps = np.diff([iteration for iteration in scored if iteration > ended["settled_from"]])
    assert scored[-1] == ended["iterations"] == 180
    assert gaps.tolist() == [30, 30]


def test_separable_data_stops_by_itself(tmp_path):
    def given(index):
        labels = torch.arange(60) % 2
        inputs = torch.randn(60, 4) + 6 * labels[:, None] - 3
        return Given(nn.Linear(4, 2), given_source(TensorDataset(inputs, labels)))

    result = simulated(ring(2), tmp_path, given)
    assert (result["stop_reason"], result["test_accuracy"]) == ("converged", 1)
    assert result["iterations"] < 2000


def test_an_iteration_reads_its_scalars_back_from_the_device_once(tmp_path):
    reads = Counter()

    class Counting(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name = getattr(function, "__name__", "")
            if name in ("item", "tolist", "__bool__", "__float__") and args[0].is_floating_point():
                reads[stepping[-1]] += 1
            return function(*args, **kwargs or {})

    def counted(trainer, state):
        stepping.append(state.progress.iteration)
        with Counting():
            return stepped(trainer, state)

    stepping, stepped = [], Trainer._stepped
    document = ring(2, model="cnn", data={"name": "digits"}, algorithm="auto")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_stepped", counted)
        simulated(document | {"peers": ["n0"], "training": {"iterations": 30}}, tmp_path)
    # From the middle on the run settles, and takes one gradient an iteration.
    assert [reads[iteration] for iteration in range(16, 30)] == [1] * 14
