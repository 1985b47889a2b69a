"""A table a peer, from a file or a DataFrame."""

import hashlib
import logging
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow.compute as pc
from torch import Tensor

from dasgd_node.data.cells import Cells, Table, column_key, mask
from dasgd_node.data.columns import ColumnKind, ColumnReader, ColumnSummary
from dasgd_node.data.comparison import Profile, mend_units, other_coding, unit_problems, usual_site
from dasgd_node.data.csv_file import parse_table, read_bytes
from dasgd_node.data.files import Encoding, FileSource
from dasgd_node.data.kinds import INPUT_KINDS, Kind, holds_numbers
from dasgd_node.data.moments import FEWEST_PEOPLE, WILD_LIMIT, wild_cells
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.people import Identities
from dasgd_node.data.problems import Problems, TooLittle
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
from dasgd_node.data.typed_tables import frame_table
from dasgd_node.errors import InputError, blaming
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.fields import suggestion
from dasgd_node.topology.schema import Topology

# DataFrames to train and, unless it is None, to test on.
Frames = tuple[Any, Any] | None

# A target cannot be clipped and is refused, so it must be plainly more than a long tail.
WILD_TARGET_SPREAD = 30
_NAMES_OF_CLASSES = {"class", "label", "category", "class id", "label id", "category id"}


@dataclass
class CsvContent:
    digest: str
    target: Target
    identities: Identities
    reader: ColumnReader


