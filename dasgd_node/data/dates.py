"""Dates, as days since 1970."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasgd_node.data.csv_file import Cells, mask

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
_MEND = "write dates as YYYY-MM-DD, or list the column under data.ignore"


def parse_dates(cells: Cells) -> np.ndarray:
    """Raises InputError for a cell that is no date, and where day and month cannot be told."""
    coded = cells.text.dictionary_encode()
    text, codes = coded.dictionary, np.asarray(coded.indices)
    dotted = mask(pc.match_substring_regex(text, r"^\d+\.")).all()
    for pattern, replacement in _TIDYING:
        text = pc.replace_substring_regex(text, pattern, replacement)
    # strptime would take the year 24 for the first century's.
    text = pc.if_else(pc.match_substring_regex(text, r"^\d{4}-|^\w+-\w+-\d{4}"), text, None)
    year_first = pc.match_substring_regex(text, r"^\d{4}-")
    late = pc.if_else(year_first, None, text)
    days = np.fmax(_days(pc.if_else(year_first, text, None), _ORDERS[:1]), _days(late, _ORDERS[1:]))
    readings = [np.fmax(days, _days(late, (order,)))[codes] for order in ("%d-%m-%Y", "%m-%d-%Y")]
    day_first, month_first = (np.isnan(reading).sum() for reading in readings)
    best = readings[int(month_first < day_first and not dotted)]
    if (unread := np.isnan(best)).any():
        raise cells.error(int(unread.argmax()), f"is not a date like the others; {_MEND}")
    if not dotted and day_first == month_first and (differ := readings[0] != readings[1]).any():
        raise cells.error(int(differ.argmax()), f"may have the day or the month first; {_MEND}")
    return best


def _days(text: pa.Array, orders: tuple[str, ...]) -> np.ndarray:
    days = np.full(len(text), np.nan)
    for order in orders:
        for time in _TIMES:
            if np.isnan(days).sum() > text.null_count:
                seconds = pc.strptime(text, order + time, "s", error_is_null=True).cast(pa.int64())
                days = np.fmax(days, seconds.to_numpy(zero_copy_only=False) / 86400)
    return days
