"""The charts of a scorecard: ROC, precision-recall and calibration curves, and confusion."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from dasgd_node.report.page import Chart
from dasgd_node.report.style import BLUE, COLOURS, INK, MUTED, add_legend, new_axes, plain
from dasgd_node.scores.scorecard import Curves, Part, Scorecard
from dasgd_node.scores.wording import figure

# A larger confusion matrix is left to scores.json, and in one over the second, so are the counts.
MOST_SHADED, MOST_NUMBERED = 30, 12
HEIGHT = 3.5

Drawn = list[tuple[Part, Curves]]


def score_charts(card: Scorecard) -> Iterator[Chart]:
    two = (card.task, len(card.parts)) == ("classes", 2)
    drawn = [(part, part.curves) for part in card.parts[two:] if part.curves]
    scope = "" if two else " Each line is one against the rest."
    scope += " Past 8 lines, all share a colour." * (len(drawn) > len(COLOURS))
    noise = " The counts have noise added." * card.noisy
    if drawn:
        caption = "The dashed line is chance." + scope + noise
        yield Chart("roc", "ROC curve", caption, _roc(drawn))
        caption = "The dashed line is chance." * two + scope + noise
        yield Chart("precision-recall", "Precision and recall", caption, _precision(drawn, card))
        caption = "On the dashed line, a probability means what it says."
        caption += " Bars are 95% intervals." if two else scope
        yield Chart("calibration", "Calibration", caption + noise, _calibration(drawn))
    if card.confusion and len(card.parts) <= MOST_SHADED:
        caption = "The answer is the likeliest class. Shades are shares of each true class."
        yield Chart("confusion", "Confusion matrix", caption + noise, _confusion(card))


def _roc(drawn: Drawn) -> Axes:
    axes = _unit_square("False positive rate", "Recall", (0, 1))
    for place, (part, curves) in enumerate(drawn):
        axes.plot(*_columns(curves.roc), **_line(drawn, place, part, "auroc", "AUROC"))
    add_legend(axes)
    return axes


def _precision(drawn: Drawn, card: Scorecard) -> Axes:
    share = drawn[0][0].samples / max(card.samples, 1)
    axes = _unit_square("Recall", "Precision", (share, share) if len(drawn) == 1 else None)
    for place, (part, curves) in enumerate(drawn):
        points = [(0.0, precision) for _, precision in curves.precision_recall[:1]]
        style = _line(drawn, place, part, "average_precision", "average precision")
        axes.step(*_columns(points + curves.precision_recall), where="pre", **style)
    add_legend(axes)
    return axes


def _calibration(drawn: Drawn) -> Axes:
    axes = _unit_square("Predicted probability", "Observed share", (0, 1))
    for place, (part, curves) in enumerate(drawn):
        bins, style = curves.calibration, _line(drawn, place, part, "brier", "Brier score")
        x, observed = [each.predicted for each in bins], [each.observed for each in bins]
        axes.plot(x, [share.value for share in observed], marker="o", markersize=3, **style)
        if len(drawn) == 1:
            axes.vlines(x, [s.low for s in observed], [s.high for s in observed], BLUE, alpha=0.4)
    add_legend(axes)
    return axes


def _confusion(card: Scorecard) -> Axes:
    counts, axes = np.array(card.confusion), new_axes(HEIGHT + 0.21)
    shares, count = counts / counts.sum(1, keepdims=True).clip(1), len(counts)
    edges = np.arange(count + 1) - 0.5
    axes.pcolormesh(edges, edges, shares, cmap="Blues", vmin=0, vmax=1)
    names = [plain(part.name, 14) for part in card.parts]
    upright, size = sum(map(len, names)) > 36, 10 if count <= MOST_NUMBERED else 6
    axes.set_xticks(range(count), names, rotation=90 * upright, fontsize=size)
    axes.set_yticks(range(count), names, fontsize=size)
    axes.set(xlabel="Answer", ylabel="True class", ylim=(count - 0.5, -0.5))
    axes.grid(False)
    points = min(12, 380 / count / len(f"{counts.max():,}"))
    for (row, column), rows in np.ndenumerate(counts):
        if count <= MOST_NUMBERED and (rows or count <= 4):
            colour = "white" if shares[row, column] > 0.55 else INK
            axes.text(column, row, f"{rows:,}", ha="center", va="center", color=colour, size=points)
    return axes


def _unit_square(across: str, up: str, dashed: tuple[float, float] | None) -> Axes:
    axes = new_axes(HEIGHT)
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    if dashed:
        axes.plot((0, 1), dashed, color=MUTED, linestyle="--", linewidth=0.8)
    return axes


def _line(drawn: Drawn, place: int, part: Part, key: str, name: str) -> dict[str, Any]:
    if len(drawn) > len(COLOURS):
        return {"color": BLUE, "alpha": 0.5, "linewidth": 1}
    label = plain(part.name, 20)
    if key in part.scores:
        label += f": {f'{name} ' * (len(drawn) == 1)}{figure(key, part.scores[key].value)}"
    return {"color": COLOURS[place], "label": label}


def _columns(points: list[tuple[float, float]]) -> np.ndarray:
    return np.array(points).reshape(-1, 2).T
