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
from dasgd_node.data.csv_file import Cells, column_key, mask, parse_table, read_bytes
from dasgd_node.data.files import FileSource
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


class CsvSource(FileSource[CsvContent, TableEncoding]):
    encoding_type = TableEncoding

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        self._categorical = set(map(column_key, self.spec.categorical or []))
        # Reading the training file settles the columns' kinds, and which identifies people.
        self._kinds: dict[str, Kind] = {}
        self._group = self.spec.group_name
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
        spec, content = self.spec, read_bytes(path)
        table = parse_table(content, str(path), [str(spec.target)])
        private = self.topology.budget is not None
        reader = ColumnReader(table, spec.missing, spec.decimal, private)
        cells = table.column(str(spec.target))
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
            reader = ColumnReader(table.where(labelled), spec.missing, spec.decimal, private)
            cells = reader.table.column(cells.name)
        mend = "correct it, or set `task: classification` if the target holds classes"
        numbers = reader.numbers.read(cells, mend) if numeric else None
        codes = column_key(cells.name) in _NAMES_OF_CLASSES
        target = Target(f"'{cells.name}' in {path}", cells.text, numbers, codes)
        if training:
            self._classify_columns(reader)
        identities = self._identify(reader, target if training else None)
        return CsvContent(hashlib.sha256(content).hexdigest(), target, identities, reader)

    def _classify_columns(self, reader: ColumnReader) -> None:
        spec, columns = self.spec, reader.table.columns
        ignored = set(map(column_key, spec.ignore or []))
        taken = {column_key(str(spec.target)), column_key(self._group or "")}
        for key in (key for key in columns if key not in ignored | taken):
            self._kinds[key] = "category" if key in self._categorical else reader.kind(columns[key])
        if spec.group is not None:
            return
        candidates = {k: kind for k, kind in self._kinds.items() if k not in self._categorical}
        for key in ignored.intersection(columns) - taken:
            with suppress(InputError):
                candidates[key] = reader.kind(columns[key])
        if found := reader.person_column(candidates):
            self._group = columns[found].name
            if found in self._kinds:
                self._kinds[found] = "person"
            self.log(
                f"the column '{self._group}' is taken to identify a person; "
                "if it does not, set data.group to the one that does, or to none"
            )

    def _identify(self, reader: ColumnReader, target: Target | None) -> Identities:
        """Given their `target`, rows are compared in it and in all that the model may see."""
        table, match_case, group = reader.table, self.spec.match_case, None
        if self._group and (self.spec.group or column_key(self._group) in table.columns):
            group = reader.group_keys(table.column(self._group), match_case)
        if target is None:
            return Identities.by_position(len(table.rows), group)
        inputs = [
            reader.keys(table.columns[key], kind, match_case)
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
