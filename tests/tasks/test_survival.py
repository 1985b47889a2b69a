"""`data.event` trains a Cox model that is stratified by site."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from statsmodels.duration.hazard_regression import PHReg

import dasgd_node
from dasgd_node.errors import InputError
from dasgd_node.objective.cox import cox_loss
from tests.tasks.runs import coefficients, trained

SURVIVAL = {"target": "days", "event": "died"}


def patients(seed, rows, hazard=1.0, bend=0.0):
    """Whole weeks make many ties."""
    random = np.random.default_rng(seed)
    age, dose = random.normal(60 + seed % 5, 10, rows), random.normal(5, 2, rows)
    smoker = random.random(rows) < 0.3
    risk = 0.05 * (age - 60) - 0.2 * (dose - 5) + 0.6 * smoker + bend * (dose - 5) ** 2
    death, end = random.exponential(300 / hazard / np.exp(risk)), random.uniform(50, 600, rows)
    columns = {"age": age, "dose": dose, "smoker": np.where(smoker, "yes", "no")}
    days = 7 * np.ceil(np.minimum(death, end) / 7)
    return pd.DataFrame(columns | {"days": days, "died": (death < end) * 1}), risk


def c_index(rows, risks):
    days, died, risks = rows["days"].to_numpy(), rows["died"].to_numpy() > 0, np.asarray(risks)
    pairs = died[:, None] & ((days[:, None] < days) | ((days[:, None] == days) & ~died))
    return ((risks[:, None] > risks) + 0.5 * (risks[:, None] == risks))[pairs].mean()


def test_hazard_ratios_are_statsmodels_with_ties_uneven_sites_and_over_one_chunk(tmp_path):
    sites = [patients(0, 4300)[0], patients(1, 300, 4)[0], patients(2, 120, 0.3)[0]]
    pooled = pd.concat(sites, keys=range(3)).reset_index(level=0)
    inputs = pooled[["age", "dose"]].assign(smoker=(pooled["smoker"] == "yes") * 1.0).to_numpy()
    theirs = PHReg(pooled["days"], inputs, pooled["died"], strata=pooled["level_0"]).fit()
    sites[1]["died"] = sites[1]["died"].map({1: "Dead", 0: "alive"})
    trained(tmp_path, sites, batch_size="full", **SURVIVAL)
    ours = coefficients(tmp_path).loc["died"]
    assert list(ours.index) == ["age", "dose", "smoker: yes vs no"]
    assert ours["hazard_ratio"].to_numpy() == pytest.approx(np.exp(theirs.params), rel=1e-5)
    assert ours["standard_error"].to_numpy() == pytest.approx(theirs.bse, rel=1e-4)
    # The saved model is there too, and not only the table after its step of Newton's method.
    base, older = dasgd_node.predict(tmp_path, pooled.iloc[[0, 0]].assign(age=[50, 60]))
    assert (older - base) / 10 == pytest.approx(theirs.params[0], rel=1e-3)


def test_tabular_learns_a_bent_risk_and_every_command_agrees_on_its_c_index(tmp_path):
    train = [patients(s, 500, 1, 0.15)[0] for s in range(2)]
    tests, truth = zip(*(patients(s, 400, 1, 0.15) for s in (5, 6)), strict=True)
    result = trained(
        tmp_path, zip(train, tests, strict=True), "tabular", iterations=120, **SURVIVAL
    )
    pooled = pd.concat(tests)
    found = c_index(pooled, dasgd_node.predict(tmp_path, pooled))
    assert result["verdict"] == "learned"
    assert found > c_index(pooled, np.concatenate(truth)) - 0.02
    assert result["test_c_index"] == pytest.approx(found, abs=0.002)
    assert dasgd_node.evaluate(tmp_path, pooled)["test_c_index"] == pytest.approx(found, abs=0.002)
    card = json.loads((tmp_path / "n1" / "model.json").read_text())
    assert (card["format"], card["target"], card["event"]) == (3, "days", "died")
    with pytest.raises(InputError, match="has no column 'died'"):
        dasgd_node.evaluate(tmp_path, pooled.drop(columns="died"))


def test_a_batch_without_events_has_no_gradient_and_the_loss_of_equal_risks():
    risks = torch.tensor([3.0, -1.0, 90.0], requires_grad=True)
    loss = cox_loss(risks, torch.tensor([[1.0, 0], [2, 0], [2, 0]]))
    assert loss.item() == pytest.approx(
        cox_loss(0 * risks, torch.tensor([[1.0, 1], [2, 1], [2, 0]])).item()
    )
    assert not torch.autograd.grad(loss, risks)[0].any()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"died": [1, 2] * 20}, "row 1, column 'died': '2' is neither yes nor no"),
        ({"days": [5, -1] * 20}, "'-1' is a negative time"),
        ({"died": 0}, "no row has the event 'died'"),
    ],
)
def test_bad_times_and_events_are_named(tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        trained(tmp_path, [patients(0, 40)[0].assign(**changes)], **SURVIVAL)
