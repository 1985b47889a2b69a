"""A finished model's scores on labelled samples."""

from typing import Any

import numpy as np

from dasgd_node.data.card import COX, RECONSTRUCTION
from dasgd_node.data.new_labels import (
    parted,
    target_column,
    truth_in_array,
    truth_in_column,
    truth_in_outcomes,
)
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.answers import Labels, OneClass, Quantities, Rule, Threshold
from dasgd_node.models.prediction import Predictor
from dasgd_node.scores.classes import ClassCounts
from dasgd_node.scores.quantities import QuantityCounts
from dasgd_node.scores.ranking import Ranking
from dasgd_node.scores.scorecard import Scorecard
from dasgd_node.scores.survival import SurvivalCounts
from dasgd_node.scores.wording import LEADING
from dasgd_node.topology.data import Decimal


def scorecard_of(
    predictor: Predictor,
    given: Any,
    target: str | None,
    threshold: Threshold | None,
    decimal: Decimal | None,
) -> Scorecard:
    """`target` names the column or array of true answers, where it is not the run's own."""
    card = predictor.card
    if card.generates:
        raise InputError("a language model continues texts, so there are no answers to score")
    samples, labels = parted(given, card, target)
    name = target or card.target
    inputs = predictor.read(samples, decimal, [name] if name else [])
    rule, (prediction, probabilities) = predictor.answers(inputs, threshold)
    classes = list(map(str, rule.classes)) if isinstance(rule, OneClass) else None
    if labels is not None:
        truth = truth_in_array(inputs, labels, classes)
    elif outcomes := truth_in_outcomes(inputs, card, target):
        truth = outcomes
    else:
        column = target_column(inputs, card, target)
        truth, name = truth_in_column(inputs, column, classes), column.name
    answers = prediction.numpy()[truth.labelled]
    found, wanted = truth.values[0].size, 2 if card.loss == COX else answers[0].size
    if found != wanted:
        raise InputError(f"{inputs.where} has {found} targets a sample, and the model has {wanted}")
    with blaming(f"cannot score {inputs.where}"):
        if card.loss == COX:
            return SurvivalCounts.of(truth.values[:, 0], truth.values[:, 1], answers).scorecard()
        if card.loss == RECONSTRUCTION:
            return _anomaly_scorecard(truth.values.ravel() > 0.5, answers)
        if isinstance(rule, Quantities) or probabilities is None:
            shape = len(answers), -1
            sums = QuantityCounts.of(truth.values.reshape(shape), answers.reshape(shape))
            return sums.scorecard([name] if name and answers.ndim == 1 else card.targets)
        chances = probabilities.numpy()[truth.labelled]
        counts = _counts(rule, truth.values, chances)
        if threshold is not None:
            # The curves rest on the probabilities, and all else on the answers that were given.
            chosen = answers if answers.ndim > 1 else answers[:, None] == range(chances.shape[1])
            decided = _counts(rule, truth.values, chosen)
            counts = decided.model_copy(update={"rankings": counts.rankings})
        return counts.scorecard(classes or card.targets)


def as_json(scorecard: Scorecard) -> dict[str, Any]:
    """The scores under the keys of summary.json, then with their intervals, classes and curves."""
    return scorecard.values() | scorecard.as_json()


def _anomaly_scorecard(known: np.ndarray, scores: np.ndarray) -> Scorecard:
    """How well the scores rank the known anomalies first. They are no probabilities."""
    if known.all() or not known.any():
        raise ValueError("it needs both rows that are marked as anomalies and rows that are not")
    ranks = np.unique(scores, return_inverse=True)[1]
    found = Ranking.of(known, ranks / len(ranks)).scores()
    kept = {key: score for key, score in found.items() if key in LEADING["anomalies"]}
    return Scorecard(task="anomalies", samples=len(known), scores=kept)


def _counts(rule: Rule, truth: np.ndarray, probabilities: np.ndarray) -> ClassCounts:
    count = ClassCounts.of_labels if isinstance(rule, Labels) else ClassCounts.of
    return count(truth, probabilities)
