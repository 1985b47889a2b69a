"""Scores from the sites' merged counts are those of the pooled rows."""

from functools import reduce

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from dasgd_node.scores.classes import ClassCounts
from dasgd_node.scores.quantities import QuantityCounts
from dasgd_node.scores.scorecard import MOST_CURVES, Scorecard
from dasgd_node.scores.survival import SurvivalCounts, SurvivalGrid
from dasgd_node.scores.wording import lines


def pooled(count, *columns, sites=5):
    """Each site's counts, sent as JSON and merged."""
    parts = map(count, *(np.array_split(column, sites) for column in columns))
    return reduce(lambda a, b: sent(a).merged(sent(b)), parts)


def sent(counts):
    return type(counts).model_validate_json(counts.model_dump_json())


def two_classes(rows, share, seed=0):
    """Labels and logits. The first quarter has no positives."""
    random = np.random.default_rng(seed)
    labels = (random.random(rows) < share) & (np.arange(rows) >= rows // 4)
    return labels.astype(int), random.normal(size=rows) + 2 * labels - 2


def values(scores):
    return {name: estimate.value for name, estimate in scores.items()}


SHAPES = {
    "plain": expit,
    "confident": lambda z: expit(40 * z),
    "flat": lambda z: expit(1e-7 * z - 4),
    "tied": lambda z: expit(z.round()),
    "half flat": lambda z: expit(np.where(z < 0, 1e-9 * z, z)),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("rows", "share", "sites"), [(900, 0.01, 4), (60_000, 0.01, 4), (20_000, 0.5, 40)]
)
def test_two_classes_score_as_their_pooled_rows(shape, rows, share, sites):
    labels, logits = two_classes(rows, share)
    chance = SHAPES[shape](logits)
    card = pooled(ClassCounts.of, labels, np.c_[1 - chance, chance], sites=sites).scorecard()
    answers, found = chance > 0.5, values(card.scores)
    del found["calibration_error"]
    assert found == pytest.approx(
        {
            "auroc": metrics.roc_auc_score(labels, chance),
            "average_precision": metrics.average_precision_score(labels, chance),
            "brier": metrics.brier_score_loss(labels, chance),
            "accuracy": metrics.accuracy_score(labels, answers),
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, answers),
            "baseline_accuracy": max(labels.mean(), 1 - labels.mean()),
        },
        abs=0.002,
    )
    assert card.confusion == metrics.confusion_matrix(labels, answers).tolist()
    observed, predicted = calibration_curve(labels, chance, n_bins=10)
    bins = card.parts[1].curves.calibration
    assert [b.observed.value for b in bins] == pytest.approx(observed, abs=0.002)
    assert [b.predicted for b in bins] == pytest.approx(predicted, abs=0.002)


def many_classes(rows, classes):
    random = np.random.default_rng(1)
    labels = random.integers(classes, size=rows)
    return labels, softmax(random.normal(size=(rows, classes)) + 2 * np.eye(classes)[labels], 1)


def test_several_classes_and_several_labels_are_averaged_alike():
    labels, chances = many_classes(20_000, 4)
    has = np.eye(4)[labels]
    for card, truth, answers in (
        (pooled(ClassCounts.of, labels, chances).scorecard(), labels, chances.argmax(1)),
        (pooled(ClassCounts.of_labels, has, chances).scorecard(), has, chances > 0.5),
    ):
        found = values(card.scores)
        assert found["auroc"] == pytest.approx(metrics.roc_auc_score(has, chances), abs=0.002)
        expected = metrics.average_precision_score(has, chances)
        assert found["average_precision"] == pytest.approx(expected, abs=0.002)
        assert found["accuracy"] == pytest.approx((truth == answers).mean())
        precision, recall, *_ = metrics.precision_recall_fscore_support(truth, answers)
        assert [p.scores["precision"].value for p in card.parts] == pytest.approx(precision)
        assert [p.scores["recall"].value for p in card.parts] == pytest.approx(recall)


def test_past_the_limit_on_classes_the_curves_are_left_out_and_it_is_said():
    card = ClassCounts.of(*many_classes(500, MOST_CURVES + 1)).scorecard()
    assert "auroc" not in card.scores and "recall" in card.parts[0].scores
    assert f"left out past {MOST_CURVES} classes" in lines(card)[-1]


