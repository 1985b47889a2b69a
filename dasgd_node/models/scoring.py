"""A finished model's scores on labelled samples."""

from typing import Any

import numpy as np

from dasgd_node.data.new_labels import parted, target_column, truth_in_array, truth_in_column
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.answers import Labels, OneClass, Quantities, Rule, Threshold
from dasgd_node.models.prediction import Predictor
from dasgd_node.scores.classes import ClassCounts
from dasgd_node.scores.quantities import QuantityCounts
from dasgd_node.scores.scorecard import Scorecard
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
    source = target_column(inputs, card, target) if labels is None else labels
    rule, (prediction, probabilities) = predictor.answers(inputs, threshold)
    classes = list(map(str, rule.classes)) if isinstance(rule, OneClass) else None
    if isinstance(source, np.ndarray):
        truth = truth_in_array(inputs, source, classes)
    else:
        truth, name = truth_in_column(inputs, source, classes), source.name
    answers = prediction.numpy()[truth.labelled]
    if answers.size != truth.values.size:
        found, wanted = (part[0].size for part in (truth.values, answers))
        raise InputError(f"{inputs.where} has {found} targets a sample, and the model has {wanted}")
    with blaming(f"cannot score {inputs.where}"):
        if isinstance(rule, Quantities) or probabilities is None:
            shape = len(answers), -1
            sums = QuantityCounts.of(truth.values.reshape(shape), answers.reshape(shape))
            return sums.scorecard([name] if name and answers.ndim == 1 else None)
        chances = probabilities.numpy()[truth.labelled]
        counts = _counts(rule, truth.values, chances)
        if threshold is not None:
            # The curves rest on the probabilities, and all else on the answers that were given.
            chosen = answers if answers.ndim > 1 else answers[:, None] == range(chances.shape[1])
            decided = _counts(rule, truth.values, chosen)
            counts = decided.model_copy(update={"rankings": counts.rankings})
        return counts.scorecard(classes)


def as_json(scorecard: Scorecard) -> dict[str, Any]:
    """The scores under the keys of summary.json, then with their intervals, classes and curves."""
    return scorecard.values() | scorecard.as_json()


def _counts(rule: Rule, truth: np.ndarray, probabilities: np.ndarray) -> ClassCounts:
    count = ClassCounts.of_labels if isinstance(rule, Labels) else ClassCounts.of
    return count(truth, probabilities)
