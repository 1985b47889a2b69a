"""Whole runs end with the scores, coefficients and warnings that pooled rows would give."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from safetensors.torch import load_file
from scipy.special import expit
from sklearn import metrics
from torch import nn

from dasgd_node.cli.progress import print_outcome
from dasgd_node.data.source import Arrays, LocalData, PreparedSource
from dasgd_node.errors import InputError
from dasgd_node.objective.task import Given
from dasgd_node.report.run_report import run_report
from dasgd_node.report.runs import load_run
from dasgd_node.scores.findings import ScoresFile
from dasgd_node.topology.reading import parse_topology
from tests.harness import ROOT, ring, simulated, summary

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")


def patients(seed, rows, bias=0.0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(rows, 3))
    labels = random.random(rows) < expit(inputs @ [2.5, -1.5, 0] + bias)
    return torch.tensor(inputs).float(), torch.tensor(labels).long()


def trained(out, sites, outputs=2, metric=None, training=None, **sections):
    """`sites` are pairs of training and test tensors."""

    def given(index):
        torch.manual_seed(0)
        train, test = sites[index]
        source = PreparedSource(LocalData(Arrays(train), test and Arrays(test)))
        return Given(nn.Linear(3, outputs), source, metric=metric)

    training = {"iterations": 60} | (training or {})
    return simulated(ring(len(sites), training=training, **sections), out, given)


def answers(out, inputs):
    weights = load_file(out / "n0" / "model.safetensors")
    return (inputs @ weights["weight"].T + weights["bias"]).double()


def pooled(sites):
    return (torch.cat(parts) for parts in zip(*(test for _, test in sites), strict=True))


def scores(folder):
    return ScoresFile.model_validate_json((folder / "scores.json").read_bytes())


def last_lines(result, out, capsys):
    print_outcome(result, out / "n0" / "model.safetensors")
    return capsys.readouterr().out


def auroc(output, target):
    return metrics.roc_auc_score(target, output[:, 1] - output[:, 0])


def test_a_rare_class_scores_as_on_the_pooled_rows_though_a_site_has_none(tmp_path, capsys):
    sites = [
        (patients(s, 600, -4), patients(9 + s, 6000, bias)) for s, bias in enumerate([-7, -6, -99])
    ]
    result = trained(tmp_path, sites, metric=auroc)
    inputs, labels = pooled(sites)
    chance = answers(tmp_path, inputs).softmax(1)[:, 1]
    assert labels.float().mean() < 0.03
    assert (result["test_samples"], result["scored_on"]) == (18_000, "test set")
    assert result["test_auroc"] == pytest.approx(metrics.roc_auc_score(labels, chance), abs=0.002)
    precision = metrics.average_precision_score(labels, chance)
    assert result["test_average_precision"] == pytest.approx(precision, abs=0.002)
    network = scores(tmp_path / "n2").network
    assert network == scores(tmp_path / "n0").network
    assert network.card.confusion == metrics.confusion_matrix(labels, chance > 0.5).tolist()
    assert "auroc" not in network.sites["n2"].card.scores and not result["suspect_sites"]

    own = [auroc(answers(tmp_path, inputs), labels) for _, (inputs, labels) in sites[:2]]
    told = summary(tmp_path / "n0")
    assert told["local_test_metric"] == pytest.approx(own[0], abs=1e-5)
    assert told["local_test_auroc"] == pytest.approx(own[0], abs=0.002)
    assert result["test_metric"] == pytest.approx(np.mean(own), abs=1e-5)

    text = last_lines(result, tmp_path, capsys)
    assert f"s: AUROC {result['test_auroc']:.3f}, test accuracy" in text
    assert "On 18,000 test rows" in text
    assert f"commonest class gives {1 - labels.float().mean():.1%}" in text
    assert f"recall {metrics.recall_score(labels, chance > 0.5):.1%}" in text
    assert "mean of the sites' own values" in text and "not defined at n2" in text


@pytest.mark.parametrize("loss", ["mse", "bce"])
def test_several_targets_and_several_labels_score_as_on_the_pooled_rows(tmp_path, loss):
    def rows(seed):
        inputs = patients(seed, 300)[0]
        targets = inputs[:, :2] + patients(seed + 20, 300)[0][:, :2]
        return inputs, 40 + 5 * targets if loss == "mse" else (targets > 0).float()

    sites = [(rows(site), rows(site + 5)) for site in range(2)]
    result = trained(tmp_path, sites, training={"loss": loss})
    inputs, targets = pooled(sites)
    expected = {"r2": metrics.r2_score, "mae": metrics.mean_absolute_error}
    for name, score in (expected if loss == "mse" else {"auroc": metrics.roc_auc_score}).items():
        truth = score(targets, answers(tmp_path, inputs))
        assert result[f"test_{name}"] == pytest.approx(truth, abs=0.002)


def test_a_site_whose_labels_are_inverted_is_named(tmp_path, capsys):
    sites = [(patients(site, 150), None) for site in range(4)]
    inputs, labels = sites[2][0]
    sites[2] = (inputs, 1 - labels), None
    result = trained(tmp_path, sites)
    assert result["suspect_sites"] == summary(tmp_path / "n1")["suspect_sites"] == ["n2"]
    text = last_lines(result, tmp_path, capsys)
    assert "worse than chance on the data of n2." in text and "On 60 held-out rows" in text


def test_a_late_peer_gets_the_scores_with_the_model(tmp_path):
    sites = [(patients(site, 100), patients(9 + site, 50)) for site in range(3)]
    trained(tmp_path, sites, training={"iterations": 5})
    before = scores(tmp_path / "n2")
    shutil.rmtree(tmp_path / "n2")
    trained(tmp_path, sites, training={"iterations": 5})
    assert scores(tmp_path / "n2") == before
    assert summary(tmp_path / "n2")["test_auroc"] == before.network.card.scores["auroc"].value


def test_a_site_with_few_rows_sees_that_joining_was_worth_it(tmp_path, capsys):
    inputs, labels = patients(0, 400)
    # This site has seen only patients whom the second input alone decides.
    few = inputs[:, 0].abs().argsort()[:30]
    sites = [((inputs[few], labels[few]), patients(5, 500)), (patients(1, 900), patients(6, 500))]
    result = trained(tmp_path / "both", sites, training={"train_alone": True})
    told, plain = summary(tmp_path / "both" / "n0"), trained(tmp_path / "plain", sites)
    assert told["local_alone_test_auroc"] < told["local_test_auroc"] - 0.03
    assert result["test_loss"] == plain["test_loss"]
    assert result["bytes_sent"] == pytest.approx(plain["bytes_sent"], rel=0.01)
    assert "n0 (500): AUROC" in last_lines(result, tmp_path / "both", capsys)
    titles = [table.title for table in run_report(load_run(tmp_path / "both")).tables]
    assert titles == ["Sites", "Classes", "Was joining worth it?", "Nodes"]


def test_a_private_run_releases_noisy_scores_and_keeps_each_sites_own(tmp_path, capsys):
    sites = [(patients(site, 1000), patients(9 + site, 3000)) for site in range(2)]
    data = {"factory": "given:data", "classes": ["well", "ill"]}
    training = {"iterations": 30, "train_alone": True}
    result = trained(tmp_path, sites, training=training, data=data, privacy={"epsilon": 8})
    inputs, labels = pooled(sites)
    exact, file = auroc(answers(tmp_path, inputs), labels), scores(tmp_path / "n0")
    assert result["test_auroc"] == pytest.approx(exact, abs=0.05)
    assert result["test_samples"] == 6000 and result["epsilon"] <= 8
    assert file.network.card.noisy and not file.network.sites
    assert file.network == scores(tmp_path / "n1").network
    assert file.alone.samples == 3000 and file.alone.card.scores["auroc"].low > 0.5
    secret = repr(file.own.card.scores["auroc"].value).encode()
    for path in (*(tmp_path / "n1").iterdir(), tmp_path / "summary.json"):
        assert secret not in path.read_bytes()
    text = last_lines(result, tmp_path, capsys)
    assert "allow for the noise" in text and "together" not in text
    assert len(run_report(load_run(tmp_path)).opening) == 4


@pytest.mark.parametrize("task", ["two classes", "three classes", "quantity"])
def test_coefficients_and_their_errors_are_those_of_the_pooled_rows(tmp_path, task):
    random, rows = np.random.default_rng(4), 600
    table = pd.DataFrame(
        {
            "age": random.normal(60, 12, rows).round(1),
            "dose": random.normal(0.02, 0.004, rows).round(5),
            "ward": random.choice(["=east", "north", "west"], rows),
        }
    )
    value = 0.05 * (table.age - 60) - 150 * (table.dose - 0.02) + (table.ward == "west")
    value += random.logistic(size=rows)
    edges = {"two classes": [0], "three classes": [-0.5, 1]}.get(task)
    table["y"] = np.digitize(value, edges) if edges else value.round(4)
    for site in range(2):
        table[site::2].rename(columns={"dose": "+dose"}).to_csv(
            tmp_path / f"{site}.csv", index=False
        )
    document = ring(
        peers=[{"id": f"n{site}", "data": {"path": f"{site}.csv"}} for site in range(2)],
        data={"name": "csv", "target": "y"},
        training={"batch_size": "full"},
    )
    simulated(document, tmp_path / "out", folder=tmp_path)
    model = {"two classes": smf.logit, "three classes": smf.mnlogit, "quantity": smf.ols}[task]
    fit = model("y ~ dose + age + ward", table).fit(**{"disp": 0} if edges else {})
    with (tmp_path / "out" / "n1" / "coefficients.csv").open() as file:
        found = list(csv.DictReader(file))
    names = {
        "(intercept)": "Intercept",
        "'+dose": "dose",
        "age": "age",
        "ward: north vs =east": "ward[T.north]",
        "ward: west vs =east": "ward[T.west]",
    }
    assert len(found) == fit.params.size
    for place, row in enumerate(found):
        for ours, theirs in (
            ("coefficient", fit.params),
            ("standard_error", fit.bse),
            ("p", fit.pvalues),
        ):
            expected = np.atleast_1d(theirs.loc[names[row["term"]]])[place // len(names)]
            assert float(row[ours]) == pytest.approx(expected, rel=5e-4, abs=1e-4 * (ours == "p"))
    assert not json.loads((tmp_path / "out" / "n0" / "scores.json").read_text())["network"]["notes"]


def test_the_new_keys_are_read_in_any_case_and_bad_values_are_named():
    document = ring(training={"class_weights": "Balanced"})
    topology = parse_topology(document, ROOT)
    assert topology.training.class_weights == "balanced"
    weighted = parse_topology(ring(training={"class_weights": {1: 9, "Ill": 2}}), ROOT)
    assert weighted.training.class_weights == {"1": 9, "Ill": 2}
    for weights, cause in (({"ill": 0}, "positive number"), ({True: 2}, "in quotes")):
        with pytest.raises(InputError, match=cause):
            parse_topology(ring(training={"class_weights": weights}), ROOT)
