"""A report as one HTML page that needs nothing beside it, and its figures as files."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from dasgd_node.node.folder import replace_file, storing
from dasgd_node.report.content import Chart, Report


def write_page(report: Report, subject: str, path: Path) -> None:
    templates = Environment(
        loader=PackageLoader("dasgd_node.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # As an image, an SVG cannot run a script, and its ids cannot clash with another's.
    images = {c.name: base64.b64encode(_picture(c, "svg")).decode() for c in report.charts}
    page = templates.get_template("page.html").render(report=report, subject=subject, images=images)
    # A folder's name need not be valid Unicode.
    replace_file(path, page.encode(errors="replace"))


def write_figures(report: Report, folder: Path, kind: str) -> None:
    """`kind` is png or svg."""
    with storing(folder):
        folder.mkdir(exist_ok=True)
    for chart in report.charts:
        replace_file(folder / f"{chart.name}.{kind}", _picture(chart, kind))


def _picture(chart: Chart, kind: str) -> bytes:
    picture, figure = io.BytesIO(), chart.axes.get_figure(root=True)
    assert figure is not None
    # With no date, the same folder gives the same bytes.
    figure.savefig(picture, format=kind, metadata={"Date": None})
    return picture.getvalue()
