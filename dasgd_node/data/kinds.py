"""What a column holds, judged by its values. Its name only settles what they leave open."""

import re
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dasgd_node.data.cells import Cells, column_key, mask
from dasgd_node.data.quantities import LOOKS_LIKE_A_DATE, are_numbers, looks_numeric, sample_of

Kind = Literal["number", "date", "category", "identifier", "person", "empty"]

INPUT_KINDS = ("number", "date", "category")
# Up to this many different codes, grades or sizes, such as `A101` or `16 GB`, are categories.
FEW_VALUES = 12
# Unless its name settles it, a column identifies people only with this many different values,
# and with at most this many rows for each, on average.
FEWEST_TO_INFER = 10
MOST_ROWS_TO_INFER = 50
# More different values than this make a column free text, without counting each.
MAX_SPELLINGS = 50_000
# The rank of an identifier that repeats, but too much to be taken for people.
IN_DOUBT = 2

_NUMBERED = r"(id|no\.?|nr|nbr|num|number|code|key|ref|name|uuid)"
_NAME_OF_A_SURE_PERSON = re.compile(rf"(patient|person|participant|subject) ?{_NUMBERED}|mrn|ssn")
_NAME_OF_A_PERSON = re.compile(
    r"(patient|customer|client|user|subject|person|employee|student|member|participant"
    rf"|respondent|individual|donor|subj|pat) ?{_NUMBERED}?|pid|uid|mrn|ssn"
)
_NAME_OF_A_KEY = re.compile(
    r"(.*[ .-])?(id|uuid|guid|ssn|mrn|iban|phone)|id .*|name|index|unnamed: \d+|row ?(n\w*)?"
    rf"|(patient|customer|user|account|phone|record|serial) ?{_NUMBERED}"
)
# Words that must not leave a device even where many people share them.
_NAME_OF_PERSONAL_TEXT = re.compile(
    r"(first|last|full|sur|user|patient|customer) ?name|(home |street |ip )?address|.*e-?mail.*"
)
# What many people have in common, however much its values look like identifiers.
_NAME_OF_A_THING = re.compile(
    r"\b(site|hospital|clinic|cent(er|re)|facility|lab|ward|unit|department|school|store|shop"
    r"|branch|region|country|state|county|city|zip|post(al)?|product|item|sku|model|category|class"
    r"|label|type|diagnosis|icd|drug|procedure|batch|note|comment|remark)(s|id|code|\d+)?\b"
    r"|^code$|^(first|last|sur) ?name$"
)
_WHOLE = r"^\d{1,18}$"
_FRACTION = r"^-?\d*[.,]\d*[1-9]\d*$"
_NUMBERED_TEXT = r"\d{3}|@"
_PROSE = r".{60}|( .*){5}"
_CODE = r"^[A-Za-z].*\d"
_WITH_UNIT = r"^-?\d[\d.,]* ?(?P<unit>[^\d\s.,]{1,6})$"
# Years, days such as 20240131, and seconds or milliseconds since 1970.
_TIME = r"^(1[89]|20)\d\d([01]\d[0-3]\d)?$|^1\d{9}(\d{3})?$"


def kind_of(cells: Cells) -> Kind:
    """`cells` are those that hold a value."""
    if not len(text := cells.text):
        return "empty"
    name, sample = _plain_name(cells), sample_of(text)
    if numeric := holds_numbers(text):
        # `phone` may only say whether there is one.
        flag = len(sample.unique()) <= 2 and not name.endswith("id")
        if flag or _share(sample, _FRACTION) > 0.5 or not _NAME_OF_A_KEY.fullmatch(name):
            return "identifier" if _are_serial_numbers(text, sample) else "number"
    elif _share(sample, LOOKS_LIKE_A_DATE) > 0.5:
        return "date"
    counted = text.value_counts()
    different, counts = counted.field("values"), np.asarray(counted.field("counts"))
    _refuse_units(cells, sample.unique())
    if _NAME_OF_PERSONAL_TEXT.fullmatch(name) and len(different) > 2:
        return "identifier"
    if len(different) > min(max(MOST_ROWS_TO_INFER, len(text) / 2), MAX_SPELLINGS):
        return "identifier"
    # Codes stand for individuals if there are many, and none is much commoner than the rest.
    named = _NAME_OF_A_KEY.fullmatch(name) or _NAME_OF_A_PERSON.fullmatch(name)
    coded = numeric or named or _share(different, f"{_NUMBERED_TEXT}|{_PROSE}") > 0.5
    even = counts.max() < max(0.05 * len(text), 4 * counts.mean())
    many = len(different) > FEW_VALUES and not _NAME_OF_A_THING.search(name)
    return "identifier" if coded and even and many else "category"


