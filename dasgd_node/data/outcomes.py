"""Targets that take several columns: a time and its event, several quantities, or labels."""

from collections.abc import Callable, Sequence

import numpy as np

from dasgd_node.data.cells import Cells
from dasgd_node.data.columns import ColumnReader
from dasgd_node.data.problems import Problems
from dasgd_node.data.words import Categorical, word_key
from dasgd_node.errors import InputError

# Reads cells that all hold a value.
Reading = Callable[[ColumnReader, Cells], np.ndarray]

_YES = ("1", "yes", "y", "true", "t", "ja", "oui", "positive", "pos")
_NO = ("0", "no", "n", "false", "f", "nein", "non", "negative", "neg")
_LABELS = dict.fromkeys(_YES, 1.0) | dict.fromkeys(_NO, 0.0)
_EVENTS = (
    _LABELS
    | dict.fromkeys(("event", "dead", "died", "death", "deceased"), 1.0)
    | dict.fromkeys(("censored", "alive", "living"), 0.0)
)


def quantities(reader: ColumnReader, cells: Cells) -> np.ndarray:
    return reader.numbers.read(cells, "correct it, or list it under data.missing")


def durations(reader: ColumnReader, cells: Cells) -> np.ndarray:
    mend = "give the time until the event or the end of follow-up, such as a number of days"
    values = reader.numbers.read(cells, mend)
    if (values < 0).any():
        raise cells.error(values < 0, "is a negative time", mend)
    return values


def labels(reader: ColumnReader, cells: Cells) -> np.ndarray:
    return _flags(cells, _LABELS, "write 1 or 0, yes or no, or true or false")


def events(reader: ColumnReader, cells: Cells) -> np.ndarray:
    return _flags(cells, _EVENTS, "write 1 or yes for the event, and 0 or no for a censored row")


def read_outcomes(
    reader: ColumnReader, columns: Sequence[tuple[str, Reading]], warn: Callable[[str], None]
) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the rows that have all of `columns`, and those rows' values side by side."""
    table, problems = reader.table, Problems()
    found = [table.column(name) for name, _ in columns]
    whole = np.all([reader.filled(cells) for cells in found], 0)
    names = " and ".join(f"'{cells.name}'" for cells in found)
    if not whole.any():
        raise InputError(f"{table.file}: no row has a value under {names:.300}")
    if not whole.all():
        count, first = (~whole).sum(), table.rows[whole.argmin()]
        warn(f"{table.file}: {count:,} rows lack a target and are left out, first row {first}")
    values = []
    for cells, (_, read) in zip(found, columns, strict=True):
        with problems.noting():
            values.append(read(reader, cells.where(whole)))
    problems.refuse()
    return whole, np.stack(values, 1)


def _flags(cells: Cells, meanings: dict[str, float], mend: str) -> np.ndarray:
    words = Categorical.of(cells.text)
    known = [meanings.get(word_key(word, False), np.nan) for word in words.spellings]
    values: np.ndarray = np.array(known)[words.codes]
    if np.isnan(values).any():
        raise cells.error(np.isnan(values), "is neither yes nor no", mend)
    return values
