"""A file of rows as a table, whatever its format, compression and encoding."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import chardet
import numpy as np
import pyarrow as pa

from dasgd_node.data.cells import MAX_BYTES, Table, too_large
from dasgd_node.data.delimited import parse_csv
from dasgd_node.data.problems import Problems
from dasgd_node.data.quantities import as_numbers
from dasgd_node.data.typed_tables import parse_json_lines, parse_parquet, sheet_as_csv
from dasgd_node.errors import InputError, blaming

# What Excel saves in: Unicode, the languages' code pages on Windows, and the Mac's own.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "mac-roman", "gb18030"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1258))),
)
# A table has few words to tell code pages apart by, so the commonest one gets a head start.
_PRIOR = {"cp1252": 1.4}
# A compressed file may grow this many times, beyond its first 64 MiB.
MAX_GROWTH = 200
# By the bytes that a file begins with.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_ZIP, _OLD_WORKBOOK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt|average|mean", re.IGNORECASE)


def read_bytes(path: Path) -> bytes:
    """A file's content, unpacked if it is compressed."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise too_large(str(path))
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    limit, chunks = min(MAX_BYTES, (64 << 20) + MAX_GROWTH * len(content)), []
    try:
        if (stream := _unpacking(content, path)) is None:
            return content
        while chunk := stream.read(16 << 20):
            chunks.append(chunk)
            if sum(map(len, chunks)) > limit:
                mend = "unpack it first" if limit < MAX_BYTES else "read it with a data factory"
                raise InputError(f"{path} unpacks to over {limit >> 20:,} MiB; {mend}")
    except (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.error) as error:
        raise InputError(f"{path} cannot be unpacked: {error}; copy it again") from None
    return b"".join(chunks)


def _unpacking(content: bytes, path: Path) -> Any:
    for start, unpacker in _UNPACKERS.items():
        if re.match(start, content):
            return unpacker(io.BytesIO(content))
    if not content.startswith(_ZIP):
        return None
    archive = zipfile.ZipFile(io.BytesIO(content))
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|(^|/)\.", name)]
    if "xl/workbook.xml" in names:
        return None
    if len(names) != 1:
        raise InputError(
            f"{path} is neither an .xlsx workbook nor an archive of one file; "
            "save the table as CSV or .xlsx"
        )
    return archive.open(names[0])


def parse_table(
    content: bytes,
    file: str,
    expected: Collection[str],
    header: bool | None = None,
    encoding: str | None = None,
    problems: Problems | None = None,
) -> Table:
    """The table with the `expected` columns. What reading can go on past is added to `problems`."""
    noted = Problems() if problems is None else problems
    if content.startswith(_OLD_WORKBOOK):
        raise InputError(f"{file} is an .xls workbook or has a password; save it as plain .xlsx")
    if content.startswith(b"PAR1") and b"\0" in content:
        with blaming(f"{file} cannot be read as Parquet"):
            table = parse_parquet(content, file)
    elif content.startswith(_ZIP):
        with blaming(f"{file} cannot be read as a workbook"):
            content, sheet = sheet_as_csv(content, file, expected)
        table = replace(parse_csv(content, file, expected, header, noted), form=sheet)
        table = replace(table, decimal="point")
    else:
        content, encoding, word = _as_utf8(content, file, encoding)
        if re.search(r"\.(jsonl?|ndjson)$", file.lower()) or re.match(rb'\s*{\s*"', content):
            table = parse_json_lines(content, file)
        else:
            table = parse_csv(content, file, expected, header, noted)
        table = replace(table, form=f"{table.form}, in {encoding}", guessed_word=word)
    if not table.columns or not len(table.rows):
        noted.refuse()
        raise InputError(f"{file} {'has a header but no rows' if table.columns else 'is empty'}")
    if _ends_in_totals(table):
        noted.append(f"{file}, row {table.rows[-1]} holds totals; delete that row")
        table = table.where(table.rows < table.rows[-1])
    if problems is None:
        noted.refuse()
    return table


def _as_utf8(content: bytes, file: str, encoding: str | None) -> tuple[bytes, str, str | None]:
    """Also the encoding, and a word that rests on it if it is a guess."""
    if guessed := encoding is None:
        found = chardet.detect_all(
            content,
            ignore_threshold=True,
            max_bytes=max(len(content), 1),
            include_encodings=ENCODINGS,
            compat_names=False,
        )
        best = max(found, key=lambda one: one["confidence"] * _PRIOR.get(str(one["encoding"]), 1))
        encoding = best["encoding"]
    if encoding is None:
        raise InputError(f"{file} is not text, Parquet or a workbook; save it as CSV UTF-8")
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
    except UnicodeError:
        raise InputError(f"{file} is not all {encoding} text; save it as CSV UTF-8") from None
    word = None
    if guessed and not encoding.startswith(("ascii", "utf")):
        first = re.search(r"[^\0-\x7f]", text)
        start = first.start() if first else 0
        word = re.search(r"\w*[^\0-\x7f]\w*", text[max(start - 20, 0) : start + 20])
    return text.encode(), encoding, word[0] if word else None


def _ends_in_totals(table: Table) -> bool:
    """Whether the last row begins with a word such as `total`, and its numbers bear that out."""
    filled = [cells.text for cells in table.columns.values() if cells.text[-1].as_py()]
    if len(table.rows) < 3 or not filled or not _TOTAL.fullmatch(filled[0][-1].as_py()):
        return False
    if filled[0].index(filled[0][-1]).as_py() < len(table.rows) - 1:
        return False
    gaps = len(filled) < len(table.columns)
    for values in (as_numbers(text, mark) for text in filled for mark in ("point", "comma")):
        if len(above := values[:-1][~np.isnan(values[:-1])]) > 1:
            # An ordinary value may lie near the mean, but then the rest of its row is filled.
            wanted = [above.sum(), *[above.mean()] * gaps]
            if values[-1] and np.isclose(values[-1], wanted, rtol=0.005).any():
                return True
    return gaps and "total" in filled[0][-1].as_py().lower()
