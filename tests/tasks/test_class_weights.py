"""Class weights give the pooled rows' weighted likelihood, however the classes are spread."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import dasgd_node
from dasgd_node.errors import InputError
from tests.tasks.runs import coefficients, trained


def screened(seed, rows, bias):
    random = np.random.default_rng(seed)
    a, b = random.normal(size=(2, rows))
    ill = random.random(rows) < expit(1.5 * a - b + bias)
    return pd.DataFrame({"a": a, "b": b, "ill": np.where(ill, "yes", "no")})


@pytest.mark.parametrize(("wanted", "loss"), [("balanced", None), ({"Y": 6}, "bce")])
def test_coefficients_and_robust_errors_are_statsmodels(tmp_path, wanted, loss):
    sites = [screened(0, 700, -3), screened(1, 150, -1), screened(2, 200, -99)]
    settings = {"target": "ill", "class_weights": wanted, "loss": loss, "batch_size": "full"}
    trained(tmp_path, sites, **settings)
    pooled = pd.concat(sites)
    ill = (pooled["ill"] == "yes").to_numpy()
    weights = np.where(ill, (~ill).sum() / ill.sum() if wanted == "balanced" else 6, 1.0)
    inputs = sm.add_constant(pooled[["a", "b"]].to_numpy())
    theirs = sm.GLM(ill, inputs, sm.families.Binomial(), var_weights=weights).fit(cov_type="HC0")
    ours = coefficients(tmp_path)
    assert ours["coefficient"].to_numpy() == pytest.approx(theirs.params, rel=1e-4)
    assert ours["standard_error"].to_numpy() == pytest.approx(theirs.bse, rel=1e-3)


def test_a_dataset_with_three_classes_is_balanced_as_scikit_learn_does_it():
    random = np.random.default_rng(0)
    labels = np.repeat([0, 1, 0, 2], [300, 40, 100, 15])
    inputs = (random.normal(size=(455, 2)) + np.eye(3)[labels, :2]).astype(np.float32)
    sites = [(inputs[:340], labels[:340]), (inputs[340:], labels[340:])]
    settings = {"class_weights": "balanced", "batch_size": "full"}
    ours = dasgd_node.simulate(torch.nn.Linear(2, 3), sites, **settings)(torch.from_numpy(inputs))
    theirs = LogisticRegression(C=1e9, tol=1e-8, class_weight="balanced").fit(inputs, labels)
    assert ours.softmax(1).detach().numpy() == pytest.approx(theirs.predict_proba(inputs), abs=2e-3)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"target": "ill", "class_weights": {"yse": 2}}, "no class 'yse'; did you mean 'yes'"),
        ({"target": "a", "class_weights": "balanced"}, "the target is taken for a quantity"),
        (
            {"target": "ill", "class_weights": "balanced", "loss": torch.nn.CrossEntropyLoss()},
            "put the weights in your own loss",
        ),
    ],
)
def test_weights_that_would_do_nothing_are_refused(tmp_path, settings, cause):
    with pytest.raises(InputError, match=cause):
        trained(tmp_path, [screened(0, 60, 0)], **settings)
