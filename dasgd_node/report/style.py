"""The look of every figure."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogFormatter, MaxNLocator

from dasgd_node.report.nodes import LARGEST, Array

INK, MUTED, FAINT = "#1c2430", "#5b6675", "#e3e7ec"
# Okabe and Ito's colours, which stay apart under colour blindness. Wine replaces their yellow.
COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#882255", "#777777")
BLUE, ORANGE, GREEN, PINK, SKY, RED, WINE, GREY = COLOURS
# Inches. At this width, 10-point text is still legible when a phone shows the whole figure.
WIDTH, HEIGHT = 4.4, 3.1
LEGEND_LETTERS = 62
LABELS = {
    "iteration": "Iteration",
    "epoch": "Epoch",
    "seconds": "Time (s)",
    "bytes_sent": "Sent by a node",
    "loss": "Batch loss",
    "train_loss": "Training loss",
    "disagreement": "Distance from mean",
}
_SETTINGS = {
    "font.size": 10,
    "font.sans-serif": ["Arial", "Liberation Sans", "DejaVu Sans"],
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.edgecolor": "#aab2bd",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0.02,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "xtick.color": "#aab2bd",
    "ytick.color": "#aab2bd",
    "xtick.labelcolor": MUTED,
    "ytick.labelcolor": MUTED,
    "lines.linewidth": 1.5,
    "legend.frameon": False,
    "legend.handlelength": 1.4,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.1,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "svg.hashsalt": "dasgd",
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save within this, whatever the user's own matplotlib settings are."""
    with matplotlib.style.context(["default", _SETTINGS]), warnings.catch_warnings():
        # An SVG keeps such letters as text, and the browser has fonts for them.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


def new_axes(height: float = HEIGHT) -> Axes:
    return Figure((WIDTH, height), layout="constrained").add_subplot()


def add_legend(axes: Axes) -> None:
    """Below the axes, in as many columns as fit. The figure grows to make room."""
    handles, labels = axes.get_legend_handles_labels()
    if labels:
        # In letters, with room for each entry's sample.
        widths = [len(label) + 7 for label in labels]
        columns = len(labels) if sum(widths) <= LEGEND_LETTERS else LEGEND_LETTERS // max(widths)
        figure = axes.get_figure(root=True)
        assert figure is not None
        figure.legend(handles, labels, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.21 * -(-len(labels) // columns))


def plain(text: str, longest: int = 50) -> str:
    """Users' text for a figure: one short line that is never mathtext, nor hidden from a legend."""
    text = "".join(char if char.isprintable() else " " for char in text)
    if len(text) > longest:
        text = f"{text[: longest // 2]}…{text[1 - longest // 2 :]}"
    text = text.replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text


def name_of(key: str) -> str:
    return LABELS.get(key) or key.replace("_", " ").capitalize()


def title_of(key: str) -> str:
    return {"disagreement": "Disagreement", "bytes_sent": "Traffic"}.get(key) or name_of(key)


def suits_log(key: str, values: Array) -> bool:
    """A loss of the user's own may be negative, and a lone node disagrees by exactly 0."""
    falls_far = key.endswith(("loss", "stepsize", "disagreement"))
    return bool(falls_far and (values > 0).any() and not (values < 0).any())


def use_log(axes: Axes) -> None:
    """Put what has been drawn on a log scale. A constant, such as a fixed stepsize, gets room."""
    low, high = axes.dataLim.minposy, axes.dataLim.ymax
    if low < 1 / LARGEST:
        axes.set_ylim(1 / LARGEST, 10 * max(high, 1 / LARGEST))
    elif low <= high < 1.05 * low:
        axes.set_ylim(low / 2, high * 2)
    axes.set_yscale("log", nonpositive="mask")


def label_axis(axis: Axis, key: str) -> None:
    """Name an axis for a key of metrics.jsonl, with its unit. Set the scale first."""
    log = axis.get_scale() == "log"
    axis.set_label_text(plain(name_of(key)) + " (log scale)" * log)
    if log:
        axis.set_major_formatter(_PlainLog())
        axis.set_minor_formatter(_PlainLog(minor_thresholds=(1, 0.4)))
    elif key.endswith("accuracy"):
        axis.set_major_formatter(lambda share, _: f"{round(100 * share, 4):g}%")
    elif key == "bytes_sent":
        axis.set_major_formatter(EngFormatter("B"))
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True))
    elif key == "iteration":
        axis.set_major_formatter("{x:,.0f}")
        axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))


class _PlainLog(LogFormatter):
    """0.01 and 1e-6, as a topology file spells them."""

    def __call__(self, x: float, pos: int | None = None) -> str:
        return f"{x:g}".replace("e-0", "e-") if super().__call__(x, pos) else ""
