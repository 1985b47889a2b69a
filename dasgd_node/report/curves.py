"""A run's metrics against the iteration, cut to the points that a figure can show."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from numpy.typing import NDArray

from dasgd_node.report.faults import FAULTS, Incident
from dasgd_node.report.nodes import Array, NodeRecord
from dasgd_node.report.page import Chart
from dasgd_node.report.runs import Run
from dasgd_node.report.style import (
    BLUE,
    COLOURS,
    INK,
    MUTED,
    RED,
    add_legend,
    label_axis,
    new_axes,
    plain,
    suits_log,
    title_of,
    use_log,
)

POINTS = 400
# Batch losses are noisy, so that many nodes' lines would cover one another.
LOSS_POINTS = 120
# More lines than this would hide the curves. The timeline shows every fault.
MAX_FAULT_LINES = 12
_OWN_AND_ALL = "Each node on its own test samples, and the network on all of them."
# By file name: the key of a node's own value, that of the network's, and the caption.
_CHARTS = {
    "accuracy": ("local_test_accuracy", "test_accuracy", _OWN_AND_ALL),
    "metric": ("local_test_metric", "test_metric", _OWN_AND_ALL),
    "test-loss": ("local_test_loss", "test_loss", _OWN_AND_ALL),
    "loss": ("loss", None, "On each node's own training batches."),
    "stepsize": ("stepsize", None, "Nodes that agree hide one another's lines."),
    "disagreement": ("disagreement", None, "Each node's estimated distance from the mean model."),
    "epsilon": ("epsilon", None, "A bound on what is spent, which runs a little ahead."),
    "bytes": ("bytes_sent", None, "What each node has sent so far, before TLS."),
}


def curve_charts(run: Run, happened: list[Incident]) -> Iterator[Chart]:
    """One chart for each metric that the folders hold."""
    width = run.furthest.iterations // LOSS_POINTS + 1
    for name, (own, shared, caption) in _CHARTS.items():
        key, every = shared or own, width if own == "loss" else 1
        lines = [_line(node, own, every) for node in run.nodes]
        network = np.column_stack(run.curve(shared, "iteration")) if shared else np.empty((0, 2))
        iterations, values = np.concatenate([network, *lines]).T
        # An exact sum leaves the nodes no disagreement to show.
        if np.isnan(values).all() or (name == "disagreement" and not np.nanmax(values)):
            continue
        axes = new_axes()
        _draw_nodes(axes, run, lines, thin=bool(len(network)))
        if len(network):
            _draw(axes, network[outline(network[:, 1], POINTS)], INK, 2.2, "network")
        if suits_log(key, values):
            use_log(axes)
        zoomed = name == "accuracy" and _zoom_past_the_start(axes, iterations, values)
        if name == "bytes":
            axes.set_ylim(0, max(1, 1.05 * np.nanmax(values)))
        elif name == "epsilon":
            axes.set_ylim(bottom=0)
        _mark(axes, run, happened)
        label_axis(axes.xaxis, "iteration")
        label_axis(axes.yaxis, key)
        add_legend(axes)
        if every > 1:
            caption += f" Each point is the mean of {every:,} iterations."
        if shared and not len(network):
            caption = "Each node on its own test samples."
        if not any(map(len, lines)):
            caption = "The whole network. These folders hold no scores by node."
        caption += " The start is below the scale." * zoomed
        yield Chart(name, title_of(key), caption, axes)


def _line(node: NodeRecord, key: str, every: int) -> Array:
    """Rows of x and y, with a row of NaN for each absence, which breaks the line."""
    parts = [np.empty((0, 2))]
    for rows in node.spells():
        x, y = node.curve(key, rows=rows)
        if len(x):
            share = max(2, POINTS * (rows.stop - rows.start) // len(node.columns["iteration"]))
            x, y = _averaged(x, every), _averaged(y, every)
            parts += [np.column_stack([x, y])[outline(y, share)], np.full((1, 2), np.nan)]
    return np.concatenate(parts)[:-1]


def _draw_nodes(axes: Axes, run: Run, lines: list[Array], thin: bool) -> None:
    if len(lines) <= len(COLOURS):
        for node, line, colour in zip(run.nodes, lines, COLOURS, strict=False):
            if len(line):
                _draw(axes, line, colour, 1.0 if thin else 1.3, plain(node.id, 24))
    elif drawn := [line for line in lines if len(line)]:
        # As pixels, or the page would grow with the number of nodes.
        faint = max(0.2, 2 / len(drawn) ** 0.5 - 0.1) if len(drawn) > 4 else 1
        crowd = LineCollection(drawn, colors=BLUE, linewidths=0.8, alpha=faint, rasterized=True)
        axes.add_collection(crowd)
        axes.plot([], [], color=BLUE, linewidth=0.8, label=f"each of {len(drawn)} nodes")


def _draw(axes: Axes, line: Array, colour: str, width: float, label: str) -> None:
    marker = "o" if len(line) <= 12 else ""
    axes.plot(*line.T, color=colour, linewidth=width, marker=marker, ms=1.8 * width, label=label)


def _zoom_past_the_start(axes: Axes, iterations: Array, values: Array) -> bool:
    """The leap from chance would squeeze the rest of a good run into one line."""
    high = np.nanmax(values)
    low = np.nanmin(values[iterations >= 0.05 * np.nanmax(iterations)])
    room = max(0.01, (high - low) / 2)
    if zoomed := high - np.nanmin(values) > 2 * (high - low + room):
        axes.set_ylim(low - room, high + room / 6)
    return bool(zoomed)


def _mark(axes: Axes, run: Run, happened: list[Incident]) -> None:
    faults = sorted({incident.iteration for incident in happened if incident.kind in FAULTS})
    for index, iteration in enumerate(faults if len(faults) <= MAX_FAULT_LINES else []):
        label = None if index else "fault"
        axes.axvline(iteration, color=RED, linewidth=1, linestyle=":", label=label, zorder=1)
    end = max(1, run.furthest.iterations)
    if run.settled_from is not None:
        axes.axvspan(run.settled_from, end, color=MUTED, alpha=0.09, lw=0, label="settling")
    axes.set_xlim(-0.02 * end, 1.02 * end)


def outline(y: Array, points: int) -> NDArray[np.intp]:
    """Indices of at most `points` + 2 values: both ends, and each stretch's lowest and highest."""
    if len(y) <= points:
        return np.arange(len(y))
    width = -(-len(y) // max(1, points // 2))
    stretches = np.pad(y, (0, -len(y) % width), mode="edge").reshape(-1, width)
    starts = np.arange(0, len(y), width)
    extremes = [starts + stretches.argmin(axis=1), starts + stretches.argmax(axis=1)]
    return np.unique(np.concatenate([[0, len(y) - 1], *extremes]))


def _averaged(values: Array, width: int) -> Array:
    """The mean of every `width` values in a row."""
    stretch = np.arange(len(values)) // width
    return np.bincount(stretch, values) / np.bincount(stretch)