def holds_numbers(text: pa.Array) -> bool:
    """Whether these are numbers, among which any word is a slip."""
    return looks_numeric(text) and not _mixes_in_words(sample_of(text))


def rank_as_person(cells: Cells, kind: Kind, rows: int) -> tuple[int, int] | None:
    """Lowest for the likeliest: by its name, and then for the column with the fewest values."""
    name, text = _plain_name(cells), cells.text
    named, keyed = _NAME_OF_A_PERSON.fullmatch(name), _NAME_OF_A_KEY.fullmatch(name)
    identifies = kind == "identifier" or (kind == "category" and keyed)
    if kind in ("date", "empty") or not (named or identifies):
        return None
    sample = sample_of(text)
    # Words that hardly recur, such as job titles, and columns that are mostly empty name nobody.
    codes = 2 * len(text) >= rows and _share(sample, _NUMBERED_TEXT) > 0.5
    if not (named or keyed or codes or _NAME_OF_PERSONAL_TEXT.fullmatch(name)):
        return None
    if not named and _NAME_OF_A_THING.search(name):
        return None
    if _share(sample, f"{_FRACTION}|{_PROSE}") > 0.5:
        return None
    different = len(text.unique())
    if named:
        if different >= (2 if _NAME_OF_A_SURE_PERSON.fullmatch(name) else FEWEST_TO_INFER):
            return 0, different
    elif different >= FEWEST_TO_INFER and len(text) <= MOST_ROWS_TO_INFER * different:
        return (1, different) if different < len(text) else None
    return (IN_DOUBT, different) if identifies and different < len(text) else None


def _plain_name(cells: Cells) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=I[Dd]$)", " ", cells.name))


def _share(text: pa.Array, pattern: str) -> float:
    return float(mask(pc.match_substring_regex(text, pattern)).mean())


def _mixes_in_words(sample: pa.Array) -> bool:
    """Whether words belong among the numbers, as in `1, 2, 3+` or `250.1, V27, E88`."""
    if (numeric := are_numbers(sample)).all():
        return False
    words, numbers = sample.filter(~numeric), sample.filter(numeric)
    recurring = len(words) >= 3 * len(words.unique()) and len(numbers) >= 3 * len(numbers.unique())
    if recurring and len(numbers.unique()) <= 2 * FEW_VALUES:
        return True
    codes = words.filter(pc.match_substring_regex(words, _CODE))
    return 2 * len(codes) > len(words) and (
        len(codes.unique()) > FEW_VALUES or len(codes) > 0.05 * len(sample) + 2
    )


def _are_serial_numbers(text: pa.Array, sample: pa.Array) -> bool:
    """Whole numbers that are long and of one length, or that never repeat where chance would."""
    if len(different := sample.unique()) < 20 or _share(different, _WHOLE) < 1:
        return False
    if _share(different, _TIME) == 1:
        return False
    lengths = np.asarray(pc.utf8_length(different))
    usual = np.median(lengths)
    if usual >= 7 and (lengths == usual).mean() > 0.8 and _share(different, "0$") < 0.3:
        return True
    low, high = np.quantile(np.asarray(different.cast(pa.int64())), (0.25, 0.75))
    repeats_by_chance = len(text) ** 2 / (4 * (high - low + 1))
    return bool(repeats_by_chance > 8) and len(text.unique()) == len(text)


def _refuse_units(cells: Cells, different: pa.Array) -> None:
    """`12 kg` would pass for free text. The unit cannot be dropped: another site may write lb."""
    if len(different) > FEW_VALUES and _share(different, _WITH_UNIT) > 0.5:
        units = pc.extract_regex(different, _WITH_UNIT).drop_null().field("unit").unique()
        if len(units) <= 3:
            raise cells.error(
                mask(pc.match_substring_regex(cells.text, _WITH_UNIT)),
                "is a number with a unit",
                "keep only the numbers, or list the column under data.categorical or data.ignore",
            )
