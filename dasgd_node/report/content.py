"""What a page holds. All of it is plain text, which the template escapes."""

from dataclasses import dataclass, field
from typing import Literal

from matplotlib.axes import Axes

Tone = Literal["good", "doubtful", "bad"]


@dataclass(frozen=True)
class Chart:
    """`name` is that of its file, and `axes` has a figure to itself."""

    name: str
    title: str
    caption: str
    axes: Axes


@dataclass(frozen=True)
class Table:
    """The columns headed by one of `words` hold text, and the others numbers."""

    title: str
    headings: list[str]
    rows: list[list[str]]
    words: tuple[str, ...]
    caption: str = ""


@dataclass(frozen=True)
class Report:
    """`tables` stand above the charts and `details` below them."""

    tone: Tone
    headline: str
    lines: list[str]
    tables: list[Table]
    charts: list[Chart]
    details: list[Table]
    totals: dict[str, str] = field(default_factory=dict)