def test_one_class_or_no_rows_define_no_auroc():
    assert "auroc" not in ClassCounts.of([0, 0], [[0.9, 0.1], [0.4, 0.6]]).scorecard().scores
    nothing = sent(ClassCounts.of([], np.empty((0, 2)))).scorecard()
    assert lines(nothing) == ["There were no rows to score."]


def test_regression_far_from_zero_scores_as_its_pooled_rows():
    random = np.random.default_rng(2)
    targets = np.sort(random.normal(size=(5000, 2)), 0) * [1, 30] + [1e9, 0]
    answers = targets + random.standard_t(5, size=targets.shape)
    found = values(pooled(QuantityCounts.of, targets, answers).scorecard().scores)
    assert found["r2"] == pytest.approx(metrics.r2_score(targets, answers), abs=1e-6)
    assert found["mae"] == pytest.approx(metrics.mean_absolute_error(targets, answers))
    assert found["rmse"] == pytest.approx(metrics.root_mean_squared_error(targets, answers))


def survivors(rows, strength, seed=3):
    random = np.random.default_rng(seed)
    risks = random.normal(size=rows)
    deaths, ends = random.exponential(np.exp(-strength * risks)), random.uniform(0, 3, rows)
    return np.minimum(deaths, ends), deaths <= ends, risks


@pytest.mark.parametrize(
    ("rows", "strength", "digits"), [(150, 1, 9), (3000, 0.5, 1), (3000, 1, 9), (3000, 6, 30)]
)
def test_the_c_index_is_that_of_all_pairs(rows, strength, digits):
    times, events, risks = survivors(rows, strength)
    times = times.round(digits)
    outlived = (times[:, None] < times) | ((times[:, None] == times) & ~events)
    expected = (risks[:, None] > risks)[outlived & events[:, None]].mean()
    grid = pooled(SurvivalGrid.of, times, events, risks)
    counts = pooled(lambda *site: SurvivalCounts.of(*site, grid), times, events, risks)
    assert counts.scorecard().values()["test_c_index"] == pytest.approx(expected, abs=0.002)


def test_intervals_hold_the_true_score_about_95_times_in_100():
    def scores(rows, seed):
        labels, logits = two_classes(rows, 0.2, seed)
        found = ClassCounts.of(labels, expit(np.c_[-logits, logits])).scorecard(curves=False).scores
        found |= QuantityCounts.of(logits + labels, logits).scorecard().scores
        return found | SurvivalCounts.of(*survivors(rows, 1, seed)).scorecard().scores

    truth, trials = values(scores(200_000, 999)), [scores(300, seed) for seed in range(200)]
    for name in ("auroc", "average_precision", "accuracy", "brier", "r2", "mae", "c_index"):
        held = np.mean([trial[name].low <= truth[name] <= trial[name].high for trial in trials])
        assert 0.9 <= held <= 0.995, name


def test_a_million_rows_make_a_small_message():
    labels, logits = two_classes(1_000_000, 0.01)
    assert len(ClassCounts.of(labels, expit(np.c_[-logits, logits])).model_dump_json()) < 100_000


@pytest.mark.parametrize(
    "tallies",
    [["<u1", [3, 1], "AAAA"], ["O", [3, 2], "AAAAAAAA"], ["<u1", [3, 9], "AAAA"], 7, [1, 2, 3]],
)
def test_counts_that_do_not_fit_are_refused(tallies):
    counts = ClassCounts.of([0, 1], [[0.9, 0.1], [0.4, 0.6]])
    with pytest.raises(ValueError):
        ClassCounts.model_validate(counts.model_dump(mode="json") | {"tallies": tallies})
    with pytest.raises(ValueError, match="shape"):
        counts.merged(ClassCounts.of([0], [[0.5, 0.2, 0.3]]))


def test_the_lines_put_the_baseline_and_each_recall_beside_the_accuracy():
    labels = np.arange(1000) < 20
    chance = np.where(np.arange(1000) < 10, 0.9, 0.1)
    card = ClassCounts.of(labels, np.c_[1 - chance, chance]).scorecard(["well", "ill\x1b[2J"])
    text = "\n".join(lines(card, "test rows"))
    assert text.startswith("On 1,000 test rows, with 95% intervals:\n  AUROC 0.750")
    assert "accuracy 99.0%" in text and "commonest class gives 98.0%" in text
    assert "'ill\\x1b[2J' (20): recall 50.0% (29.9% to 70.1%)" in text
    assert Scorecard.model_validate(card.as_json()) == card
