"""The table in CSV text: its separator, its header and its rows."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dasgd_node.data.cells import MAX_COLUMNS, Table, column_key, mask
from dasgd_node.data.problems import Problems
from dasgd_node.errors import InputError
from dasgd_node.topology.fields import suggestion

SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
# The header is sought among this many lines.
TOP_LINES = 60
BLOCK_BYTES = 16 << 20
# Reading stops after this many rows with the wrong number of fields.
MOST_RAGGED = 10
_NUMBER = re.compile(r"\s*[-+]?[.,]?\d[\d.,]*(e[-+]?\d+)?\s*")

# A row's fields, and the line on which it ends.
Record = tuple[list[str], int]


def parse_csv(
    content: bytes, file: str, expected: Collection[str], header: bool | None, problems: Problems
) -> Table:
    """The table in UTF-8 text, under the row that has most of the `expected` columns.

    Without a `header`, columns are numbered from 1. None says that there should be one.
    """
    top = list(itertools.islice(_lines(content), TOP_LINES))
    keys = set() if header is False else set(map(column_key, expected))
    separator, records, row = _first_row(top, file, keys)
    if len(names := records[row][0]) > MAX_COLUMNS:
        raise InputError(f"{file} has over {MAX_COLUMNS:,} columns; save it as .npz")
    if header is False:
        # Nothing is taken for a title, since a row of data may be mostly empty.
        names, row = [str(place + 1) for place in range(len(names))], -1
    elif keys:
        if header is None:
            _require_header([fields for fields, _ in records], row, file, keys)
        if keys.isdisjoint(found := list(map(column_key, names))):
            mend = suggestion(name := min(keys), found)
            raise InputError(f"{file} has no column '{name}' in a header row; {mend:.300}")
    body = content[len("".join(top[: records[row][1]]).encode()) :] if row >= 0 else content
    parsed, rows = _parse_body(body, file, separator, len(names), row + 2, problems)
    if b'"' in body and any(pc.any(pc.match_substring(text, "\n")).as_py() for text in parsed):
        _refuse_open_quotes(body, file, separator, row + 2)
    table = Table(file, f"CSV with {SEPARATORS[separator]}", separator=separator)
    for name, text in zip(names, parsed, strict=True):
        with problems.noting():
            table.add(name, text, rows)
    texts = [cells.text for cells in table.columns.values()]
    keep = mask(reduce(pc.or_, (pc.not_equal(text, "") for text in texts))).copy()
    if len(keep) and len(texts) > 1:
        # A row of units, where no column has one.
        keep[0] = any(text[0].as_py().strip("-") for text in texts)
    return table.where(keep)


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")


def _records(top: list[str], separator: str) -> list[Record]:
    """Up to any that cannot be read."""
    reader = csv.reader(top, delimiter=separator, skipinitialspace=True)
    records = []
    try:
        for record in reader:
            records.append((record, reader.line_num))
    except csv.Error:
        pass
    return records


def _first_row(top: list[str], file: str, expected: set[str]) -> tuple[str, list[Record], int]:
    """The separator, the records under it, and the place of the table's first one."""
    candidates = []
    for separator in SEPARATORS:
        records = _records(top, separator)
        filled = [sum(bool(cell.strip()) for cell in record) for record, _ in records]
        widths = Counter(len(record) for (record, _), n in zip(records, filled, strict=True) if n)
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        for place, (record, _) in enumerate(records):
            if keys := set(map(column_key, record)) - {""}:
                # Titles and export details are narrower than the table, or mostly empty.
                full = len(record) >= usual and 2 * filled[place] > max(filled)
                # Decimal commas also part a row of numbers, but leave the true separator in it.
                clean = usual > 1 and not re.search(r"\d[;\t|]-?\d", "\0".join(record))
                rank = len(expected & keys), full, clean, usual * full, -place
                candidates.append((rank, (separator, records, place)))
    if not candidates:
        raise InputError(f"{file} is empty")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _require_header(rows: list[list[str]], row: int, file: str, expected: set[str]) -> None:
    """A row is data, and no header, if it has numbers just where a row below has them."""
    names, *below = (fields for fields in rows[row:] if len(fields) == len(rows[row]))
    numeric, *others = ([bool(_NUMBER.fullmatch(c)) for c in fields] for fields in (names, *below))
    named = any(key in expected and not _NUMBER.fullmatch(key) for key in map(column_key, names))
    # pandas numbers the columns that have no names.
    counts = (list(map(str, range(start, start + len(names)))) for start in (0, 1))
    if any(numeric) and numeric in others and not named and (row or names not in counts):
        raise InputError(
            f"{file} has no header row, as {', '.join(names):.60} looks like data; add one, or set "
            f"`header: false` and name the columns by position, as in `target: {len(names)}`. "
            "If that row is the header, set `header: true`"
        )


def _parse_body(
    body: bytes, file: str, separator: str, width: int, first_row: int, problems: Problems
) -> tuple[list[pa.Array], np.ndarray]:
    skipped: list[int] = []
    ragged: list[str] = []

    def odd_row(row: Any) -> str:
        skipped.append(row.number - 1)
        if row.text.replace(separator, "").strip():
            ragged.append(
                f"{file}, row {first_row + row.number - 1}: {row.actual_columns} fields where the "
                f"header has {width}, in {row.text!r:.60}; complete or delete the row, and put "
                f"quotes around any value that holds {separator!r}"
            )
        return "skip" if len(ragged) < MOST_RAGGED else "error"

    if f'{separator} "'.encode() in body:
        # Arrow honours a quote only straight after the separator.
        quoted = rf'(?<![^\r\n{separator}]) *((?:"[^"]*")+)'
        body = re.sub(quoted.encode(), rb"\1", body)
    names = list(map(str, range(width)))
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(body or b"\n"),
            # Rows are numbered only when they are read by one thread.
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=odd_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
        )
    except pa.ArrowInvalid as error:
        cause = "the rows below were not read" if len(ragged) == MOST_RAGGED else error
        raise InputError(f"{file} cannot be read as CSV: {cause}") from None
    finally:
        problems.extend(ragged)
    rows = first_row + np.delete(np.arange(len(table) + len(skipped)), skipped)
    return [pc.utf8_trim_whitespace(text).combine_chunks() for text in table.columns], rows


def _refuse_open_quotes(body: bytes, file: str, separator: str, row: int) -> None:
    """Arrow would take the rows after a quote that is never closed for one long value."""
    try:
        for _ in csv.reader(_lines(body), delimiter=separator, skipinitialspace=True, strict=True):
            row += 1
    except csv.Error as error:
        limit = f" within {csv.field_size_limit():,} characters" * ("limit" in str(error))
        problem = f'a value opens with " and is not closed{limit}'
        raise InputError(f"{file}, row {row}: {problem}") from None