class RowSource(FileSource[CsvContent, Encoding]):
    """Rows under named columns, of which one may be the target and one may say whose row it is."""

    def __init__(self, topology: Topology, peer_id: str, frames: Frames) -> None:
        super().__init__(topology, peer_id)
        self._group, self._frames = self.spec.group_name, frames
        self.accepted = _keys(self.spec.accept)

    def content(self, table: Table, digest: str, training: bool, problems: Problems) -> CsvContent:
        """What reading can go on past is added to `problems`."""
        raise NotImplementedError

    def read_tables(self, expected: Collection[str]) -> None:
        """Read the training and the test data, and refuse all that is wrong with them at once."""
        problems, self.test = Problems(), None
        train, test = self._frames or (None, None)
        with problems.noting():
            self.train = self._read(train, str(self.spec.path), expected, True, problems)
            if self.spec.time:
                self.times = _times(self.train.reader, self.spec.time)
            if test is not None:
                self.test = self._read(test, f"{self.spec.path}'s test", expected, False, problems)
            elif self.spec.test:
                self.test = self._read(None, self.spec.test, expected, False, problems)
        problems.refuse()

    def names(self) -> list[str]:
        return [self.train.digest] if self._frames else super().names()

    def shared_settings(self) -> dict[str, str]:
        return super().shared_settings() | {"accept": str(sorted(self.accepted))}

    def reading(self) -> list[tuple[str, str]]:
        tables = [content.reader.table for content in (self.train, self.test) if content]
        return [(table.file, f"{table.form}; {len(table.rows):,} rows") for table in tables]

    def quantities(self) -> Iterator[tuple[Cells, np.ndarray]]:
        """The inputs that are numbers, with NaN for the cells that are missing or wild."""
        return iter(())

    def compare(self, gate: Gate, classes: list[str] | None) -> dict[str, Any]:
        compared = self.compared_targets(classes)
        if gate.private:
            # Their scales are found later, as those of any other source's targets are.
            keys = {column_key(cells.name) for cells, _ in compared}
            return {"compare_targets": [column_key(name) in keys for name in self.spec.targets]}
        sites = gate.share(Fact.MOMENTS, self._profiles(compared), dict[str, Profile])
        problems, usual = Problems(), {}
        for key in sorted({key for own in sites.values() for key in own}):
            profiles = {peer: own[key] for peer, own in sites.items() if key in own}
            cells = self.train.reader.table.columns.get(key)
            problems += unit_problems(cells.name if cells else key, profiles, self.peer_id)
            usual[key] = profiles[usual_site(profiles)].model_dump()
        problems.refuse()
        return {"profiles": usual}

    def require_as_before(self, preprocessing: dict[str, Any]) -> None:
        problems = self._other_units(preprocessing, "now", "when the run began")
        Problems(f"{self.train.reader.table.file} has changed: {p}" for p in problems).refuse()

    def require_like_the_run(self, preprocessing: dict[str, Any]) -> None:
        if not preprocessing.get("private"):
            Problems(self._other_units(preprocessing, "here", "in the run")).refuse()

    def _other_units(self, preprocessing: dict[str, Any], here: str, there: str) -> Iterator[str]:
        for key, now in self._profiles(self.compared_targets(preprocessing["classes"])).items():
            then = preprocessing.get("profiles", {}).get(key)
            if found := then and now.differs_from(Profile(**then), here, there):
                yield mend_units(self.train.reader.table.columns[key].name, found)

    @property
    def taken(self) -> set[str]:
        """The keys of the columns that `data` gives another use than as an input."""
        return _keys(self.spec.named_columns)

    def reader_of(self, table: Table) -> ColumnReader:
        private = self.topology.budget is not None
        return ColumnReader(table, self.spec.missing, self.spec.decimal, private)

    def labelled(self, reader: ColumnReader, problems: Problems) -> tuple[ColumnReader, Target]:
        """A reader of the rows that have a target, and their targets."""
        spec, path = self.spec, reader.table.file
        cells = reader.table.column(str(spec.target))
        given = cells.where(reader.filled(cells))
        numeric = self.task == "regression" or (self.task is None and _is_quantity(given))
        if not (labelled := reader.present(cells, numeric)).any():
            raise InputError(f"{path}: the target column '{cells.name}' is empty")
        if not labelled.all():
            if spec.missing is None and not _is_quantity(given):
                with problems.noting():
                    _refuse_na(cells)
            first, count = cells.rows[labelled.argmin()], (~labelled).sum()
            message = f"{path}: {count:,} rows have no target and are left out, first row {first}"
            self.log(message, logging.WARNING)
            reader = self.reader_of(reader.table.where(labelled))
            cells = reader.table.column(cells.name)
        mend = "correct it, or set `task: classification` if the target holds classes"
        numbers = None
        with problems.noting():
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

    def _read(
        self, frame: Any, name: str, expected: Collection[str], training: bool, problems: Problems
    ) -> CsvContent:
        spec, digest = self.spec, hashlib.sha256()
        if frame is None:
            digest.update(content := read_bytes(path := self.topology.resolve(name)))
            table = parse_table(content, str(path), expected, spec.header, spec.encoding, problems)
            if word := table.guessed_word:
                mend = f"if '{word}' is misspelt, set data.encoding or save it as CSV UTF-8"
                self.log(f"{path} is read as {table.form}; {mend}", logging.WARNING)
            else:
                self.log(f"{path} is read as {table.form}")
        else:
            with blaming(f"cannot read {name}"):
                table = frame_table(frame, name)
            if not table.columns or not len(table.rows):
                raise InputError(f"{name} is empty")
            for key, cells in table.columns.items():
                digest.update("\0".join([key, *cells.text.to_pylist(), ""]).encode())
        return self.content(table, digest.hexdigest(), training, problems)

    def compared_targets(self, classes: list[str] | None) -> list[tuple[Cells, np.ndarray]]:
        """The targets that are quantities, unless the user has vouched for them."""
        if classes or (numbers := self.train.target.numbers) is None:
            return []
        columns = zip(self.spec.targets, numbers.reshape(len(numbers), -1).T, strict=False)
        return [
            (self.train.reader.table.column(name), values)
            for name, values in columns
            if column_key(name) not in self.accepted
        ]

    def _profiles(self, targets: list[tuple[Cells, np.ndarray]]) -> dict[str, Profile]:
        columns, profiles = list(self.quantities()), {}
        for target, numbers in targets:
            if (wild := wild_cells(numbers, WILD_TARGET_SPREAD)).any():
                mend = (
                    "correct it, list it under data.missing, or list the column under data.accept"
                )
                raise target.error(wild, "lies far beyond the rest of its column", mend)
            columns.append((target, numbers))
        for cells, values in columns:
            people = self.train.identities.linked.count(np.abs(values) > 0)
            if profile := Profile.of(values[~np.isnan(values)], people):
                profiles[column_key(cells.name)] = profile
        return profiles


