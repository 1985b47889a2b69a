"""Numbers and dates as people write them: either decimal mark, thousands, currency, any order."""

from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasgd_node.data.cells import Cells, Table, mask
from dasgd_node.topology.data import Decimal

SAMPLE = 2000
_MARKS: dict[Decimal, tuple[str, str]] = {"point": (".", ","), "comma": (",", ".")}
_SPACES = " '\u00a0\u202f\u2019"
_CURRENCIES = "$€£¥₹"
LOOKS_LIKE_A_DATE = (
    r"^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d\d?,? \d{4})([T ]\d\d?:\d\d.*)?$"
)
_ORDERS = ("%Y-%m-%d", "%d-%b-%Y", "%b-%d-%Y")
_TIMES = ("", " %H:%M:%S", " %H:%M", " %H:%M:%S%z", " %I:%M:%S %p", " %I:%M %p")
_TIDYING = (
    (r"^(\w+)[-/. ](\w+),?[-/. ](\d+)T?", r"\1-\2-\3 "),
    (r"(:\d\d)\.\d+", r"\1"),
    (r" +", " "),
    (r" $|Z$", ""),
)
_INFINITE = r"(?i)^[-+]?(inf|infinity|∞|#div/0!)$"
_SHORT_YEAR = r"^(\d\d?-\w+|[A-Za-z]+-\d+)-"
_MEND_DATES = "write dates as YYYY-MM-DD, or list the column under data.ignore"


def sample_of(text: pa.Array) -> pa.Array:
    """Cells from all over a column, enough to tell its kind."""
    if len(text) <= SAMPLE:
        return text
    return text.take(np.sort(np.random.RandomState(0).randint(len(text), size=SAMPLE)))


def as_numbers(text: pa.Array, decimal: Decimal) -> np.ndarray:
    """The values under one decimal mark, and NaN for whatever is not a finite number."""
    mark, grouping = _MARKS[decimal]
    if not _holds(text, grouping):
        plain = text if mark == "." else pc.replace_substring(text, mark, ".")
        # A cast that fails is slow, so a few cells go first.
        with suppress(pa.ArrowInvalid):
            plain[:20].cast(pa.float64())
            return _finite(plain.cast(pa.float64()))
    text = pc.replace_substring(text, "\u2212", "-")
    if currency := next((sign for sign in _CURRENCIES if _holds(text, sign)), None):
        text = pc.replace_substring_regex(text, f"[{_SPACES}]?[{currency}][{_SPACES}]?", "")
    if _holds(text, "("):
        text = pc.replace_substring_regex(text, r"^\((.*)\)$", r"-\1")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{grouping}{_SPACES}]\d{{3}})+)"
    number = rf"^[-+]?({whole}([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d+)?([{_SPACES}]?%)?$"
    valid = pc.if_else(pc.match_substring_regex(text, number), text, None)
    digits = pc.replace_substring_regex(valid, f"[{grouping}{_SPACES}%]", "")
    values = _finite(pc.replace_substring(digits, mark, ".").cast(pa.float64()))
    return np.where(mask(pc.ends_with(text, "%")), values / 100, values)


def are_numbers(text: pa.Array) -> np.ndarray:
    """Which cells are numbers under one mark or the other."""
    read = ~np.isnan(as_numbers(text, "point"))
    return read if read.all() else read | ~np.isnan(as_numbers(text, "comma"))


def looks_numeric(text: pa.Array) -> bool:
    """Whether most cells are numbers, or most of many different values are."""
    read = are_numbers(sample := sample_of(text))
    if 2 * read.sum() >= len(read):
        return True
    different = len(sample.filter(read).unique())
    return different > 10 and 2 * different > len(sample.unique())


class NumberReader:
    """Reads a table's numeric columns. One whose mark is in doubt follows the others.

    Under privacy no row may decide how another is read, so there it must follow the separator.
    """

    def __init__(self, table: Table, decimal: Decimal | None, private: bool) -> None:
        self._table, self._decimal, self._private = table, decimal, private

    def read(self, cells: Cells, mend: str) -> np.ndarray:
        """Raises InputError, ending in `mend`, for the first cell that is not a number."""
        decimal = self._stated(cells.text) or _evident_mark(sample_of(cells.text))
        if decimal is None and (_holds(cells.text, ".") or _holds(cells.text, ",")):
            decimal = _evident_mark(cells.text) or self._usual_mark(cells)
        if self._private and not self._decimal and decimal not in (None, self._separators_mark):
            _refuse_doubtful(cells)
        values = as_numbers(cells.text, decimal or "point")
        if (unread := np.isnan(values)).any():
            if (unread == mask(pc.match_substring_regex(cells.text, _INFINITE))).all():
                mend = "correct it, or list it under data.missing"
                raise cells.error(unread, "is infinite, as after a division by zero", mend)
            raise cells.error(unread, "is not a number like the others in its column", mend)
        if (huge := np.abs(values) > 1e100).any():
            raise cells.error(huge, "is too large to be a measurement", mend)
        if (percent := mask(pc.ends_with(cells.text, "%"))).any():
            plain = ~percent & (values != 0)
            if plain.any():
                odd, has = (plain, "no") if plain.sum() <= percent.sum() else (percent, "a")
                mend = "write % in all of its cells or in none"
                raise cells.error(odd, f"has {has} % sign, unlike others in its column", mend)
        return values

    def among(self, text: pa.Array, marks: pa.Array) -> np.ndarray:
        """Which cells have the value of one of `marks`, as `-999.0` has that of `-999`."""
        point = as_numbers(marks, "point")
        values = np.where(np.isnan(point), as_numbers(marks, "comma"), point)
        if np.isnan(values).all():
            return np.zeros(len(text), bool)
        decimal = self._stated(text) or _evident_mark(sample_of(text)) or self._separators_mark
        return np.isin(as_numbers(text, decimal), values)

    def _stated(self, text: pa.Array) -> Decimal | None:
        """A format's own numbers keep its mark. Those with commas were stored as text."""
        typed = self._table.decimal and not _holds(text, ",")
        return self._table.decimal if typed else self._decimal

    @property
    def _separators_mark(self) -> Decimal:
        return "comma" if self._table.separator == ";" else "point"

    @cached_property
    def _marks(self) -> set[Decimal]:
        samples = (sample_of(cells.text) for cells in self._table.columns.values())
        return {mark for text in samples if looks_numeric(text) and (mark := _evident_mark(text))}

    def _usual_mark(self, cells: Cells) -> Decimal:
        plain = self._table.separator != ";" and not _holds(cells.text, ",")
        if plain and "comma" not in self._marks:
            return "point"
        if len(self._marks) == 1:
            return min(self._marks)
        _refuse_doubtful(cells)
        return "point"


