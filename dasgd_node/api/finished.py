"""Using a finished run."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dasgd_node.api.isolation import isolated_from_caller
from dasgd_node.data.card import MODEL, Card, finished_folders
from dasgd_node.errors import InputError
from dasgd_node.models.answers import Threshold
from dasgd_node.models.exporting import write_model
from dasgd_node.models.prediction import Predictor
from dasgd_node.node.folder import storing
from dasgd_node.topology.data import Decimal

Location = str | os.PathLike[str]


def weights_of(run: Location) -> Path:
    """The weights file of a peer's folder, or of any peer below a whole run's."""
    path = Path(run).expanduser()
    if path.name == MODEL and path.is_file():
        return path
    if folders := finished_folders(path):
        return folders[0] / MODEL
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

    The number is a risk for survival, and a score for anomaly detection. A run on several target
    columns gives a dict by their names.

    `inputs` is a CSV, image or NumPy file, a folder or list of images, a list of dicts, a
    DataFrame or an array. It is preprocessed as the run's own data was. A text model also takes
    a JSON Lines file or a list of texts, and a language model answers with what follows each.

    With `probabilities`, or columns of `inputs` to `keep`, each sample gets a dict of the columns
    that `dasgd predict` writes. `threshold` is the probability from which the second of two
    classes is predicted, or `{class: probability}`.
    """
    from dasgd_node.models.predicted_columns import bare_predictions, predicted_columns

    keep = [keep] if isinstance(keep, str) else list(keep)
    with isolated_from_caller():
        predictor = Predictor(weights_of(run), model)
        samples = predictor.read(inputs, decimal, keep)
        columns = predicted_columns(predictor, samples, probabilities, threshold, keep)
    if not (probabilities or keep):
        return bare_predictions(columns, predictor.card)
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def evaluate(
    run: Location,
    data: Any,
    *,
    target: str | None = None,
    model: nn.Module | None = None,
    decimal: Decimal | None = None,
    threshold: Threshold | None = None,
) -> dict[str, Any]:
    """A finished model's scores on labelled `data`, as `dasgd evaluate --json` prints them.

    `data` is a table, list of dicts or DataFrame with the column `target`, an .npz file, a folder
    of class folders, or a pair of anything that `predict` takes and its true answers.
    """
    from dasgd_node.models.scoring import as_json, scorecard_of

    with isolated_from_caller():
        predictor = Predictor(weights_of(run), model)
        return as_json(scorecard_of(predictor, data, target, threshold, decimal))


def export(
    run: Location,
    out: Location,
    *,
    model: nn.Module | None = None,
    shape: Sequence[int] | None = None,
    merge: bool = False,
    threshold: Threshold | None = None,
) -> None:
    """Write ONNX if `out` ends in .onnx, and else a Hugging Face or timm model's folder.

    `shape` is that of one sample, for a run that took them from the user's own code.
    """
    with isolated_from_caller():
        write_export(run, Path(out).expanduser(), model, shape, merge, threshold)


def write_export(
    run: Location,
    out: Path,
    model: nn.Module | str | None,
    shape: Sequence[int] | None,
    merge: bool,
    threshold: Threshold | None,
) -> str:
    """Return how to use `out`, which appears whole or not at all. `model` may name a factory."""
    weights = weights_of(run)
    if os.path.lexists(out):
        raise InputError(f"{out} exists, and export never overwrites; give a new name")
    like, factory = (None, model) if isinstance(model, str) else (model, None)
    predictor, card = Predictor(weights, like, factory), Card.read(weights.parent)
    if shape is not None and not (card.shape or card.inputs):
        if not isinstance(shape, Sequence) or not all(isinstance(n, int) and n > 0 for n in shape):
            raise InputError(f"a sample's shape is like (3, 32, 32), not {shape!r}")
        card = card.model_copy(update={"shape": list(shape)})
    with storing(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=out.parent) as scratch:
            draft = Path(scratch, out.name)
            usage = write_model(predictor, card, draft, out, merge, threshold)
            draft.rename(out)
    return usage
