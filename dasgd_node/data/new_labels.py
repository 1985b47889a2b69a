"""The true answers that come with new samples: in a column, an array or the folders' names."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from dasgd_node.data import outcomes
from dasgd_node.data.card import RECONSTRUCTION, Card
from dasgd_node.data.cells import Cells, column_key
from dasgd_node.data.image_folders import class_folders, is_image, train_and_test
from dasgd_node.data.new_inputs import NewInputs, as_array, is_array_file, part_of
from dasgd_node.data.npz import TARGETS, as_samples, pick, read_arrays
from dasgd_node.data.targets import Target
from dasgd_node.data.words import vocabulary
from dasgd_node.errors import InputError

log = logging.getLogger("dasgd")

_NAME_IT = "--target, or `target=` in Python"
_RESPELL = "spell it as the model does, or leave the sample out"


@dataclass(frozen=True)
class Truth:
    """`values` belong to the samples that `labelled` marks."""

    values: np.ndarray
    labelled: np.ndarray


def parted(given: Any, card: Card, name: str | None) -> tuple[Any, np.ndarray | None]:
    """The samples, and their labels unless those are in a column. `name` is that of an array."""
    if isinstance(given, tuple) and len(given) == 2 and not isinstance(given[1], dict):
        return given[0], as_array(given[1])
    if not isinstance(given, str | os.PathLike) or not (path := Path(given).expanduser()).exists():
        return given, None
    if path.is_dir():
        train, test = train_and_test(path)
        if part := test or train:
            log.info("scoring the pictures in %s", part)
        files, classes = class_folders(Path(part or path), log.warning)
        return files, classes.to_numpy(zero_copy_only=False)
    if is_image(path.name):
        raise InputError(f"{path} has no label; give a folder with a subfolder for each class")
    if not is_array_file(path):
        return given, None
    arrays, names = read_arrays(path), (name,) if name else (card.target or TARGETS[0], *TARGETS)
    if (labels := pick(arrays, names, part_of(arrays))) is None:
        raise InputError(
            f"{path} has no array `{names[0]}` of labels, only {list(arrays)}; "
            f"save them in one .npz file with the samples, and name another array with {_NAME_IT}"
        )
    return given, labels


def truth_in_outcomes(inputs: NewInputs, card: Card, name: str | None) -> Truth | None:
    """A row of numbers for each sample, or None where the run predicted one column."""
    columns: list[tuple[str, outcomes.Reading]]
    if card.event:
        columns = [(name or str(card.target), outcomes.durations), (card.event, outcomes.events)]
    elif card.targets:
        if name:
            raise InputError(f"this model has several targets, found by name; drop {_NAME_IT}")
        read = outcomes.quantities if card.regression else outcomes.labels
        columns = [(target, read) for target in card.targets]
    elif card.loss == RECONSTRUCTION:
        if not name:
            raise InputError(
                "this model had no target; to score it, name a yes/no column that marks known "
                f"anomalies with {_NAME_IT}"
            )
        columns = [(name, outcomes.labels)]
    else:
        return None
    assert inputs.reader is not None
    labelled, values = outcomes.read_outcomes(inputs.reader, columns, log.warning)
    return Truth(values, labelled)


def target_column(inputs: NewInputs, card: Card, name: str | None) -> Cells:
    """The column `name`, or the one that the run predicted."""
    if inputs.reader is None:
        raise InputError(
            f"{inputs.where} has no labels; give a table, an .npz file, a folder of class folders "
            "or a pair (inputs, targets)"
        )
    table = inputs.reader.table
    if name:
        return table.column(name)
    if card.target and column_key(card.target) in table.columns:
        return table.column(card.target)
    used = {
        column_key(column if isinstance(column, str) else column["name"])
        for column in (card.inputs or {}).get("columns", [])
    }
    spare = {key: cells for key, cells in table.columns.items() if key not in used}
    likely = [key for key in spare if key in TARGETS] or list(spare)
    if card.target or len(likely) != 1:
        lack = f"has no column '{card.target}'" if card.target else "needs a column of true answers"
        others = ", ".join(f"'{cells.name}'" for cells in spare.values()) or "nothing"
        raise InputError(
            f"{inputs.where} {lack}; name it with {_NAME_IT}. "
            f"Beside the model's inputs the table has {others:.300}"
        )
    log.info("'%s' is taken for the target; if it is not, use --target", spare[likely[0]].name)
    return table.column(likely[0])


def truth_in_column(inputs: NewInputs, cells: Cells, classes: Sequence[str] | None) -> Truth:
    """Numbers, or places among the `classes`. Rows without a label are left out."""
    assert inputs.reader is not None
    labelled = inputs.reader.present(cells, numeric=classes is None)
    if classes is None:
        values = inputs.reader.quantities(cells, "number")
    else:
        values = _places(Target(inputs.where, cells.text, None), classes)
        # `NA` may be a class.
        labelled = labelled | (values >= 0)
        if (unknown := labelled & (values < 0)).any():
            raise cells.error(unknown, _no_class(classes), _RESPELL)
    if not labelled.any():
        raise InputError(f"{inputs.where}: the target column '{cells.name}' is empty")
    if not labelled.all():
        count, first = (~labelled).sum(), cells.rows[labelled.argmin()]
        message = f"{count:,} rows have no target and are left out, first row {first}"
        log.warning("%s: %s", inputs.where, message)
    return Truth(values[labelled], labelled)


def truth_in_array(inputs: NewInputs, labels: np.ndarray, classes: Sequence[str] | None) -> Truth:
    """The same from one label, or one row of numbers, for each sample."""
    count, where = len(inputs.names), f"the target of {inputs.where}"
    if labels.shape[:1] != (count,):
        raise InputError(f"{inputs.where} has {count:,} samples, but targets of {labels.shape}")
    labels, every = labels.ravel() if labels.size == count else labels, np.ones(count, bool)
    if labels.dtype.kind not in "USO" or classes is None:
        labels = as_samples(labels, where).numpy().reshape(labels.shape)
    if classes is None:
        return Truth(labels, every)
    if labels.ndim > 1:
        one_hot = labels.shape[1:] == (len(classes),) and np.isin(labels, (0, 1)).all()
        if not (one_hot and (labels.sum(1) == 1).all()):
            raise InputError(f"{where} has several values a sample, and the model gives one class")
        return Truth(labels.argmax(1), every)
    words = labels.astype(str)
    places = _places(Target(where, pa.array(words), None), classes)
    if (places < 0).any():
        first = int(places.argmin())
        sample = f"{inputs.heading} {inputs.names[first]}"
        problem = f"its label '{words[first]:.60}' {_no_class(classes)}"
        raise InputError(f"{sample}: {problem}; {_RESPELL}")
    return Truth(places, every)


def _places(target: Target, classes: Sequence[str]) -> np.ndarray:
    match_case = len(vocabulary(classes, False)) < len(classes)
    return target.encoded(classes, match_case).numpy()


def _no_class(classes: Sequence[str]) -> str:
    known = ", ".join(f"'{name}'" for name in classes)
    return f"is none of the model's classes ({known:.300})"
