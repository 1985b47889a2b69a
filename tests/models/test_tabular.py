"""`tabular` follows curves, keeps its inputs apart, and suits private runs and export."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import dasgd_node
from dasgd_node.models.blueprint import load_weights
from dasgd_node.models.built_in import named_model
from dasgd_node.models.tabular import BLOCK, CHANNELS, WIDTH, Tabular
from tests.objective.test_private import ROWS, SINGLES, Site


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stirred(inputs, outputs):
    """A model in which every parameter counts, as after training."""
    model = named_model("tabular", (inputs,), outputs).eval()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model


def test_sites_learn_a_wave_and_a_line_in_the_targets_own_units(tmp_path):
    def rows(count):
        inputs = torch.randn(count, 2)
        wave = (3 * inputs[:, :1]).sin()
        return inputs, torch.cat([5000 + 100 * wave, 300 + 50 * inputs[:, 1:]], 1)

    sites = [TensorDataset(*rows(1200)) for _ in range(2)]
    dasgd_node.simulate("tabular", sites, iterations=200, out=tmp_path)
    inputs, targets = rows(500)
    answers = dasgd_node.load_model(tmp_path)(inputs)
    unexplained = (answers - targets).square().mean(0) / targets.var(0)
    assert unexplained.max() < 0.35


def test_a_wild_value_counts_no_more_than_a_large_one():
    model = stirred(3, 2)
    large, wild = model(torch.tensor([[1e4, 0.5, -1], [1e12, 0.5, -1]]))
    torch.testing.assert_close(wild, large, atol=1e-3, rtol=1e-3)


def test_a_category_that_no_row_has_is_not_trained():
    model, rows = stirred(4, 2).train(), torch.randn(8, 4)
    rows[:, 2] = 0
    model(rows).square().sum().backward()
    by_input = [
        model.embedding.scale.grad[:, None],
        model.embedding.weight.grad.flatten(1),
        model.first.weight.grad.T.reshape(4, -1),
        model.head.weight.grad.T[WIDTH:],
    ]
    for gradient in by_input:
        assert gradient.any(1).tolist() == [True, True, False, True]


def test_weights_carry_over_to_more_inputs_and_outputs_by_their_indices():
    count = BLOCK + 5
    old, new = stirred(count, 2), stirred(3 * count, 3)
    places = torch.randperm(3 * count)[:count]
    with torch.no_grad():
        new.embedding.scale[places] = old.embedding.scale
        new.embedding.weight[places] = old.embedding.weight
        new.first.weight.view(WIDTH, -1, CHANNELS)[:, places] = old.first.weight.view(
            WIDTH, -1, CHANNELS
        )
        new.first.bias.copy_(old.first.bias)
        new.second.load_state_dict(old.second.state_dict())
        new.head.weight[:2, torch.cat([torch.arange(WIDTH), WIDTH + places])] = old.head.weight
        new.head.bias[:2] = old.head.bias
    rows, wider = torch.randn(4, count), torch.zeros(4, 3 * count)
    wider[:, places] = rows
    torch.testing.assert_close(new(wider)[:, :2], old(rows), atol=1e-4, rtol=1e-4)


def test_people_share_a_pass_in_a_private_run():
    data = TensorDataset(torch.randn(ROWS, 5), torch.arange(ROWS) % 3)
    site = Site(Tabular(5, 3), data)
    assert site.private.vectorised
    assert 0 < site.private.sum(site.x, SINGLES, site.fetch)[0].norm() < ROWS


def test_a_private_run_folds_the_gain_and_keeps_the_function():
    model, rows = stirred(5, 3), torch.randn(ROWS, 5)
    before = model(rows)
    Site(model, TensorDataset(rows, torch.arange(ROWS) % 3))
    loaded = Tabular(5, 3).eval()
    load_weights(loaded, model.state_dict(), "the run")
    assert loaded.gain == 1
    torch.testing.assert_close(loaded(rows), before)


@pytest.mark.filterwarnings("ignore")
def test_it_answers_alike_in_onnx_for_any_number_of_rows(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, rows, file = stirred(BLOCK + 2, 3), torch.randn(7, BLOCK + 2), tmp_path / "model.onnx"
    # The older exporter starts several seconds sooner.
    axes = {"rows": {0: "count"}}
    torch.onnx.export(model, rows[:2], file, input_names=["rows"], dynamic_axes=axes, dynamo=False)
    (answers,) = runtime.InferenceSession(file).run(None, {"rows": rows.numpy()})
    np.testing.assert_allclose(answers, model(rows).detach(), atol=1e-3)
