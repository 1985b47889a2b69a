"""Noisy counts bound each person, and their intervals hold the exact scores."""

import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

from dasgd_node.scores.noisy import SHARES, SURVEY_SHARE, NoisyScoring


@pytest.mark.parametrize("kind", SHARES)
def test_no_person_moves_the_vector_by_more_than_one(kind):
    scoring, random = (
        NoisyScoring(kind, 2, 500, 2 if kind == "two" else 5),
        np.random.default_rng(0),
    )
    for rows in (1, 1, 1, 2, 7) * 20:
        names = ("loss", "accuracy", "truth", "answer", "log_odds")
        values = {n: random.normal(size=rows) * random.choice([0, 1, 1e30]) for n in names}
        for counted in (scoring.vector, scoring.survey):
            assert np.linalg.norm(counted(values, np.full(rows, 1 / rows))) <= 1 + 1e-12


def classified(random, people, share):
    truth = random.random(people) < share
    log_odds = 1.5 * random.normal(size=people) + 3 * truth - 2
    answer = log_odds > 0
    rows = {"truth": truth * 1.0, "answer": answer * 1.0, "log_odds": log_odds, "loss": 1.0 * truth}
    return rows, {
        "auroc": metrics.roc_auc_score(truth, log_odds),
        "average_precision": metrics.average_precision_score(truth, log_odds),
        "accuracy": (truth == answer).mean(),
        "brier": np.square(expit(log_odds) - truth).mean(),
    }


def regressed(random, people, _):
    truth, error = random.normal(size=people), random.normal(0, 0.5, people)
    exact = {"r2": 1 - np.mean(error**2) / truth.var(), "mae": np.abs(error).mean()}
    return {"truth": truth, "loss": error**2}, exact


@pytest.mark.parametrize(
    ("kind", "draw", "people", "share"),
    [
        ("two", classified, 400, 0.3),
        ("two", classified, 8000, 0.03),
        ("quantity", regressed, 2000, 0),
    ],
)
def test_intervals_allow_for_the_noise(kind, draw, people, share):
    scoring, random, held = NoisyScoring(kind, 6, people, 2), np.random.default_rng(1), []
    rows, exact = draw(random, people, share)
    vector = scoring.vector(rows, np.ones(people))
    for _ in range(15):
        found = scoring.scorecard(scoring.histograms(random.normal(vector, 6)), None).scores
        held += [found[name].low <= value <= found[name].high for name, value in exact.items()]
    assert np.mean(held) >= 0.9
    assert all(found[name].high - found[name].low < 0.6 for name in exact)


def test_the_bins_follow_a_model_that_is_very_sure():
    random, weights = np.random.default_rng(3), np.ones(50_000)
    rows, exact = classified(random, 50_000, 0.02)
    rows |= {"log_odds": 3 * rows["log_odds"] - 60, "answer": 0 * weights}
    scoring = NoisyScoring("two", 6, 50_000, 2)
    scoring = scoring.surveyed(random.normal(scoring.survey(rows, weights), 6 / SURVEY_SHARE**0.5))
    noisy = scoring.histograms(random.normal(scoring.vector(rows, weights), scoring.sigma))
    found = scoring.scorecard(noisy, None).scores["auroc"]
    assert found.low < exact["auroc"] < found.high < found.low + 0.1


@pytest.mark.parametrize("kind", SHARES)
def test_noise_alone_gives_a_scorecard_that_claims_little(kind):
    scoring, random = NoisyScoring(kind, 50, 0, 2 if kind == "two" else 3), np.random.default_rng(2)
    empty = dict.fromkeys(("loss", "accuracy", "truth", "answer", "log_odds"), np.empty(0))
    vector = scoring.vector(empty, np.empty(0))
    for noisy in (random.normal(vector, 50), vector - 1):
        scores = scoring.scorecard(scoring.histograms(noisy), None).scores
        assert all(
            scores[k].high - scores[k].low > 0.5 for k in scores.keys() & {"auroc", "accuracy"}
        )
