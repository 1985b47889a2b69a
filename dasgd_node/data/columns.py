"""What kind each column of a table is, and the little that a peer may tell of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from dasgd_node.data.csv_file import Cells, Table, column_key, mask
from dasgd_node.data.moments import FEWEST_PEOPLE, Moments
from dasgd_node.data.people import People, number_keys
from dasgd_node.data.quantities import (
    LOOKS_LIKE_A_DATE,
    NumberReader,
    looks_numeric,
    parse_dates,
    sample_of,
)
from dasgd_node.data.words import Categorical, text_keys
from dasgd_node.errors import InputError
from dasgd_node.topology.data import Decimal

Kind = Literal["number", "date", "category", "identifier", "person", "empty"]

INPUT_KINDS = ("number", "date", "category")
# Unless its name settles it, a column identifies people only with this many different values,
# and with at most this many rows for each, on average.
FEWEST_TO_INFER = 10
MOST_ROWS_TO_INFER = 50
MAX_CATEGORIES = 1000
# More different values than this make a column free text, without counting each.
MAX_SPELLINGS = 50_000
# Up to this many different codes or sizes, such as `A101` or `16 GB`, are ordinary categories.
MANY_VALUES = 12
MAX_CATEGORY_LENGTH = 60
MAX_CATEGORY_WORDS = 5
MISSING = ("na", "n/a", "#n/a", "nan", "null", "?", "<na>")
# In a column of words these may be categories.
MISSING_NUMBER = ("none", "-", "--", ".")
# The rank of an identifier that repeats, but too much to be taken for people.
_IN_DOUBT = 2
_NAME_OF_A_KEY = re.compile(
    r"(.*[ .-])?(id|uuid|guid|ssn|mrn|iban|phone)|id .*|index|unnamed: \d+|row ?number"
    r"|(patient|customer|user|account|phone|record|serial) ?(id|no\.?|number)"
)
# These may also head a quantity, such as a budget for `email`.
_NAME_OF_TEXT = re.compile(
    r"((first|last|full|sur|user|patient|customer) ?)?name|(home |street |e-?mail |ip )?address"
    r"|(.* )?e-?mail|notes?|comments?|remarks?"
)
_PERSON = re.compile(r"patient|customer|client|user|subject|person|employee|student|member")
_NUMBERED = r"(id|no\.?|nr|num|number|code|key|ref|name|uuid)"
_NAME_OF_A_SURE_PERSON = re.compile(rf"(patient|person|participant|subject) ?{_NUMBERED}|mrn|ssn")
_NAME_OF_A_PERSON = re.compile(
    rf"({_PERSON.pattern}|participant|respondent|individual|donor|subj|pat) ?{_NUMBERED}?"
    r"|pid|uid|mrn|ssn"
)
# What many people have in common, however much its values look like identifiers.
_NAME_OF_A_THING = re.compile(
    r"\b(site|hospital|clinic|cent(er|re)|facility|lab|ward|unit|department|school|store|shop"
    r"|branch|region|country|state|county|city|zip|post(al)?|product|item|sku|model|category|class"
    r"|label|type|diagnosis|icd|drug|procedure|batch|note|comment|remark)(s|id|code|\d+)?\b"
    r"|^code$|^(first|last|sur) ?name$"
)
_FRACTION = r"^-?\d*[.,]\d*[1-9]\d*$"
_CODE = r"\d{3}|@"
_WITH_UNIT = r"^-?\d[\d.,]* ?(?P<unit>[^\d\s.,]{1,6})$"


class ColumnKind(BaseModel):
    """What is public about a column at any privacy level."""

    name: str
    kind: Kind


class ColumnSummary(ColumnKind):
    """All that leaves a trusted device about one column."""

    gaps: bool = False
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
        self._quantities: dict[tuple[str, Kind], np.ndarray] = {}

    def present(self, cells: Cells, numeric: bool) -> np.ndarray:
        """Which cells hold a value."""
        usual = MISSING + MISSING_NUMBER * numeric
        marks = ["", *(usual if self._missing is None else map(str.lower, self._missing))]
        lowered = pc.ascii_lower(cells.text)
        return ~mask(pc.is_in(lowered, pa.array(marks, lowered.type)))

    def kind(self, cells: Cells) -> Kind:
        name = _plain_name(cells)
        if not len(text := cells.where(self.present(cells, numeric=True)).text):
            return "empty"
        sample, keyed = sample_of(text), _NAME_OF_A_KEY.fullmatch(name)
        # `phone` may only say whether there is one.
        flag = len(sample.unique()) <= 2 and _is_short(sample) and not name.endswith("id")
        if looks_numeric(text):
            fractions = _share(sample, _FRACTION) > 0.5
            return "identifier" if keyed and not flag and not fractions else "number"
        if (keyed or _NAME_OF_TEXT.fullmatch(name)) and not flag:
            return "identifier"
        if _share(sample, LOOKS_LIKE_A_DATE) > 0.5:
            return "date"
        _refuse_units(cells, sample.unique())
        return "identifier" if _identifies(name, text) else "category"

    def quantities(self, cells: Cells, kind: Kind) -> np.ndarray:
        """A column of numbers or dates, with NaN where it has none."""
        if (cells.name, kind) not in self._quantities:
            values = np.full(len(cells.text), np.nan)
            if (present := self.present(cells, numeric=True)).any():
                filled = cells.where(present)
                mend = "correct it, or list the column under data.categorical or data.ignore"
                read = parse_dates(filled) if kind == "date" else self.numbers.read(filled, mend)
                if (huge := np.abs(read) > 1e100).any():
                    raise filled.error(int(huge.argmax()), "is too large to be a measurement")
                values[present] = read
            self._quantities[cells.name, kind] = values
        return self._quantities[cells.name, kind]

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
        return keys * self.present(cells, numeric=True)

    def person_column(self, kinds: Mapping[str, Kind]) -> str | None:
        """The key of the column that identifies people, if one of `kinds` seems to."""
        ranked = [
            (rank, key)
            for key, kind in kinds.items()
            if (rank := self._rank_as_person(self.table.columns[key], kind))
        ]
        if not ranked:
            return None
        (sureness, different), key = min(ranked)
        # Under privacy, a wrong guess would protect each row and not each person.
        if sureness == _IN_DOUBT and self._private:
            cells = self.table.columns[key]
            raise InputError(
                f"{cells.file}: the column '{cells.name}' may say whose row it is, but has only "
                f"{different:,} values in {len(cells.text):,} rows; under privacy, set data.group "
                "to the column that does, or to none"
            )
        return None if sureness == _IN_DOUBT else key

    def summary(
        self, cells: Cells, kind: Kind, people: People, listed: bool, match_case: bool | None
    ) -> ColumnSummary:
        """`listed` says that the user has called the column categorical."""
        if kind not in INPUT_KINDS:
            return ColumnSummary(name=cells.name, kind=kind, gaps=kind == "empty")
        if kind != "category":
            values = self.quantities(cells, kind)
            filled = ~np.isnan(values)
            moments = Moments.of(values[filled, None], people.count(filled))
            return ColumnSummary(name=cells.name, kind=kind, gaps=not filled.all(), moments=moments)
        words = self.categories(cells, match_case)
        holders = dict(zip(words.spellings, words.holders(people).tolist(), strict=True))
        gaps = holders.pop("", 0) > 0
        common = [word for word, count in holders.items() if count >= FEWEST_PEOPLE]
        common = sorted(common, key=lambda word: -holders[word])[:MAX_CATEGORIES]
        if not listed and 2 * sum(holders[word] for word in common) < sum(holders.values()):
            common = []
        return ColumnSummary(name=cells.name, kind=kind, gaps=gaps, categories=sorted(common))

    def _rank_as_person(self, cells: Cells, kind: Kind) -> tuple[int, int] | None:
        """Lowest for the likeliest: by its name, and then for the column with the fewest values."""
        name = _plain_name(cells)
        named = _NAME_OF_A_PERSON.fullmatch(name)
        if kind in ("date", "empty") or not (named or kind == "identifier"):
            return None
        if not named and _NAME_OF_A_THING.search(name):
            return None
        text = cells.where(self.present(cells, numeric=True)).text
        sample = sample_of(text)
        if _is_prose(sample) or _share(sample, _FRACTION) > 0.5:
            return None
        different = len(text.unique())
        if named:
            fewest = 2 if _NAME_OF_A_SURE_PERSON.fullmatch(name) else FEWEST_TO_INFER
            if different >= fewest:
                return 0, different
        elif different >= FEWEST_TO_INFER and len(text) <= MOST_ROWS_TO_INFER * different:
            return (1, different) if different < len(text) else None
        return (_IN_DOUBT, different) if kind == "identifier" and different < len(text) else None


def _plain_name(cells: Cells) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", cells.name))


def _share(text: pa.Array, pattern: str) -> float:
    return float(mask(pc.match_substring_regex(text, pattern)).mean())


def _refuse_units(cells: Cells, different: pa.Array) -> None:
    """`12 kg` would pass for free text. The unit cannot be dropped: another site may write lb."""
    if len(different) > MANY_VALUES and _share(different, _WITH_UNIT) > 0.5:
        units = pc.extract_regex(different, _WITH_UNIT).drop_null().field("unit").unique()
        if len(units) <= 3:
            raise cells.error(
                int(mask(pc.match_substring_regex(cells.text, _WITH_UNIT)).argmax()),
                "is a number with a unit; keep only the numbers, "
                "or list the column under data.categorical or data.ignore",
            )


def _is_short(text: pa.Array) -> bool:
    return bool(pc.max(pc.utf8_length(text)).as_py() <= len("false"))


def _is_prose(text: pa.Array) -> bool:
    long = np.asarray(pc.utf8_length(text)) > MAX_CATEGORY_LENGTH
    wordy = np.asarray(pc.count_substring(text, " ")) >= MAX_CATEGORY_WORDS
    return bool((long | wordy).mean() > 0.5)


def _identifies(name: str, text: pa.Array) -> bool:
    """Whether words are free text or stand for individuals, even if each recurs."""
    if len(different := text.unique()) > MAX_SPELLINGS:
        return True
    coded = _share(different, _CODE) > 0.5
    personal = _PERSON.fullmatch(name) and not _is_short(different)
    return bool(_is_prose(different) or personal or (coded and len(different) > MANY_VALUES))
