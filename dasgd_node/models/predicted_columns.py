"""A model's answers as named columns of plain Python values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from torch import Tensor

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
    if isinstance(rule, Quantities) or each is None:
        if probabilities:
            raise InputError("probabilities are for classes, and this model predicts numbers")
        return {PREDICTION: _without_false_digits(prediction)}
    if isinstance(rule, OneClass):
        labels = np.array(rule.classes, object)[prediction.numpy()].tolist()
        chosen = each.gather(1, prediction[:, None]).flatten()
    else:
        labels, chosen = prediction.tolist(), each.where(prediction == 1, 1 - each)
    columns = {PREDICTION: labels, PROBABILITY: chosen.tolist()}
    if probabilities:
        names = (f"{PROBABILITY}_{name}" for name in rule.classes)
        columns |= zip(names, each.T.tolist(), strict=True)
    return columns


def _without_false_digits(values: Tensor) -> list[Any]:
    """Through text, so that float32 shows the digits it has and no more."""
    text = pa.array(values.flatten().numpy()).cast(pa.string())
    return text.cast(pa.float64()).to_numpy().reshape(values.shape).tolist()
