"""A CSV or JSON Lines file as named columns of text, however it was saved."""

import codecs
import csv
import io
import itertools
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dasgd_node.errors import InputError
from dasgd_node.topology.data import Decimal
from dasgd_node.topology.fields import suggestion

MAX_BYTES = 4 << 30
MAX_COLUMNS = 50_000
SEPARATORS = ",;\t|"
# The header is sought among this many lines.
TOP_LINES = 60
BLOCK_BYTES = 16 << 20
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt", re.IGNORECASE)


def column_key(name: str) -> str:
    """What is left of a column's name without case, accents' encoding, or the kind of space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


@dataclass(frozen=True)
class Cells:
    """One column's text, trimmed. `rows` numbers the cells as a spreadsheet would."""

    file: str
    name: str
    text: pa.Array
    rows: np.ndarray

    def error(self, place: int, problem: str) -> InputError:
        value = self.text[int(place)].as_py()
        where = f"{self.file}, row {self.rows[place]}, column '{self.name}'"
        return InputError(f"{where}: {value!r:.60} {problem}")

    def where(self, keep: np.ndarray) -> "Cells":
        if keep.all():
            return self
        return Cells(self.file, self.name, self.text.filter(keep), self.rows[keep])


@dataclass(frozen=True)
class Table:
    """Columns by their `column_key`, in the file's order.

    Only JSON fixes the `decimal` mark, and has `nested` columns, by the first row that is so.
    """

    file: str
    separator: str
    columns: dict[str, Cells]
    decimal: Decimal | None = None
    nested: dict[str, int] = field(default_factory=dict)

    @property
    def rows(self) -> np.ndarray:
        return next(iter(self.columns.values())).rows

    def column(self, name: str) -> Cells:
        if (key := column_key(name)) not in self.columns:
            mend = suggestion(key, self.columns)
            raise InputError(f"{self.file} has no column '{name}'; {mend:.300}")
        if key in self.nested:
            raise InputError(
                f"{self.file}, row {self.nested[key]}: '{name}' holds a list or an object, "
                "where one text or number is needed"
            )
        return self.columns[key]

    def where(self, keep: np.ndarray) -> "Table":
        columns = {key: cells.where(keep) for key, cells in self.columns.items()}
        return replace(self, columns=columns)


def mask(booleans: pa.Array) -> np.ndarray:
    return np.asarray(booleans.fill_null(False))


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB; read it with a data factory")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def parse_table(content: bytes, file: str, expected: Collection[str]) -> Table:
    """The table under the first row that looks like a header with the `expected` columns."""
    try:
        top = list(itertools.islice(_lines(content), TOP_LINES))
        separator, header, row, line = _find_header(top, file, set(map(column_key, expected)))
        body = content[content.index(head := "".join(top[:line]).encode()) + len(head) :]
        parsed, rows = _parse_body(body, file, separator, len(header), row + 1)
    except (UnicodeDecodeError, pa.ArrowInvalid) as error:
        if isinstance(error, UnicodeDecodeError) or "UTF8" in str(error):
            raise InputError(f"{file} is not UTF-8 text; save it as CSV UTF-8") from None
        raise InputError(f"{file} cannot be read as CSV: {error}") from None
    if b'"' in body and any(pc.any(pc.match_substring(text, "\n")).as_py() for text in parsed):
        _refuse_open_quotes(body, file, separator, row + 1)
    columns: dict[str, Cells] = {}
    for name, text in zip(header, parsed, strict=True):
        if (key := column_key(name)) in columns:
            raise InputError(f"{file}, row {row}: two columns are named '{name}'; rename one")
        # A column without a name is a saved index, or follows a trailing separator.
        if key:
            columns[key] = Cells(file, name.strip(), text, rows)
    filled = reduce(pc.or_, (pc.not_equal(cells.text, "") for cells in columns.values()))
    keep = mask(filled).copy()
    # A row of units, where no column has one.
    keep[:1] &= len(columns) == 1 or any(
        cells.text[0].as_py().strip("-") for cells in columns.values()
    )
    table = Table(file, separator, columns).where(keep)
    if not len(table.rows):
        raise InputError(f"{file} has a header but no rows")
    _refuse_totals(table)
    return table


