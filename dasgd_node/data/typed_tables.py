"""Tables whose values have types, as text: Parquet, workbooks, JSON Lines and DataFrames."""

import csv
import io
import json
import warnings
import zipfile
from collections.abc import Collection, Iterable
from contextlib import closing
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasgd_node.data.cells import MAX_BYTES, MAX_COLUMNS, Table, column_key, too_large
from dasgd_node.data.delimited import TOP_LINES
from dasgd_node.errors import InputError

MAX_PARQUET_CELLS = 500_000_000
MAX_WORKBOOK_BYTES = 256 << 20
MAX_SHEET_CELLS = 20_000_000


def parse_parquet(content: bytes, file: str) -> Table:
    from pyarrow import parquet

    stored = parquet.ParquetFile(pa.BufferReader(content))
    if stored.metadata.num_rows * stored.metadata.num_columns > MAX_PARQUET_CELLS:
        raise InputError(f"{file} has over {MAX_PARQUET_CELLS:,} cells; use a data factory")
    groups = map(stored.metadata.row_group, range(stored.num_row_groups))
    if sum(group.total_byte_size for group in groups) > MAX_BYTES:
        raise too_large(file)
    batches, size = [], 0
    # Values that repeat are stored once, so only unpacking them shows their size.
    for batch in stored.iter_batches(4096):
        batches.append(batch)
        if (size := size + batch.nbytes) > MAX_BYTES:
            raise too_large(file)
    whole = pa.Table.from_batches(batches, stored.schema_arrow)
    return _as_text(zip(whole.column_names, whole.columns, strict=True), file, "Parquet", 1)


def frame_table(frame: Any, name: str) -> Table:
    """A DataFrame of pandas, or any that Arrow takes. Its rows are numbered from 0."""
    if not hasattr(frame, "iloc"):
        whole = pa.table(frame)
        return _as_text(zip(whole.column_names, whole.columns, strict=True), name, "a DataFrame", 0)
    # An index with a name, such as a patient's number, is a column too.
    levels = [level for level in frame.index.names if level and level not in frame.columns]
    columns = []
    for label, values in (frame.reset_index(levels) if levels else frame).items():
        try:
            columns.append((str(label), pa.array(values, from_pandas=True)))
        except (pa.ArrowException, OverflowError):
            text = list(map(_written, values))
            columns.append((str(label), pa.array(text, mask=values.isna().to_numpy())))
    return _as_text(columns, name, "a DataFrame", 0)


def _as_text(columns: Iterable[tuple[str, Any]], file: str, form: str, first_row: int) -> Table:
    table = Table(file, form, decimal="point")
    for name, values in columns:
        if name.startswith("__index_level_"):
            continue
        try:
            text = pc.utf8_trim_whitespace(values.cast(pa.large_string()))
        except pa.ArrowException:
            text, table.nested[column_key(name)] = pa.nulls(len(values), "large_string"), first_row
        text = text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
        table.add(name, text.fill_null(""), first_row + np.arange(len(text)))
    return table


def sheet_as_csv(content: bytes, file: str, expected: Collection[str]) -> tuple[bytes, str]:
    """The first visible sheet with one of the `expected` columns, and which sheet that is."""
    import openpyxl

    keys = set(map(column_key, expected))

    def has_column(sheet: Any) -> bool:
        sheet.reset_dimensions()
        top = sheet.iter_rows(max_row=TOP_LINES, values_only=True)
        return any(column_key(_written(cell)) in keys for row in top for cell in row)

    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
            limit = MAX_WORKBOOK_BYTES >> 20
            raise InputError(f"{file} unpacks to over {limit} MiB; save it as CSV or Parquet")
    # openpyxl warns of the styles and extensions that it passes over.
    warnings.filterwarnings("ignore", module="openpyxl")
    with closing(openpyxl.load_workbook(io.BytesIO(content), True, data_only=True)) as book:
        sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        sheet, rows, width = next(filter(has_column, sheets), sheets[0]), [], 1
        for row in sheet.iter_rows(values_only=True):
            rows.append(cells := list(map(_written, row)))
            while cells and not cells[-1]:
                cells.pop()
            if len(rows) * (width := max(width, len(cells))) > MAX_SHEET_CELLS:
                raise InputError(f"{file} spans over {MAX_SHEET_CELLS:,} cells; save it as CSV")
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL)
    writer.writerows(cells + [""] * (width - len(cells)) for cells in rows)
    among = f", one of {len(sheets)}" * (len(sheets) > 1)
    return text.getvalue().encode(), f"the sheet '{sheet.title}'{among}"


def _written(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def parse_json_lines(content: bytes, file: str) -> Table:
    lines = enumerate(content.splitlines(), 1)
    records = {row: _json_record(line, f"{file}, row {row}") for row, line in lines if line.strip()}
    names = {key: name for record in records.values() for key, (name, _) in record.items()}
    if len(names) * len(records) > max(len(content), MAX_COLUMNS):
        raise InputError(f"{file} has {len(names):,} different keys; give all rows the same ones")
    table, rows = Table(file, "JSON Lines", decimal="point"), np.array(list(records))
    for key, name in names.items():
        values = [record.get(key, (name, ""))[1] for record in records.values()]
        if None in values:
            table.nested[key] = int(rows[values.index(None)])
        text = pa.array(values, pa.large_string()).fill_null("")
        table.add(name, pc.utf8_trim_whitespace(text), rows)
    return table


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
            text = None if isinstance(value, list | tuple) else _written(value)
            record[key] = name.strip(), text
            # An escape can spell half of a character, which is no text.
            f"{name}{text}".encode()
        return record
    except UnicodeError:
        raise InputError(f"{where} is not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError) as error:
        why = getattr(error, "msg", error)
        raise InputError(f"{where}: {why}; JSON Lines has one whole {{...}} on each line") from None