def _refuse_doubtful(cells: Cells) -> None:
    """Raise InputError for the first cell that is a different number under each mark."""
    point, comma = (as_numbers(cells.text, decimal) for decimal in _MARKS)
    if (differ := np.abs(point - comma) > 0).any():
        place = int(differ.argmax())
        raise cells.error(
            differ,
            f"may mean {point[place]:g} or {comma[place]:g}",
            "say which with `decimal: point` or `decimal: comma` (for predict, --decimal)",
        )


def _evident_mark(text: pa.Array) -> Decimal | None:
    """The mark under which more cells are numbers."""
    point, comma = (np.isnan(as_numbers(text, decimal)).sum() for decimal in _MARKS)
    return None if point == comma else "point" if point < comma else "comma"


def _holds(text: pa.Array, part: str) -> bool:
    return bool(pc.any(pc.match_substring(text, part)).as_py())


def _finite(numbers: pa.Array) -> np.ndarray:
    values = numbers.to_numpy(zero_copy_only=False)
    return np.where(np.isfinite(values), values, np.nan)


def parse_dates(cells: Cells) -> np.ndarray:
    """Raises InputError for a cell that is no date, and where day and month cannot be told."""
    coded = cells.text.dictionary_encode()
    text, codes = coded.dictionary, np.asarray(coded.indices)
    dotted = mask(pc.match_substring_regex(text, r"^\d+\.")).all()
    for pattern, replacement in _TIDYING:
        text = pc.replace_substring_regex(text, pattern, replacement)
    short = mask(pc.match_substring_regex(text, rf"{_SHORT_YEAR}\d\d( |$)"))
    year_first = _days(pc.if_else(short, text, None), ("%y-%m-%d",))[codes]
    text = pc.replace_substring_regex(text, rf"{_SHORT_YEAR}([0-3]\d)( |$)", r"\1-20\2\3")
    text = pc.replace_substring_regex(text, rf"{_SHORT_YEAR}([7-9]\d)( |$)", r"\1-19\2\3")
    if (vague := mask(pc.match_substring_regex(text, rf"{_SHORT_YEAR}\d\d( |$)"))[codes]).any():
        raise cells.error(vague, "has a two-digit year that may be in either century", _MEND_DATES)
    iso = pc.match_substring_regex(text, r"^\d{4}-")
    late = pc.if_else(pc.match_substring_regex(text, r"^\w+-\w+-\d{4}"), text, None)
    days = np.fmax(_days(pc.if_else(iso, text, None), _ORDERS[:1]), _days(late, _ORDERS[1:]))
    readings = [np.fmax(days, _days(late, (order,)))[codes] for order in ("%d-%m-%Y", "%m-%d-%Y")]
    day_first, month_first = (np.isnan(reading).sum() for reading in readings)
    best = readings[int(month_first < day_first and not dotted)]
    if (unread := np.isnan(best)).any():
        raise cells.error(unread, "is not a date like the others", _MEND_DATES)
    if not dotted and day_first == month_first and (differ := readings[0] != readings[1]).any():
        raise cells.error(differ, "may have the day or the month first", _MEND_DATES)
    # Days that are taken for years spread the dates out.
    if np.ptp(year_first) < np.ptp(best):
        raise cells.error(short[codes], "may have its two-digit year first or last", _MEND_DATES)
    return best


def _days(text: pa.Array, orders: tuple[str, ...]) -> np.ndarray:
    days = np.full(len(text), np.nan)
    for order in orders:
        before_day = r"\w+-" * order.split("-").index("%d")
        late = pc.match_substring_regex(text, rf"^{before_day}(29|3[01])(\D|$)")
        for time in _TIMES:
            if np.isnan(days).sum() > text.null_count:
                read = pc.strptime(text, order + time, "s", error_is_null=True)
                # Older releases of Arrow take 30 February for a day in March.
                spilt = pc.and_(late, pc.less(pc.day(read), 29))
                seconds = pc.if_else(spilt, None, read).cast(pa.int64())
                days = np.fmax(days, seconds.to_numpy(zero_copy_only=False) / 86400)
    return days
