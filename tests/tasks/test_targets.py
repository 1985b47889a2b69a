"""Several targets, several labels and no target at all."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn import metrics

import dasgd_node
from dasgd_node.errors import InputError
from tests.cli.finished import predicted
from tests.tasks.runs import coefficients, exported, trained

BOTH = ["cost", "level"]


def stays(seed, rows):
    """One target is a hundred million times the other."""
    a, b, one, two = np.random.default_rng(seed).normal(size=(4, rows))
    targets = {"cost": 5e5 + 1e5 * (a + 0.3 * one), "level": 0.01 + 1e-3 * (b + 0.3 * two)}
    return pd.DataFrame({"a": a, "b": b} | targets)


def flagged(rows):
    return rows.assign(cost=np.where(rows["cost"] > 6e5, "Yes", "No"), level=rows["level"] > 0.01)


@pytest.mark.parametrize("batch", ["auto", "full"])
def test_each_target_is_learnt_and_scored_in_its_own_units(tmp_path, batch):
    sites = [(stays(s, 300), stays(s + 5, 200)) for s in range(2)]
    result = trained(tmp_path, sites, target=BOTH, batch_size=batch, iterations=160)
    train, test = (pd.concat(parts) for parts in zip(*sites, strict=True))
    answers = pd.DataFrame(dasgd_node.predict(tmp_path, test))
    again = dasgd_node.evaluate(tmp_path, test[test.columns[::-1]])
    assert result["verdict"] == "learned" and result["compared_with"]["test_loss"] < 1.5
    for name in BOTH:
        r2 = metrics.r2_score(test[name], answers[name])
        error = metrics.mean_absolute_error(test[name], answers[name])
        assert r2 > 0.88 and result[f"test_r2_{name}"] == pytest.approx(r2, abs=1e-4)
        assert again[f"test_mae_{name}"] == pytest.approx(error, rel=1e-3)
        if batch == "full":
            theirs, ours = smf.ols(f"{name} ~ a + b", train).fit(), coefficients(tmp_path).loc[name]
            assert ours["coefficient"].to_numpy() == pytest.approx(theirs.params.to_numpy(), 1e-4)
            assert ours["standard_error"].to_numpy() == pytest.approx(theirs.bse.to_numpy(), 1e-3)


def test_yes_no_columns_are_labels_with_their_own_names(tmp_path):
    sites = [(flagged(stays(s, 300)), flagged(stays(s + 5, 200))) for s in range(2)]
    sites[1][0]["cost"] = (sites[1][0]["cost"] == "Yes") * 1
    result = trained(tmp_path, sites, target=BOTH, iterations=80)
    (test := pd.concat(test for _, test in sites)).to_csv(tmp_path / "new.csv", index=False)
    rows = pd.DataFrame(predicted(tmp_path, tmp_path / "new.csv", "--probabilities")).astype(float)
    assert list(rows)[1:] == [f"{h}_{name}" for h in ("prediction", "probability") for name in BOTH]
    auroc = metrics.roc_auc_score(test["cost"] == "Yes", rows["probability_cost"])
    assert auroc > 0.95 and result["test_auroc_cost"] == pytest.approx(auroc, abs=0.002)
    assert dasgd_node.evaluate(tmp_path, test)["test_auroc_cost"] == pytest.approx(auroc, abs=0.002)
    with pytest.raises(InputError, match="'cost' at n0 holds yes and no, and 'level' at n0 holds"):
        trained(tmp_path / "mixed", [sites[0][0].assign(level=stays(0, 300)["level"])], target=BOTH)


def test_several_targets_keep_their_own_scales_under_privacy(tmp_path):
    sites = [(stays(s, 1500), stays(s + 5, 300)) for s in range(2)]
    settings = {"target": BOTH, "task": "regression", "privacy": {"epsilon": 8}, "iterations": 40}
    result = trained(tmp_path, sites, **settings)
    own = json.loads((tmp_path / "n0" / "summary.json").read_text())
    assert result["epsilon"] <= 8 and result["test_rmse"] < 0.6 and "test_r2_cost" not in result
    assert min(own[f"local_test_r2_{name}"] for name in BOTH) > 0.7


def readings(seed, rows, odd=0):
    """Six sensors follow two causes. In the `odd` rows each looks usual, but they do not agree."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, 2)) @ np.random.default_rng(0).normal(size=(2, 6))
    values += 0.1 * random.normal(size=values.shape)
    values[:odd] = random.permuted(values, axis=0)[:odd]
    return pd.DataFrame(values, columns=list("abcdef"))


def test_an_autoencoder_scores_rows_whose_columns_disagree(tmp_path):
    sites = [readings(1, 400), readings(2, 400)]
    result = trained(tmp_path, sites, "tabular", task="anomaly", iterations=100)
    new = readings(3, 300, odd=30).assign(fault=np.arange(300) < 30)
    scores = dasgd_node.predict(tmp_path, new)
    auroc = metrics.roc_auc_score(new["fault"], scores)
    assert result["verdict"] == "learned" and auroc > 0.97
    found = dasgd_node.evaluate(tmp_path, new, target="fault")
    assert found["test_auroc"] == pytest.approx(auroc, abs=0.002)
    (from_onnx,), _ = exported(tmp_path, new)
    assert from_onnx == pytest.approx(scores, rel=1e-3, abs=1e-5)
    with pytest.raises(InputError, match="name a yes/no column that marks known anomalies"):
        dasgd_node.evaluate(tmp_path, new)
