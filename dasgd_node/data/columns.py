"""What kind each column of a table is, and the little that a peer may tell of it."""

import re
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from dasgd_node.data.csv_file import Cells, Table, column_key, mask
from dasgd_node.data.moments import FEWEST_ROWS, Moments
from dasgd_node.data.quantities import (
    LOOKS_LIKE_A_DATE,
    NumberReader,
    looks_numeric,
    parse_dates,
    sample_of,
)
from dasgd_node.data.words import Categorical
from dasgd_node.topology.data import Decimal

Kind = Literal["number", "date", "category", "identifier", "empty"]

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
_CODE = r"\d{3}|@"
_WITH_UNIT = r"^-?\d[\d.,]* ?(?P<unit>[^\d\s.,]{1,6})$"


class ColumnSummary(BaseModel):
    """All that leaves a device about one column."""

    name: str
    kind: Kind
    gaps: bool = False
    moments: Moments = Moments()
    categories: list[str] = []


class ColumnReader:
    """Reads the values in one table's columns, each once."""

    def __init__(
        self, table: Table, missing: Sequence[str] | None, decimal: Decimal | None
    ) -> None:
        self.table, self._missing = table, missing
        self.numbers = NumberReader(table, decimal)
        self._quantities: dict[tuple[str, Kind], np.ndarray] = {}

    def present(self, cells: Cells, numeric: bool) -> np.ndarray:
        """Which cells hold a value."""
        usual = MISSING + MISSING_NUMBER * numeric
        marks = ["", *(usual if self._missing is None else map(str.lower, self._missing))]
        lowered = pc.ascii_lower(cells.text)
        return ~mask(pc.is_in(lowered, pa.array(marks, lowered.type)))

    def kind(self, cells: Cells) -> Kind:
        name = column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", cells.name))
        if not len(text := cells.where(self.present(cells, numeric=True)).text):
            return "empty"
        sample, keyed = sample_of(text), _NAME_OF_A_KEY.fullmatch(name)
        # `phone` may only say whether there is one.
        flag = len(sample.unique()) <= 2 and _is_short(sample) and not name.endswith("id")
        if looks_numeric(text):
            fractions = _share(sample, r"^-?\d*[.,]\d*[1-9]\d*$") > 0.5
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

    def summary(self, cells: Cells, categorical: bool, match_case: bool | None) -> ColumnSummary:
        kind = "category" if categorical else self.kind(cells)
        if kind in ("identifier", "empty"):
            return ColumnSummary(name=cells.name, kind=kind, gaps=kind == "empty")
        if kind != "category":
            values = self.quantities(cells, kind)
            gaps = np.isnan(values)
            moments = Moments.of(values[~gaps, None])
            return ColumnSummary(name=cells.name, kind=kind, gaps=bool(gaps.any()), moments=moments)
        present = self.present(cells, numeric=False)
        where = f"{cells.file}, column '{cells.name}'"
        counts = Categorical.of(cells.where(present).text).counts(match_case, where)
        common = [word for word, rows in counts.items() if rows >= FEWEST_ROWS][:MAX_CATEGORIES]
        if not categorical and 2 * sum(counts[word] for word in common) < present.sum():
            common = []
        return ColumnSummary(
            name=cells.name, kind=kind, gaps=not present.all(), categories=sorted(common)
        )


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


def _identifies(name: str, text: pa.Array) -> bool:
    """Whether words are free text or stand for individuals, even if each recurs."""
    if len(different := text.unique()) > MAX_SPELLINGS:
        return True
    long = np.asarray(pc.utf8_length(different)) > MAX_CATEGORY_LENGTH
    wordy = np.asarray(pc.count_substring(different, " ")) >= MAX_CATEGORY_WORDS
    coded = _share(different, _CODE) > 0.5
    personal = _PERSON.fullmatch(name) and not _is_short(different)
    return bool((long | wordy).mean() > 0.5 or personal or (coded and len(different) > MANY_VALUES))
