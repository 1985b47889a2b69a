"""Using a finished run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dasgd_node.api.isolation import isolated_from_caller
from dasgd_node.errors import InputError
from dasgd_node.models.answers import Threshold
from dasgd_node.models.prediction import Predictor
from dasgd_node.node.folder import MODEL
from dasgd_node.topology.data import Decimal

Location = str | os.PathLike[str]


def weights_of(run: Location) -> Path:
    """The weights file of a peer's folder, or of any peer below a whole run's."""
    path = Path(run).expanduser()
    candidates = [path] if path.name == MODEL else [path / MODEL, *sorted(path.glob(f"*/{MODEL}"))]
    if found := next((file for file in candidates if file.is_file()), None):
        return found
    raise InputError(f"{path} holds no {MODEL}; give the folder DIR/ID of a run that has finished")


def load_model(run: Location, *, model: nn.Module | None = None) -> nn.Module:
    """A finished run's model, on the CPU and in evaluation mode.

    `model` is needed only if the run was given a module from Python. It is copied, not changed.
    """
    with isolated_from_caller():
        return Predictor(weights_of(run), model).model


def predict(
    run: Location,
    inputs: Any,
    *,
    model: nn.Module | None = None,
    decimal: Decimal | None = None,
    probabilities: bool = False,
    threshold: Threshold | None = None,
    keep: str | Sequence[str] = (),
) -> list[Any]:
    """One prediction a sample, in the order of `inputs`: a class label or a number.

    `inputs` is a CSV, image or NumPy file, a folder or list of images, a list of dicts, a
    DataFrame or an array. It is preprocessed as the run's own data was. A text model also takes
    a JSON Lines file or a list of texts, and a language model answers with what follows each.

    With `probabilities`, or columns of `inputs` to `keep`, each sample gets a dict of the columns
    that `dasgd predict` writes. `threshold` is the probability from which the second of two
    classes is predicted, or `{class: probability}`.
    """
    from dasgd_node.models.predicted_columns import PREDICTION, predicted_columns

    keep = [keep] if isinstance(keep, str) else list(keep)
    with isolated_from_caller():
        predictor = Predictor(weights_of(run), model)
        samples = predictor.read(inputs, decimal, keep)
        columns = predicted_columns(predictor, samples, probabilities, threshold, keep)
    if not (probabilities or keep):
        return columns[PREDICTION]
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