def parse_rows(content: bytes, file: str, expected: Collection[str]) -> Table:
    """The table in a CSV file, or in one that has a JSON object on each line."""
    content = content.removeprefix(codecs.BOM_UTF8)
    if not (file.lower().endswith((".jsonl", ".ndjson", ".json")) or re.match(rb"\s*{", content)):
        return parse_table(content, file, expected)
    lines = enumerate(content.splitlines(), 1)
    records = {row: _json_record(line, f"{file}, row {row}") for row, line in lines if line.strip()}
    if not (names := {key: name for r in records.values() for key, (name, _) in r.items()}):
        raise InputError(f"{file} is empty")
    if len(names) * len(records) > max(len(content), MAX_COLUMNS):
        raise InputError(f"{file} has {len(names):,} different keys; give all rows the same ones")
    columns, nested, rows = {}, {}, np.array(list(records))
    for key, name in names.items():
        values = [record.get(key, (name, ""))[1] for record in records.values()]
        if None in values:
            nested[key] = int(rows[values.index(None)])
        text = pa.array(values, pa.large_string()).fill_null("")
        columns[key] = Cells(file, name, pc.utf8_trim_whitespace(text), rows)
    return Table(file, ",", columns, "point", nested)


def _json_record(line: bytes, where: str) -> dict[str, tuple[str, str | None]]:
    """By `column_key`, each name and its value as text, or None for a list or an object."""
    try:
        pairs = json.loads(
            line.decode(),
            object_pairs_hook=tuple,
            parse_int=str,
            parse_float=str,
            parse_constant=str,
        )
        if not isinstance(pairs, tuple):
            raise ValueError("it is no object")
        record: dict[str, tuple[str, str | None]] = {}
        for name, value in pairs:
            if (key := column_key(name)) in record:
                raise InputError(f"{where}: two keys are named '{name}'; rename one")
            text = "" if value is None else str(value).lower() if isinstance(value, bool) else value
            record[key] = name.strip(), text if isinstance(text, str) else None
            # An escape can spell half of a character, which is no text.
            f"{name}{text}".encode()
        return record
    except UnicodeError:
        raise InputError(f"{where} is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", error)
        raise InputError(f"{where}: {why}; JSON Lines has one whole {{...}} on each line") from None


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig", newline="")


def _records(top: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Each record with the line on which it ends, up to any that cannot be read."""
    reader = csv.reader(top, delimiter=separator, skipinitialspace=True)
    records = []
    try:
        for record in reader:
            records.append((record, reader.line_num))
    except csv.Error:
        pass
    return records


def _find_header(top: list[str], file: str, expected: set[str]) -> tuple[str, list[str], int, int]:
    """The separator, the header, and the row and line on which the header ends."""
    candidates = []
    for separator in SEPARATORS:
        records = _records(top, separator)
        filled = [sum(bool(cell.strip()) for cell in record) for record, _ in records]
        widths = Counter(len(record) for (record, _), n in zip(records, filled, strict=True) if n)
        usual = max(widths, key=lambda width: (widths[width], width), default=0)
        for place, (record, line) in enumerate(records):
            if keys := set(map(column_key, record)) - {""}:
                # Titles and export details are narrower than the table, or mostly empty.
                full = len(record) >= usual and 2 * filled[place] > max(filled)
                rank = len(expected & keys), full, usual * full, -place
                candidates.append((rank, (separator, record, place + 1, line)))
    if not candidates:
        raise InputError(f"{file} is empty")
    found = max(candidates, key=lambda candidate: candidate[0])[1]
    if len(found[1]) > MAX_COLUMNS:
        raise InputError(f"{file} has over {MAX_COLUMNS:,} columns; save it as .npz")
    if expected and not expected.intersection(map(column_key, found[1])):
        name = min(expected)
        mend = suggestion(name, map(column_key, found[1]))
        raise InputError(f"{file} has no column '{name}' in a header row; {mend:.300}")
    return found


def _parse_body(
    body: bytes, file: str, separator: str, width: int, first_row: int
) -> tuple[list[pa.Array], np.ndarray]:
    blank: list[int] = []
    ragged: list[Any] = []

    def odd_row(row: Any) -> str:
        if row.text.replace(separator, "").strip():
            ragged.append(row)
            return "error"
        blank.append(row.number - 1)
        return "skip"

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
    except pa.ArrowInvalid:
        if not ragged:
            raise
        row = ragged[0]
        raise InputError(
            f"{file}, row {first_row + row.number - 1}: {row.actual_columns} fields where the "
            f"header has {width}, in {row.text!r:.60}; complete or delete the row, and put "
            f"quotes around any value that holds {separator!r}"
        ) from None
    rows = first_row + np.delete(np.arange(len(table) + len(blank)), blank)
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


def _refuse_totals(table: Table) -> None:
    cells = next(cells for cells in table.columns.values() if cells.text[-1].as_py())
    last = cells.text[-1]
    once = mask(pc.equal(cells.text, last)).sum() == 1
    # `average` is also a common category, but then the rest of its row is filled.
    gaps = not all(other.text[-1].as_py() for other in table.columns.values())
    averages = gaps and last.as_py().lower() in ("average", "mean") and len(table.rows) > 20
    if once and len(table.rows) > 2 and (averages or _TOTAL.fullmatch(last.as_py())):
        raise cells.error(-1, "begins a row of totals; delete that row")
