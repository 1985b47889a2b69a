"""A report as one HTML page that needs nothing beside it, and its figures as files."""

import base64
import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes

from dasgd_node.node.folder import replace_file, storing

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
class Page:
    """All plain text, which the template escapes.

    It shows `opening`, `tables`, `charts` and `details`, in that order.
    """

    tone: Tone
    headline: str
    lines: list[str]
    tables: list[Table]
    charts: list[Chart]
    details: list[Table]
    totals: dict[str, str] = field(default_factory=dict)
    opening: list[Chart] = field(default_factory=list)

    @property
    def all_charts(self) -> list[Chart]:
        return self.opening + self.charts


def write_page(page: Page, subject: str, path: Path) -> None:
    templates = Environment(
        loader=PackageLoader("dasgd_node.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # As an image, an SVG cannot run a script, and its ids cannot clash with another's.
    images = {c.name: base64.b64encode(_picture(c, "svg")).decode() for c in page.all_charts}
    html = templates.get_template("page.html").render(page=page, subject=subject, images=images)
    # A folder's name need not be valid Unicode.
    replace_file(path, html.encode(errors="replace"))


def write_figures(page: Page, folder: Path, kind: str) -> None:
    """`kind` is png or svg."""
    with storing(folder):
        folder.mkdir(exist_ok=True)
    for chart in page.all_charts:
        replace_file(folder / f"{chart.name}.{kind}", _picture(chart, kind))


def _picture(chart: Chart, kind: str) -> bytes:
    picture, figure = io.BytesIO(), chart.axes.get_figure(root=True)
    assert figure is not None
    # With no date, the same folder gives the same bytes.
    figure.savefig(picture, format=kind, metadata={"Date": None})
    return picture.getvalue()
