"""A table as named columns of text."""

import re
import unicodedata
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from dasgd_node.errors import InputError
from dasgd_node.topology.data import Decimal
from dasgd_node.topology.fields import suggestion

MAX_BYTES = 4 << 30
MAX_COLUMNS = 50_000


def column_key(name: str) -> str:
    """What is left of a column's name without case, accents' encoding, or the kind of space."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


def mask(booleans: pa.Array) -> np.ndarray:
    return np.asarray(booleans.fill_null(False))


def too_large(file: str) -> InputError:
    return InputError(f"{file} holds over {MAX_BYTES >> 30} GiB; read it with a data factory")


@dataclass(frozen=True)
class Cells:
    """One column's text, trimmed. `rows` numbers the cells as a spreadsheet would."""

    file: str
    name: str
    text: pa.Array
    rows: np.ndarray

    def error(self, bad: np.ndarray, problem: str, mend: str) -> InputError:
        """About the first cell in the mask `bad`, with some of the others."""
        first, *others = np.flatnonzero(bad)[:4].tolist()
        some = ", ".join(f"{self.text[p].as_py()!r:.30} in row {self.rows[p]}" for p in others)
        more = f" (and {int(bad.sum()) - 1:,} more: {some})" if others else ""
        where = f"{self.file}, row {self.rows[first]}, column '{self.name}'"
        return InputError(f"{where}: {self.text[first].as_py()!r:.60} {problem}{more}; {mend}")

    def where(self, keep: np.ndarray) -> "Cells":
        if keep.all():
            return self
        return Cells(self.file, self.name, self.text.filter(keep), self.rows[keep])


@dataclass(frozen=True)
class Table:
    """Columns by their `column_key`, in the file's order. `form` says how the file was read.

    Formats that have types fix the `decimal` mark, and may have `nested` columns, which are
    listed with the first row that is so.
    """

    file: str
    form: str
    columns: dict[str, Cells] = field(default_factory=dict)
    separator: str = ","
    decimal: Decimal | None = None
    nested: dict[str, int] = field(default_factory=dict)
    # Where the code page is a guess, the first word that depends on it.
    guessed_word: str | None = None

    @property
    def rows(self) -> np.ndarray:
        return next(iter(self.columns.values())).rows

    def column(self, name: str) -> Cells:
        if (key := column_key(name)) not in self.columns:
            mend = suggestion(key, self.columns)
            raise InputError(f"{self.file} has no column '{name}'; {mend:.300}")
        if key in self.nested:
            raise InputError(
                f"{self.file}, row {self.nested[key]}: '{name}' holds a list or an object, "
                "where one text or number is needed; flatten the column, or leave it out"
            )
        return self.columns[key]

    def add(self, name: str, text: pa.Array, rows: np.ndarray) -> None:
        """A column without a name is a saved index, or follows a trailing separator."""
        if (key := column_key(name)) in self.columns:
            raise InputError(f"{self.file}: two columns are named '{name}'; rename one")
        if len(self.columns) >= MAX_COLUMNS:
            raise InputError(f"{self.file} has over {MAX_COLUMNS:,} columns; save it as .npz")
        if key:
            self.columns[key] = Cells(self.file, name.strip(), text, rows)

    def where(self, keep: np.ndarray) -> "Table":
        columns = {key: cells.where(keep) for key, cells in self.columns.items()}
        return replace(self, columns=columns)
