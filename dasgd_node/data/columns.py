"""The values in a table's columns, and the little that a peer may tell of them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from dasgd_node.data.cells import Cells, Table, mask
from dasgd_node.data.kinds import IN_DOUBT, INPUT_KINDS, Kind, kind_of, rank_as_person
from dasgd_node.data.moments import FEWEST_PEOPLE, Moments, wild_cells
from dasgd_node.data.people import People, number_keys
from dasgd_node.data.quantities import NumberReader, parse_dates
from dasgd_node.data.words import Categorical, text_keys
from dasgd_node.errors import InputError
from dasgd_node.topology.data import Decimal

MAX_CATEGORIES = 1000
MISSING = ("na", "n/a", "#n/a", "nan", "null", "?", "<na>")
# In a column of words these may be categories.
MISSING_NUMBER = ("none", "-", "--", ".")


class ColumnKind(BaseModel):
    """What is public about a column at any privacy level."""

    name: str
    kind: Kind


class ColumnSummary(ColumnKind):
    """All that leaves a trusted device about one column."""

    gaps: bool = False
    # Whether wild cells were left out of the moments.
    wild: bool = False
    moments: Moments = Moments()
    categories: list[str] = []


class ColumnReader:
    """Reads the values in one table's columns, each once."""

    def __init__(
        self,
        table: Table,
        missing: Sequence[str] | None,
        decimal: Decimal | None,
        private: bool = False,
    ) -> None:
        self.table, self._missing, self._private = table, missing, private
        self.numbers = NumberReader(table, decimal, private)
        self._words: dict[str, tuple[Categorical, np.ndarray]] = {}
        self._filled: dict[str, np.ndarray] = {}
        self._wild: dict[str, np.ndarray] = {}
        self._quantities: dict[tuple[str, Kind], np.ndarray] = {}

    def present(self, cells: Cells, numeric: bool) -> np.ndarray:
        """Which cells hold a value."""
        usual = MISSING + MISSING_NUMBER * numeric
        marks = ["", *(usual if self._missing is None else map(str.lower, self._missing))]
        lowered = pc.ascii_lower(cells.text)
        absent = mask(pc.is_in(lowered, listed := pa.array(marks, lowered.type)))
        return ~(absent | self.numbers.among(cells.text, listed) if self._missing else absent)

    def filled(self, cells: Cells) -> np.ndarray:
        """Which cells of a whole column hold a value, if it is one of numbers."""
        if cells.name not in self._filled:
            self._filled[cells.name] = self.present(cells, numeric=True)
        return self._filled[cells.name]

    def kind(self, cells: Cells) -> Kind:
        return kind_of(cells.where(self.filled(cells)))

    def quantities(self, cells: Cells, kind: Kind) -> np.ndarray:
        """A column of numbers or dates, with NaN where it has none."""
        if (cells.name, kind) not in self._quantities:
            values = np.full(len(cells.text), np.nan)
            if (present := self.filled(cells)).any():
                filled = cells.where(present)
                mend = (
                    "correct it, list it under data.missing, or list the column under "
                    "data.categorical or data.ignore"
                )
                read = parse_dates(filled) if kind == "date" else self.numbers.read(filled, mend)
                values[present] = read
            self._quantities[cells.name, kind] = values
        return self._quantities[cells.name, kind]

    def wild(self, cells: Cells, kind: Kind) -> np.ndarray:
        """Which of a column's numbers or dates would spoil its scale."""
        if cells.name not in self._wild:
            self._wild[cells.name] = wild_cells(self.quantities(cells, kind))
        return self._wild[cells.name]

    def words(self, cells: Cells) -> tuple[Categorical, np.ndarray]:
        """A column of words, and which of its spellings stand for a missing value."""
        if cells.name not in self._words:
            words = Categorical.of(cells.text)
            spellings = replace(cells, text=pa.array(words.spellings, pa.large_string()))
            self._words[cells.name] = words, ~self.present(spellings, numeric=False)
        return self._words[cells.name]

    def words_or_blank(self, cells: Cells) -> Categorical:
        """A column of words, with an empty one for missing values."""
        words, missing = self.words(cells)
        spellings = ["" if gap else w for w, gap in zip(words.spellings, missing, strict=True)]
        return Categorical(spellings, words.codes)

    def categories(self, cells: Cells, match_case: bool | None) -> Categorical:
        """The same with each word under one spelling."""
        return self.words_or_blank(cells).merged(match_case, f"{cells.file}, column '{cells.name}'")

    def keys(self, cells: Cells, kind: Kind, match_case: bool | None) -> np.ndarray:
        """64 bits for each row's value."""
        if kind == "category":
            return self.categories(cells, match_case).keys(match_case)
        return number_keys(self.quantities(cells, kind))

    def group_keys(self, cells: Cells, match_case: bool | None) -> np.ndarray:
        """64 bits for each row's identifier, and 0 where it is missing."""
        keys = text_keys(cells.text if match_case else pc.utf8_lower(cells.text))
        return keys * self.filled(cells)

    def person_column(self, kinds: Mapping[str, Kind]) -> str | None:
        """The key of the column that identifies people, if one of `kinds` seems to."""
        ranked = []
        for key, kind in kinds.items():
            cells = self.table.columns[key]
            if rank := rank_as_person(cells.where(self.filled(cells)), kind, len(cells.text)):
                ranked.append((rank, key))
        if not ranked:
            return None
        (sureness, different), key = min(ranked)
        # Under privacy, a wrong guess would protect each row and not each person.
        if sureness == IN_DOUBT and self._private:
            cells = self.table.columns[key]
            raise InputError(
                f"{cells.file}: the column '{cells.name}' may say whose row it is, but has only "
                f"{different:,} values in {len(cells.text):,} rows; under privacy, set data.group "
                "to the column that does, or to none"
            )
        return None if sureness == IN_DOUBT else key

    def summary(
        self, cells: Cells, kind: Kind, people: People, listed: bool, match_case: bool | None
    ) -> ColumnSummary:
        """`listed` says that the user has vouched for the column's values."""
        if kind not in INPUT_KINDS:
            return ColumnSummary(name=cells.name, kind=kind, gaps=kind == "empty")
        if kind != "category":
            values = self.quantities(cells, kind)
            gaps = np.isnan(values)
            wild = np.zeros_like(gaps) if listed else self.wild(cells, kind)
            usual = ~(gaps | wild)
            moments = Moments.of(values[usual, None], people.count(usual))
            return ColumnSummary(
                name=cells.name,
                kind=kind,
                gaps=bool(gaps.any()),
                wild=bool(wild.any()),
                moments=moments,
            )
        words = self.categories(cells, match_case)
        holders = dict(zip(words.spellings, words.holders(people).tolist(), strict=True))
        gaps = holders.pop("", 0) > 0
        common = [word for word, count in holders.items() if count >= FEWEST_PEOPLE]
        common = sorted(common, key=lambda word: -holders[word])[:MAX_CATEGORIES]
        if not listed and 2 * sum(holders[word] for word in common) < sum(holders.values()):
            common = []
        return ColumnSummary(name=cells.name, kind=kind, gaps=gaps, categories=sorted(common))
