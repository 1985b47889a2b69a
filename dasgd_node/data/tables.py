"""A CSV file a peer."""

import hashlib
import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from dasgd_node.data.columns import INPUT_KINDS, ColumnKind, ColumnReader, ColumnSummary, Kind
from dasgd_node.data.csv_file import Cells, Table, column_key, mask, parse_table, read_bytes
from dasgd_node.data.files import Encoding, FileSource
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.people import Identities
from dasgd_node.data.quantities import looks_numeric
from dasgd_node.data.source import Examples
from dasgd_node.data.table_encoding import (
    Feature,
    TableEncoding,
    agree_on_columns,
    fit_exactly,
    fit_privately,
)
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
    identities: Identities
    reader: ColumnReader


class RowSource(FileSource[CsvContent, Encoding]):
    """Rows under named columns, of which one may be the target and one may say whose row it is."""

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        self._group = self.spec.group_name

    @property
    def taken(self) -> set[str]:
        """The keys of the columns that `data` gives another use than as an input."""
        return {column_key(name) for name in (self.spec.target, self.spec.group_name) if name}

    def reader_of(self, table: Table) -> ColumnReader:
        private = self.topology.budget is not None
        return ColumnReader(table, self.spec.missing, self.spec.decimal or table.decimal, private)

    def labelled(self, reader: ColumnReader) -> tuple[ColumnReader, Target]:
        """A reader of the rows that have a target, and their targets."""
        spec, path = self.spec, reader.table.file
        cells = reader.table.column(str(spec.target))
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
            reader = self.reader_of(reader.table.where(labelled))
            cells = reader.table.column(cells.name)
        mend = "correct it, or set `task: classification` if the target holds classes"
        numbers = reader.numbers.read(cells, mend) if numeric else None
        codes = column_key(cells.name) in _NAMES_OF_CLASSES
        return reader, Target(f"'{cells.name}' in {path}", cells.text, numbers, codes)

    def find_people(
        self, reader: ColumnReader, inputs: dict[str, Kind], unused: set[str]
    ) -> str | None:
        """Without `group`, take one of these columns to identify people, if one seems to."""
        if self.spec.group is not None:
            return None
        columns, candidates = reader.table.columns, dict(inputs)
        for key in unused - self.taken:
            with suppress(InputError):
                candidates[key] = reader.kind(columns[key])
        if found := reader.person_column(candidates):
            self._group = columns[found].name
            self.log(
                f"the column '{self._group}' is taken to identify a person; "
                "if it does not, set data.group to the one that does, or to none"
            )
        return found

    def group_keys(self, reader: ColumnReader) -> np.ndarray | None:
        table = reader.table
        if self._group and (self.spec.group or column_key(self._group) in table.columns):
            return reader.group_keys(table.column(self._group), self.spec.match_case)
        return None


class CsvSource(RowSource[TableEncoding]):
    encoding_type = TableEncoding

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        self._categorical = set(map(column_key, self.spec.categorical or []))
        # Reading the training file settles the columns' kinds.
        self._kinds: dict[str, Kind] = {}
        self.read_both(self._read)

    def agree_on_inputs(self, gate: Gate, counter: NoisyCounter | None) -> TableEncoding:
        spec = self.spec
        self._check_listed_columns(gate)
        features, left_out = self._noisy_features(counter) if counter else self._features(gate)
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

    def _features(self, gate: Gate) -> tuple[list[Feature], list[str]]:
        reader, people, case = self.train.reader, self.train.identities.linked, self.spec.match_case
        own = {
            k: reader.summary(reader.table.columns[k], kind, people, k in self._categorical, case)
            for k, kind in self._kinds.items()
        }
        summaries = gate.share(Fact.COLUMNS, own, dict[str, ColumnSummary])
        return agree_on_columns(summaries, partial(fit_exactly, match_case=case))

    def _noisy_features(self, counter: NoisyCounter) -> tuple[list[Feature], list[str]]:
        columns = self.train.reader.table.columns
        own = {k: ColumnKind(name=columns[k].name, kind=kind) for k, kind in self._kinds.items()}
        kinds = counter.gate.share(Fact.COLUMNS, own, dict[str, ColumnKind])
        features, left_out = agree_on_columns(kinds, lambda feature, _: feature)
        fit_privately(features, self.train.reader, counter, self.spec.match_case)
        return features, left_out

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

    def _read(self, path: Path, training: bool) -> CsvContent:
        content = read_bytes(path)
        table = parse_table(content, str(path), [str(self.spec.target)])
        reader, target = self.labelled(self.reader_of(table))
        if training:
            self._classify_columns(reader)
        identities = self._identify(reader, target if training else None)
        return CsvContent(hashlib.sha256(content).hexdigest(), target, identities, reader)

    def _classify_columns(self, reader: ColumnReader) -> None:
        columns = reader.table.columns
        ignored = set(map(column_key, self.spec.ignore or []))
        for key in (key for key in columns if key not in ignored | self.taken):
            self._kinds[key] = "category" if key in self._categorical else reader.kind(columns[key])
        candidates = {k: kind for k, kind in self._kinds.items() if k not in self._categorical}
        found = self.find_people(reader, candidates, ignored.intersection(columns))
        if found and found in self._kinds:
            self._kinds[found] = "person"

    def _identify(self, reader: ColumnReader, target: Target | None) -> Identities:
        """Given their `target`, rows are compared in it and in all that the model may see."""
        table, group = reader.table, self.group_keys(reader)
        if target is None:
            return Identities.by_position(len(table.rows), group)
        inputs = [
            reader.keys(table.columns[key], kind, self.spec.match_case)
            for key, kind in sorted(self._kinds.items())
            if kind in INPUT_KINDS
        ]
        return Identities.of([*inputs, *target.columns()], group)


def _is_quantity(cells: Cells) -> bool:
    return bool(len(cells.text)) and looks_numeric(cells.text)


def _refuse_na(cells: Cells) -> None:
    if (doubtful := mask(pc.equal(pc.ascii_lower(cells.text), "na"))).any():
        raise cells.error(
            int(doubtful.argmax()),
            "may be a class or a missing value; set data.missing to [NA] or to []",
        )
