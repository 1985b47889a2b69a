"""A new run that starts from a finished one."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import dasgd_node
from dasgd_node.data.table_encoding import BUCKETS, Feature
from dasgd_node.errors import InputError
from dasgd_node.models import blueprint
from dasgd_node.objective.task import Given
from tests.data.sites import network, patients, write_csv
from tests.harness import dasgd, metrics, simulated, write_topology

CSV = {"name": "csv", "target": "outcome"}
STILL = {"training": {"iterations": 1}, "algorithm": {"max_stepsize": 2e-9}}


def run(out, sites, start=None, holder=-1, data=CSV, **sections):
    """Only the site at `holder` has the earlier run."""
    paths = [write_csv(out.parent / f"{out.name}{i}.csv", rows) for i, rows in enumerate(sites)]
    holder %= len(sites)
    sections = {"training": {"epochs": 4}} | sections

    def given(index):
        return Given(start_from=start if index == holder else None)

    return simulated(network(paths, data, **sections), out, given)


def with_day_ward(count, seed):
    """A new ward, whose patients all have a new outcome, and a new column."""
    rows = patients(count, seed, ("day", "east", "icu"))
    return [
        row | {"beds": n % 7} | ({"outcome": "Away"} if row["ward"] == "day" else {})
        for n, row in enumerate(rows)
    ]


def odds(folder, rows):
    found = dasgd_node.predict(folder, rows, probabilities=True)
    return np.log([row["probability_Home"] / row["probability_Stay"] for row in found])


@pytest.mark.parametrize("model", ["tabular", "mlp", "linear"])
def test_a_grown_model_begins_with_the_earlier_ones_answers(tmp_path, model):
    run(tmp_path / "may", [patients(300, 0)], model=model)
    sites = [with_day_ward(100, 1), with_day_ward(100, 2)]
    run(tmp_path / "june", sites, tmp_path / "may", model=model, **STILL)
    card = json.loads((tmp_path / "june/n0/model.json").read_text())
    assert card["classes"] == ["Home", "Stay", "Transfer", "Away"]
    assert card["inputs"]["columns"][-1]["categories"] == ["east", "icu", "west", "day"]
    rows = [row | {"beds": 5} for row in patients(30, 3)]
    assert odds(tmp_path / "june", rows) == pytest.approx(odds(tmp_path / "may", rows), abs=0.01)


def test_the_command_learns_new_categories_and_classes_at_new_sites(tmp_path):
    run(tmp_path / "may", [patients(300, 0)], model="tabular")
    paths = [write_csv(tmp_path / f"{i}.csv", with_day_ward(200, i)) for i in range(2)]
    path = write_topology(tmp_path, network(paths, CSV, model="tabular", training={"epochs": 30}))
    result = dasgd("launch", path, "--out", tmp_path / "june", "--from", tmp_path / "may")
    assert result.returncode == 0, result.stderr
    rows = with_day_ward(300, 9)
    right = np.equal(dasgd_node.predict(tmp_path / "june", rows), [r["outcome"] for r in rows])
    assert right.mean() > 0.85
    assert right[[row["ward"] == "day" for row in rows]].mean() > 0.97


def test_a_weak_regression_goes_on_in_its_own_units(tmp_path):
    data, sites = CSV | {"target": "dose"}, [patients(200, 0), patients(200, 1)]
    run(tmp_path / "may", sites, data=data, training={"iterations": 5})
    run(tmp_path / "june", sites, tmp_path / "may", data=data, **STILL)
    before, after = (dasgd_node.predict(tmp_path / m, patients(9, 2)) for m in ("may", "june"))
    assert after == pytest.approx(before, rel=1e-3)


def test_no_wider_model_is_built_where_no_input_has_changed(tmp_path, monkeypatch):
    run(tmp_path / "may", [patients(100, 0)], **STILL)
    shapes, build = set(), blueprint.named_model
    monkeypatch.setattr(blueprint, "named_model", lambda *a: shapes.add(tuple(a[1])) or build(*a))
    run(tmp_path / "june", [patients(100, 1)], tmp_path / "may", **STILL)
    assert len(shapes) == 1


def test_frozen_layers_come_from_the_one_site_that_holds_them(tmp_path):
    sites = [patients(100, seed) for seed in range(3)]
    run(tmp_path / "may", sites[:1], model="mlp")
    run(tmp_path / "june", sites, tmp_path / "may", model={"name": "mlp", "freeze": "backbone"})
    before, after = (load_file(tmp_path / m / "n0/model.safetensors") for m in ("may", "june"))
    assert torch.equal(before["3.weight"], after["3.weight"])
    assert metrics(tmp_path / "june/n0")[0]["train_loss"] < 0.9


def test_what_cannot_be_started_from_is_refused_with_the_cause(tmp_path):
    rows = patients(200, 0)
    run(tmp_path / "may", [rows], **STILL)
    for name, start, sites, sections, words in [
        ("a", "april", [rows], {}, "holds no finished run"),
        ("b", "may", [rows], {"privacy": {"epsilon": 3}}, "shows no private run"),
        ("c", "may", [rows], {"model": "mlp"}, "does not fit the model"),
        ("d", "may", [[r | {"dose": r["dose"] / 1000} for r in rows]], {}, "'dose' is about"),
    ]:
        with pytest.raises(InputError, match=words):
            run(tmp_path / name, sites, tmp_path / start, **sections)


def test_every_hashed_word_keeps_its_weights_when_buckets_are_added():
    then = Feature(name="ward", kind="category", buckets=[7, 300], spare=4)
    now = Feature(name="ward", kind="category", buckets=[5, 300], spare=16).continuing(then, None)
    words = np.arange(BUCKETS)
    sources = np.array(now.sources_in(then, None))
    assert (sources[now.slots_of(words)] == then.slots_of(words)).all()