class CsvSource(RowSource[TableEncoding]):
    encoding_type = TableEncoding

    def __init__(self, topology: Topology, peer_id: str, frames: Frames = None) -> None:
        super().__init__(topology, peer_id, frames)
        self._categorical = _keys(self.spec.categorical)
        # Reading the training file settles the kinds of the columns that may be used.
        self._kinds: dict[str, Kind] = {}
        self.read_tables(self.spec.targets or self.spec.columns or [])

    def content(self, table: Table, digest: str, training: bool, problems: Problems) -> CsvContent:
        reader, target = self.labelled(self.reader_of(table), problems)
        if training:
            self._classify_columns(reader, problems)
        keys = []
        for key, kind in sorted(self._kinds.items()):
            if kind in INPUT_KINDS and key in reader.table.columns:
                with problems.noting():
                    keys.append(reader.keys(reader.table.columns[key], kind, self.spec.match_case))
        group = self.group_keys(reader)
        if not training:
            rows = len(reader.table.rows)
            return CsvContent(digest, target, Identities.by_position(rows, group), reader)
        # Rows are compared in their target and in all that the model may see.
        return CsvContent(digest, target, Identities.of([*keys, *target.columns()], group), reader)

    def reading(self) -> list[tuple[str, str]]:
        columns = self.train.reader.table.columns
        uses = {column_key(name): use for name, use in self.target_uses().items()}
        if self.spec.time:
            uses[column_key(self.spec.time)] = "no input: the latest people by it are held out"
        found = [(cells.name, uses.get(key) or self._use(key)) for key, cells in columns.items()]
        return super().reading() + found

    def target_uses(self) -> dict[str, str]:
        """How the columns of the target are read, in words."""
        target = self.train.target
        holds, count = (
            "words" if target.numbers is None else "numbers",
            len(target.labels.spellings),
        )
        return {self.spec.targets[0]: f"the target, with {count:,} different {holds}"}

    def quantities(self) -> Iterator[tuple[Cells, np.ndarray]]:
        reader = self.train.reader
        for key, kind in self._kinds.items():
            if kind == "number" and key not in self.accepted:
                values = reader.quantities(cells := reader.table.columns[key], kind)
                yield cells, np.where(reader.wild(cells, kind), np.nan, values)

    def agree_on_inputs(self, gate: Gate, counter: NoisyCounter | None) -> TableEncoding:
        spec = self.spec
        self._check_listed_columns(gate)
        features, left_out = self._noisy_features(counter) if counter else self._features(gate)
        if left_out:
            mend = (
                "data.categorical or data.accept takes a column in, and data.ignore silences this"
            )
            self.log(f"columns left out: {', '.join(left_out):.1000}; {mend}", logging.WARNING)
        # Each peer reads its file by its own list, and predictions use the first peer's.
        missing, *_ = gate.share(Fact.SETTINGS, spec.missing, list[str] | None).values()
        header = False if spec.header is False else None
        return TableEncoding(
            columns=features, missing=missing, match_case=spec.match_case, header=header
        )

    def require_like_the_run(self, preprocessing: dict[str, Any]) -> None:
        """What is only warned of stays on this device, so privacy has no bearing on it."""
        encoding, reader = TableEncoding.model_validate(preprocessing["inputs"]), self.train.reader
        if lacking := [
            f.name for f in encoding.columns if column_key(f.name) not in reader.table.columns
        ]:
            raise InputError(f"{reader.table.file} lacks the columns {', '.join(lacking):.1000}")
        super().require_like_the_run(preprocessing)
        for feature in encoding.columns:
            if column_key(feature.name) not in self.accepted and (
                odd := encoding.misfit(feature, reader)
            ):
                mend = "check how it is written, or list it under data.accept"
                self.log(f"the column '{feature.name}' {odd}; {mend}", logging.WARNING)

    def examples(
        self, content: CsvContent, rows: np.ndarray, targets: Tensor, encoding: TableEncoding
    ) -> Examples:
        return encoding.rows(content.reader, rows, targets)

    def continued(
        self, earlier: TableEncoding, inputs: TableEncoding, grows: bool
    ) -> TableEncoding:
        continuing = inputs.continuing(earlier)
        if grows or earlier.layout != inputs.layout:
            return continuing
        if -1 in continuing.sources_in(earlier):
            message = (
                "the data has new categories or gaps, for which this model has no inputs; "
                "a built-in model, or a factory that takes `shape`, would gain them"
            )
            self.log(message, logging.WARNING)
        return earlier

    @cached_property
    def _summaries(self) -> dict[str, ColumnSummary]:
        reader, people, case = self.train.reader, self.train.identities.linked, self.spec.match_case
        listed = self._categorical | self.accepted
        return {
            key: reader.summary(reader.table.columns[key], kind, people, key in listed, case)
            for key, kind in self._kinds.items()
        }

    def _features(self, gate: Gate) -> tuple[list[Feature], list[str]]:
        reader, case = self.train.reader, self.spec.match_case
        sites = gate.share(Fact.COLUMNS, self._summaries, dict[str, ColumnSummary])
        features, left_out = agree_on_columns(sites, partial(fit_exactly, match_case=case))
        wild = []
        for feature in features:
            cells = reader.table.columns[key := column_key(feature.name)]
            if self._summaries[key].wild:
                row = reader.wild(cells, feature.kind).argmax()
                wild.append(f"row {cells.rows[row]}, column '{cells.name}' ({cells.text[row]})")
            found = other_coding({peer: own[key].categories for peer, own in sites.items()}, case)
            if found and key not in self.accepted:
                mend = "if these mean the same, write them alike; data.accept silences this"
                self.log(f"the column '{cells.name}' holds {found[0]}; {mend}", logging.WARNING)
        if wild:
            self.log(
                f"{reader.table.file}: some cells lie far beyond the rest of their columns, and "
                f"are clipped at {WILD_LIMIT:g} deviations: {'; '.join(wild):.1000}. List any that "
                "stands for a missing value under data.missing",
                logging.WARNING,
            )
        return features, left_out

    def _noisy_features(self, counter: NoisyCounter) -> tuple[list[Feature], list[str]]:
        columns = self.train.reader.table.columns
        own = {k: ColumnKind(name=columns[k].name, kind=kind) for k, kind in self._kinds.items()}
        kinds = counter.gate.share(Fact.COLUMNS, own, dict[str, ColumnKind])
        features, left_out = agree_on_columns(kinds, lambda feature, _: feature)
        fit_privately(features, self.train.reader, counter, self.spec.match_case, self.accepted)
        return features, left_out

    def _check_listed_columns(self, gate: Gate) -> None:
        """A misspelt name under `ignore` would let the column in. Another peer may hold it."""
        columns = self.train.reader.table.columns
        spec, problems = self.spec, Problems()
        lists = spec.ignore, spec.categorical, spec.columns, spec.accept
        listed = [name for names in lists for name in names or []]
        shared = gate.share(
            Fact.COLUMNS, [name for name in listed if column_key(name) in columns], list[str]
        )
        found = {column_key(name) for names in shared.values() for name in names}
        for name in listed:
            if column_key(name) not in found:
                mend = suggestion(column_key(name), columns)
                problems.append(f"no peer has the column '{name}' that `data` lists; {mend:.300}")
        problems.refuse(TooLittle)

    def _classify_columns(self, reader: ColumnReader, problems: Problems) -> None:
        columns = reader.table.columns
        allowed = (_keys(self.spec.columns) or set(columns)) - _keys(self.spec.ignore)
        usable = [key for key in columns if key in allowed - self.taken]
        for key in usable:
            with problems.noting():
                cells = reader.table.column(key)
                kind = "category" if key in self._categorical else reader.kind(cells)
                if kind == "identifier" and (key in self.accepted or usable == [key]):
                    numeric = looks_numeric(cells.where(reader.filled(cells)).text)
                    kind = "number" if numeric else "category" if key in self.accepted else kind
                self._kinds[key] = kind
        listed = self._categorical | self.accepted
        candidates = {key: kind for key, kind in self._kinds.items() if key not in listed}
        with problems.noting():
            found = self.find_people(reader, candidates, set(columns) - allowed)
            if found and found in self._kinds:
                self._kinds[found] = "person"

    def _use(self, key: str) -> str:
        """What becomes of one column, in words."""
        if key == column_key(self._group or ""):
            return f"no input: it identifies {len(self.train.identities.people):,} people"
        if (kind := self._kinds.get(key)) not in INPUT_KINDS:
            why = {"identifier": "an identifier or free text", "empty": "empty"}
            return f"left out: {why.get(str(kind), 'as data.columns or data.ignore says')}"
        reader = self.train.reader
        cells = reader.table.columns[key]
        gaps = int((~reader.present(cells, kind != "category")).sum())
        missing = f"; {gaps:,} missing" * bool(gaps)
        if kind == "category":
            common = self._summaries[key].categories
            if not common and not self.topology.budget:
                return f"left out, unless other peers have words in it that {FEWEST_PEOPLE} share"
            words = common or reader.categories(cells, self.spec.match_case).spellings
            return f"category: {', '.join(filter(None, words)):.200}{missing}"
        values = reader.quantities(cells, kind)
        ends = np.nanmin(values), np.nanmax(values)
        low, high = (np.datetime64(int(v // 1), "D") if kind == "date" else f"{v:g}" for v in ends)
        return f"{kind} from {low} to {high}{missing}"


def _keys(names: list[str] | None) -> set[str]:
    return set(map(column_key, names or []))


def _is_quantity(cells: Cells) -> bool:
    return bool(len(cells.text)) and holds_numbers(cells.text)


def _times(reader: ColumnReader, name: str) -> np.ndarray:
    """A column of dates or numbers. A row that has none counts as the earliest."""
    cells = reader.table.column(name)
    filled, dated = cells.where(reader.filled(cells)), reader.kind(cells) == "date"
    if not (dated or (len(filled.text) and looks_numeric(filled.text))):
        raise InputError(
            f"{cells.file}: data.time needs dates such as 2024-01-31 or numbers, "
            f"and the column '{cells.name}' holds neither"
        )
    return np.nan_to_num(reader.quantities(cells, "date" if dated else "number"), nan=-np.inf)


def _refuse_na(cells: Cells) -> None:
    if (doubtful := mask(pc.equal(pc.ascii_lower(cells.text), "na"))).any():
        mend = "set data.missing to [NA] or to []"
        raise cells.error(doubtful, "may be a class or a missing value", mend)
