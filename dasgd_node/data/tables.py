"""A CSV file a peer."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from dasgd_node.data.columns import ColumnReader, ColumnSummary
from dasgd_node.data.csv_file import Cells, column_key, mask, parse_table, read_bytes
from dasgd_node.data.files import FileSource
from dasgd_node.data.quantities import looks_numeric
from dasgd_node.data.source import Examples
from dasgd_node.data.table_encoding import TableEncoding, agree_on_columns
from dasgd_node.data.targets import Target
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.fields import suggestion
from dasgd_node.topology.schema import Topology

_NAMES_OF_CLASSES = {"class", "label", "category", "class id", "label id", "category id"}


@dataclass
class CsvContent:
    digest: str
    target: Target
    reader: ColumnReader


class CsvSource(FileSource[CsvContent, TableEncoding]):
    encoding_type = TableEncoding

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        spec = self.spec
        self.read_both(self._read)
        reader = self.train.reader
        unused = {column_key(name) for name in [*(spec.ignore or []), str(spec.target)]}
        categorical = {column_key(name) for name in spec.categorical or []}
        self._summaries = {
            key: reader.summary(cells, key in categorical, spec.match_case)
            for key, cells in reader.table.columns.items()
            if key not in unused
        }

    def agree_on_inputs(self, gate: Gate) -> TableEncoding:
        spec = self.spec
        self._check_listed_columns(gate)
        summaries = gate.share(Fact.COLUMNS, self._summaries, dict[str, ColumnSummary])
        features, left_out = agree_on_columns(summaries, spec.match_case)
        if left_out:
            mend = "data.categorical takes a column in, and data.ignore silences this"
            self.log(f"columns left out: {', '.join(left_out):.1000}; {mend}", logging.WARNING)
        # Each peer reads its file by its own list, and predictions use the first peer's.
        missing, *_ = gate.share(Fact.SETTINGS, spec.missing, list[str] | None).values()
        return TableEncoding(columns=features, missing=missing, match_case=spec.match_case)

    def examples(
        self, content: CsvContent, rows: np.ndarray, targets: Tensor, encoding: TableEncoding
    ) -> Examples:
        return encoding.rows(content.reader, rows, targets)

    def _check_listed_columns(self, gate: Gate) -> None:
        """A misspelt name under `ignore` would let the column in. Another peer may hold it."""
        columns = self.train.reader.table.columns
        listed = [*(self.spec.ignore or []), *(self.spec.categorical or [])]
        shared = gate.share(
            Fact.COLUMNS, [name for name in listed if column_key(name) in columns], list[str]
        )
        found = {column_key(name) for names in shared.values() for name in names}
        for name in listed:
            if column_key(name) not in found:
                mend = suggestion(column_key(name), columns)
                raise InputError(f"no peer has the column '{name}' that `data` lists; {mend:.300}")

    def _read(self, path: Path) -> CsvContent:
        spec, content = self.spec, read_bytes(path)
        table = parse_table(content, str(path), [str(spec.target)])
        reader, cells = (
            ColumnReader(table, spec.missing, spec.decimal),
            table.column(str(spec.target)),
        )
        given = cells.where(reader.present(cells, numeric=True))
        numeric = self.task == "regression" or (self.task is None and _is_quantity(given))
        if not (labelled := reader.present(cells, numeric)).any():
            raise InputError(f"{path}: the target column '{cells.name}' is empty")
        if not labelled.all():
            if spec.missing is None and not _is_quantity(given):
                _refuse_na(cells)
            first, count = cells.rows[labelled.argmin()], (~labelled).sum()
            message = f"{path}: {count:,} rows have no target and are left out, first row {first}"
            self.log(message, logging.WARNING)
            reader = ColumnReader(table.where(labelled), spec.missing, spec.decimal)
            cells = reader.table.column(cells.name)
        mend = "correct it, or set `task: classification` if the target holds classes"
        numbers = reader.numbers.read(cells, mend) if numeric else None
        codes = column_key(cells.name) in _NAMES_OF_CLASSES
        target = Target(f"'{cells.name}' in {path}", cells.text, numbers, codes)
        return CsvContent(hashlib.sha256(content).hexdigest(), target, reader)


def _is_quantity(cells: Cells) -> bool:
    return bool(len(cells.text)) and looks_numeric(cells.text)


def _refuse_na(cells: Cells) -> None:
    if (doubtful := mask(pc.equal(pc.ascii_lower(cells.text), "na"))).any():
        raise cells.error(
            int(doubtful.argmax()),
            "may be a class or a missing value; set data.missing to [NA] or to []",
        )
