"""New rows, texts, images or arrays, encoded as a finished run encoded its own."""

import math
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.card import Card
from dasgd_node.data.cells import Table, column_key
from dasgd_node.data.columns import ColumnReader
from dasgd_node.data.csv_file import parse_table, read_bytes
from dasgd_node.data.image_folders import ImageFiles, image_files, is_image
from dasgd_node.data.npz import INPUTS, TARGETS, as_samples, pick, read_arrays
from dasgd_node.data.source import Arrays, Examples
from dasgd_node.data.table_encoding import TableEncoding
from dasgd_node.data.text import TextEncoding, TextRows, text_columns
from dasgd_node.data.typed_tables import frame_table
from dasgd_node.errors import InputError, blaming
from dasgd_node.topology.data import Decimal

# What messages call samples that are in no file.
GIVEN = "the input"


@dataclass(frozen=True)
class NewInputs:
    """Samples with a dummy target. `names` say where each is from: its row, file or index.

    Samples from a table have a `reader` of all its columns.
    """

    examples: Examples
    where: str
    heading: str
    names: Sequence[int | str]
    encoding: TableEncoding | ArrayEncoding | None = None
    reader: ColumnReader | None = None


def encoding_of(card: Card) -> TableEncoding | ArrayEncoding | None:
    """How a run that is not on text read its samples, unless the user's code did."""
    if not card.inputs:
        return None
    with blaming("the run's model.json is damaged"):
        kind = TableEncoding if card.inputs.get("kind") == "table" else ArrayEncoding
        return kind.model_validate(card.inputs)


def new_inputs(
    card: Card, given: Any, decimal: Decimal | None, others: Collection[str] = ()
) -> NewInputs:
    """`given` is a path, a list of image paths, a list of dicts, a DataFrame or an array.

    Where a table of numbers stands for arrays, its columns `others` are no part of a sample.
    """
    given = [given] if isinstance(given, str | os.PathLike | Mapping) else given
    if isinstance(given, list | tuple) and not given:
        raise InputError("there is nothing to predict")
    listed = isinstance(given, list | tuple) and isinstance(given[0], str | os.PathLike)
    paths = [Path(path).expanduser() for path in given] if listed else []
    if absent := [path for path in paths if not path.exists()]:
        raise InputError(f"cannot read {absent[0]}: there is no such file or folder")
    pictured = any(path.is_dir() or is_image(path.name) for path in paths)
    if len(paths) > 1 and not pictured:
        raise InputError("give one CSV or NumPy file at a time")
    if isinstance(encoding := encoding_of(card), TableEncoding):
        if pictured or any(is_array_file(path) for path in paths):
            raise InputError(f"this run was trained on CSV rows, and {paths[0]} is not a CSV file")
        return _rows(encoding, paths[0] if paths else given, decimal)
    if pictured:
        return _images(encoding, paths)
    shape, where = encoding.shape if encoding else card.shape, str(paths[0]) if paths else GIVEN
    if paths and not is_array_file(paths[0]):
        table = _table_of(paths[0], ())
        reader = ColumnReader(table, None, decimal or table.decimal)
        return replace(_arrays(encoding, shape, _numbers_in(reader, others), where), reader=reader)
    return _arrays(encoding, shape, _samples_in(paths[0]) if paths else as_array(given), where)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() in (".npz", ".npy")


def new_texts(card: Card, given: Any, tokenizer: Any, decimal: Decimal | None) -> NewInputs:
    """`given` is a CSV or JSON Lines file, a list of texts or of dicts, or a DataFrame."""
    with blaming("the run's model.json is damaged"):
        encoding = TextEncoding.model_validate(card.inputs)
    encoding.fixed_length, names = False, encoding.columns
    given = [Path(given)] if isinstance(given, str | os.PathLike) else given
    given = [given] if isinstance(given, Mapping) else given
    if not (isinstance(given, list | tuple) or hasattr(given, "columns")) or not len(given):
        raise InputError("give a CSV or JSON Lines file, a list of texts or dicts, or a DataFrame")
    listed = isinstance(given, list | tuple)
    if listed and all(isinstance(text, str) for text in given):
        if len(names) > 1:
            raise InputError(f"this run takes pairs of texts; give dicts with the keys {names}")
        texts = [pa.array([text.strip() for text in given], pa.large_string())]
        rows, reader = list(range(len(given))), None
    else:
        if listed and isinstance(given[0], os.PathLike):
            if len(given) > 1:
                raise InputError("give one table at a time")
            given = Path(given[0]).expanduser()
        table = _table_of(given, names)
        texts, rows = text_columns(table, names), table.rows.tolist()
        reader = ColumnReader(table, None, decimal or table.decimal)
    examples = TextRows(texts, torch.zeros(len(rows)), tokenizer, encoding)
    return NewInputs(examples, reader.table.file if reader else GIVEN, "row", rows, reader=reader)


