"""A model's answers as named columns of plain Python values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

from dasgd_node.data.card import Card
from dasgd_node.data.new_inputs import NewInputs
from dasgd_node.errors import InputError
from dasgd_node.models.answers import OneClass, Quantities, Threshold
from dasgd_node.models.prediction import Predictor

PREDICTION = "prediction"
# That of the predicted class.
PROBABILITY = "probability"

Columns = dict[str, list[Any]]


def predicted_columns(
    predictor: Predictor,
    inputs: NewInputs,
    probabilities: bool,
    threshold: Threshold | None,
    keep: Sequence[str],
) -> Columns:
    """Where each sample is from, its cells in the columns to `keep`, and the answers."""
    kept = _kept(inputs, keep)
    if not predictor.card.generates:
        answers = _answers(predictor, inputs, probabilities, threshold)
    elif probabilities or threshold is not None:
        raise InputError("a language model continues texts, and has no classes' probabilities")
    else:
        answers = {PREDICTION: list(predictor.continuations(inputs))}
    columns: Columns = {inputs.heading: list(inputs.names)}
    for name, cells in kept.items():
        while name in columns or name in answers:
            name = f"input_{name}"
        columns[name] = cells
    return columns | answers


def bare_predictions(columns: Columns, card: Card) -> list[Any]:
    """For each sample its prediction, or those of several targets by name."""
    if not card.targets:
        return columns[PREDICTION]
    rows = zip(*(columns[f"{PREDICTION}_{name}"] for name in card.targets), strict=True)
    return [dict(zip(card.targets, row, strict=True)) for row in rows]


def _kept(inputs: NewInputs, keep: Sequence[str]) -> Columns:
    if not keep:
        return {}
    if inputs.reader is None:
        raise InputError(f"{inputs.where} is no table, so it has no column '{keep[0]}' to keep")
    found = (inputs.reader.table.column(name) for name in keep)
    return {cells.name: cells.text.to_pylist() for cells in found}


def _answers(
    predictor: Predictor, inputs: NewInputs, probabilities: bool, threshold: Threshold | None
) -> Columns:
    rule, (prediction, each) = predictor.answers(inputs, threshold)
    targets = predictor.card.targets
    if isinstance(rule, Quantities) or each is None:
        if probabilities:
            raise InputError("probabilities are for classes, and this model predicts numbers")
        if targets:
            return _by_name(PREDICTION, targets, _without_false_digits(prediction.T))
        return {PREDICTION: _without_false_digits(prediction)}
    if isinstance(rule, OneClass):
        labels = np.array(rule.classes, object)[prediction.numpy()].tolist()
        chosen = each.gather(1, prediction[:, None]).flatten()
        columns = {PREDICTION: labels, PROBABILITY: chosen.tolist()}
    elif targets:
        columns = _by_name(PREDICTION, targets, prediction.T.tolist())
    else:
        chosen = each.where(prediction == 1, 1 - each)
        columns = {PREDICTION: prediction.tolist(), PROBABILITY: chosen.tolist()}
    if probabilities:
        columns |= _by_name(PROBABILITY, rule.classes, each.T.tolist())
    return columns


def _by_name(heading: str, names: Sequence[str | int], columns: list[list[Any]]) -> Columns:
    return {f"{heading}_{name}": column for name, column in zip(names, columns, strict=True)}


def _without_false_digits(values: Tensor) -> list[Any]:
    """Through text, so that float32 shows the digits it has and no more."""
    text = pa.array(values.flatten().numpy()).cast(pa.string())
    return text.cast(pa.float64()).to_numpy().reshape(values.shape).tolist()
