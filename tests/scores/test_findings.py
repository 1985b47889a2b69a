"""From outputs to findings: what is counted, who is named, and what a peer may send."""

import zlib

import numpy as np
import pytest
import statsmodels.api as sm
import torch
from pydantic import TypeAdapter

from dasgd_node.collectives import trees
from dasgd_node.data.batches import Batch
from dasgd_node.data.spec import DataSpec
from dasgd_node.node.answers import Answers
from dasgd_node.node.conclusion import Evidence
from dasgd_node.scores.classes import ClassCounts
from dasgd_node.scores.coefficients import Column, Information, coefficients
from dasgd_node.scores.findings import standing


def answered(loss, output, target):
    answers = Answers(DataSpec.model_construct(loss=loss, target_mean=[]), None)
    answers.add(output, Batch((), {}, target, np.arange(len(target))))
    return answers.counts()


def test_risks_give_a_c_index():
    target = torch.tensor([[1.0, 1], [2, 1], [3, 0], [4, 1]])
    counts = answered("cox", torch.tensor([3.0, 1, 2, 0]), target)
    assert counts.scorecard().values()["test_c_index"] == pytest.approx(4 / 5)


def test_ignored_labels_do_not_count_and_sequences_are_not_scored():
    counts = answered("cross_entropy", torch.eye(3), torch.tensor([0, -100, 1]))
    assert counts.scorecard().confusion == [[1, 0, 0], [0, 0, 1], [0, 0, 0]]
    assert answered("cross_entropy", torch.ones(2, 4, 3), torch.ones(2, 4).long()) is None


def test_sites_whose_counts_do_not_fit_leave_the_network_without_any():
    one, other = (
        Evidence(sites={}, counts=answered("mse", rows, rows), whole=True, information=None)
        for rows in (torch.ones(4, 2), torch.ones(4, 3))
    )
    assert one.merged(one).counts.rows == 8
    assert one.merged(other).merged(one).counts is None


def test_what_a_peer_sends_is_checked_and_cannot_unfold_without_end(monkeypatch):
    monkeypatch.setattr(trees, "MOST_TEXT_BYTES", 1000)
    sound = b'{"sites": {}, "counts": null, "whole": true, "information": null}'
    notes = trees._Concluding("root", None, None, None, None, TypeAdapter(Evidence))
    notes.take(np.frombuffer(zlib.compress(sound), np.uint8))
    assert notes.value.whole
    for data in (sound, zlib.compress(b" " * 1000 + sound), zlib.compress(b'{"sites": 1}')):
        with pytest.raises(ValueError, match="cannot be read"):
            notes.take(np.frombuffer(data, np.uint8))


def test_shifted_classes_are_worse_than_chance_and_a_site_of_one_missed_class_is_not():
    labels = np.arange(60) % 10
    chances = 0.02 + 0.8 * np.eye(10)[labels]
    assert standing(ClassCounts.of(labels, chances).scorecard()) == "better than chance"
    assert standing(ClassCounts.of((labels + 1) % 10, chances).scorecard()) == "worse than chance"
    assert standing(ClassCounts.of([1] * 60, [[0.9, 0.1]] * 60).scorecard()) == "unclear"


def test_gaps_and_rare_categories_are_terms_and_twin_columns_have_no_errors():
    random = np.random.default_rng(0)
    level, gap, (size, twin) = (
        random.integers(3, size=200),
        random.random(200) < 0.2,
        random.normal(size=(2, 200)),
    )
    target = size * ~gap + level + random.normal(size=200)
    inputs = np.c_[np.ones(200), size * ~gap, gap, level == 0, level == 1, twin, twin]
    weights = np.linalg.lstsq(inputs, target, rcond=None)[0][None]
    information = Information.of(inputs, inputs @ weights.T - target[:, None], None)
    columns = [Column("size", (), 10, 2, True), Column("kind", "ab"), Column("x"), Column("copy")]
    terms = coefficients(columns, ["y"], weights, information, None).terms
    names = ["size", "size: (missing)", "kind: b vs a", "kind: (other) vs a"]
    assert [term.term for term in terms[1:5]] == names
    design = np.c_[np.ones(200), 10 + 2 * size * ~gap, gap, level == 1, level == 2, twin]
    fit = sm.OLS(target, design).fit()
    assert [term.value for term in terms[:5]] == pytest.approx(fit.params[:5])
    assert [term.error for term in terms] == pytest.approx([*fit.bse[:5], None, None])