def _rows(encoding: TableEncoding, given: Any, decimal: Decimal | None) -> NewInputs:
    names = [feature.name for feature in encoding.columns]
    table = _table_of(given, names, encoding.header)
    rows = np.arange(len(table.rows))
    reader = ColumnReader(table, encoding.missing, decimal or table.decimal)
    examples = encoding.rows(reader, rows, torch.zeros(len(rows)))
    return NewInputs(examples, table.file, "row", table.rows.tolist(), encoding, reader)


def _table_of(given: Any, expected: Collection[str], header: bool | None = None) -> Table:
    """From a file, a DataFrame or a list of dicts."""
    if isinstance(given, Path):
        return parse_table(read_bytes(given), str(given), expected, header)
    if isinstance(given, Sequence) and all(isinstance(row, Mapping) for row in given):
        names = dict.fromkeys(name for row in given for name in row)
        given = {str(name): [_written(row.get(name)) for row in given] for name in names}
    elif not hasattr(given, "columns"):
        raise InputError("this run takes a table's file, a list of dicts or a pandas DataFrame")
    with blaming(f"cannot read {GIVEN}"):
        table = frame_table(given, GIVEN)
    if not table.columns or not len(table.rows):
        raise InputError("there is nothing to predict")
    return table


def _written(value: Any) -> str:
    absent = not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")
    return "" if absent else str(value)


def _images(encoding: ArrayEncoding | None, paths: list[Path]) -> NewInputs:
    if encoding is None or encoding.white is None:
        raise InputError(
            "this run has no saved way to read image files; "
            "give arrays like those it was trained on, as .npy or .npz"
        )
    files = [f for path in paths for f in (image_files(path) if path.is_dir() else [str(path)])]
    if not files:
        raise InputError(f"{paths[0]} holds no images")
    examples = ImageFiles(files, torch.zeros(len(files)), encoding)
    return NewInputs(examples, str(paths[0]), "file", files, encoding)


def as_array(given: Any) -> np.ndarray:
    with blaming("the input must be a path or an array"):
        return given.numpy(force=True) if isinstance(given, torch.Tensor) else np.asarray(given)


def _samples_in(path: Path) -> np.ndarray:
    arrays = read_arrays(path)
    if (found := pick(arrays, INPUTS, part_of(arrays))) is not None:
        return found
    if len(arrays) != 1:
        raise InputError(f"{path} needs an array `x`; it has {list(arrays)}")
    return next(iter(arrays.values()))


def part_of(arrays: dict[str, np.ndarray]) -> str:
    """An archive that has a test set stands for that."""
    return "train" if pick(arrays, INPUTS, "test") is None else "test"


def _numbers_in(reader: ColumnReader, others: Collection[str]) -> np.ndarray:
    table, path = reader.table, reader.table.file
    # pandas numbers the columns that have no names.
    numbered = list(table.columns) == list(map(str, range(len(table.columns))))
    if not numbered and all(re.fullmatch(r"[-+]?[.,]?\d[-+\d.,e]*", key) for key in table.columns):
        raise InputError(f"{path} needs a header row above its numbers")
    spared = {*TARGETS, *map(column_key, others)}
    columns = [cells for key, cells in table.columns.items() if key not in spared]
    if not columns:
        raise InputError(f"{path} has only a target column")
    return np.stack([reader.numbers.read(cells, "correct it") for cells in columns], axis=1)


def _arrays(
    encoding: ArrayEncoding | None, shape: list[int] | None, values: np.ndarray, where: str
) -> NewInputs:
    samples = as_samples(values, where)
    found = list(samples.shape[1:])
    if shape and found != shape:
        flat = found == [math.prod(shape)]
        if not flat and [n for n in found if n > 1] != [n for n in shape if n > 1]:
            raise InputError(f"{where} has samples of shape {found}, and the run takes {shape}")
        samples = samples.reshape(-1, *shape)
    examples = Arrays((samples, torch.zeros(len(samples))), encoding.inputs if encoding else None)
    return NewInputs(examples, where, "sample", range(len(samples)), encoding)
