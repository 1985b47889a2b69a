"""Charts with one lane for each node: what happened when, and where the time went."""

from collections.abc import Iterable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from dasgd_node.report import style
from dasgd_node.report.faults import NAMES, Incident
from dasgd_node.report.nodes import NodeRecord
from dasgd_node.report.page import Chart
from dasgd_node.report.runs import Run

MAX_LABELS = 18
# A chart with more shapes than this draws them as pixels, to keep the page small.
MAX_SHAPES = 200
_MARKS = {
    "lost": ("X", style.RED),
    "joined": ("o", style.GREEN),
    "link_down": ("v", style.ORANGE),
    "resumed": (">", style.INK),
    "backed_off": ("D", style.WINE),
    "paced": ("s", style.PINK),
}
_PARTS = {"gradient": style.BLUE, "waiting": style.ORANGE, "the rest": "#c3cad3"}


def timeline(run: Run, happened: list[Incident]) -> Chart:
    # An event that names no peer is the whole network's, and stands above the lanes.
    unnamed = any(not incident.peers for incident in happened)
    named = [peer for incident in happened for peer in incident.peers]
    names = list(dict.fromkeys(["(all)"] * unnamed + run.peers + named))
    lane = {name: index for index, name in enumerate(names)}
    axes = _lanes(names, [lane[peer] for peer in named])
    end = max(1, run.furthest.iterations)
    turn = np.inf if run.settled_from is None else run.settled_from
    spells = [
        (lane[node.id], max(0, iterations[0] - 1), iterations[-1])
        for node in run.nodes
        for iterations in (node.columns["iteration"][rows] for rows in node.spells())
    ]
    before = [(y, first, min(last, turn)) for y, first, last in spells if first < turn]
    after = [(y, max(first, turn), last) for y, first, last in spells if last > turn]
    _bars(axes, before, len(names), "#bfe0f5", "training")
    _bars(axes, after, len(names), "#6aa9d2", "settling")
    for kind in dict.fromkeys(incident.kind for incident in happened):
        spots = [
            (incident.iteration, lane[peer])
            for incident in happened
            if incident.kind == kind
            for peer in incident.peers or ["(all)"]
        ]
        marker, colour = _MARKS.get(kind, ("*", style.GREY))
        axes.scatter(
            [x for x, _ in spots],
            [y for _, y in spots],
            s=75,
            marker=marker,
            color=colour,
            edgecolors="white",
            linewidths=0.8,
            zorder=4 if kind == "lost" else 3,
            clip_on=False,
            rasterized=len(spots) > MAX_SHAPES,
            label=style.plain(NAMES.get(kind, kind), 20),
        )
    last = max([end, *(incident.iteration for incident in happened)])
    axes.set_xlim(-0.02 * last, 1.02 * last)
    style.label_axis(axes.xaxis, "iteration")
    style.add_legend(axes)
    caption = "The iterations that each node ran."
    if any(incident.kind == "resumed" for incident in happened):
        caption += " A node resumes from its last checkpoint, and drops the rows after it."
    if len(run.nodes) < len(run.peers):
        caption += " A node whose folder is not here has no bar."
    return Chart("timeline", "Timeline", caption, axes)


def time_split(run: Run) -> Chart | None:
    """None if no node has timed its work."""
    timed = {node.id: parts for node in run.nodes if (parts := seconds_spent(node))}
    if not timed:
        return None
    axes = _lanes(list(timed))
    edges = np.cumsum([(0, *parts) for parts in timed.values()], axis=1)
    for index, (part, colour) in enumerate(_PARTS.items()):
        bars = zip(range(len(timed)), edges[:, index], edges[:, index + 1], strict=True)
        _bars(axes, bars, len(timed), colour, part)
    axes.set_xlim(0, 1.02 * edges.max() or 1)
    style.label_axis(axes.xaxis, "seconds")
    style.add_legend(axes)
    caption = (
        "Waiting is time inside exchanges with neighbours; the node that waits least sets the "
        "pace. The rest is starting, updates, evaluations and saving."
    )
    return Chart("time", "Where the time went", caption, axes)


def seconds_spent(node: NodeRecord) -> tuple[float, float, float] | None:
    """On gradients, on waiting and on the rest."""
    gradient, waiting = node.last("gradient_seconds"), node.last("waiting_seconds")
    if gradient is None or waiting is None:
        return None
    return gradient, waiting, max(0, (node.last("seconds") or 0) - gradient - waiting)


def _lanes(names: Sequence[str], notable: Sequence[int] = ()) -> Axes:
    """Where only some names fit, those of the `notable` lanes come first."""
    axes = style.new_axes(min(style.HEIGHT + 0.5, 1.3 + 0.4 * len(names)))
    step = -(-len(names) // MAX_LABELS)
    ticks: list[int] = []
    for lane in dict.fromkeys([*notable, *range(0, len(names), step)]):
        if all(abs(lane - other) >= step for other in ticks):
            ticks.append(lane)
    axes.set_yticks(ticks, [style.plain(names[lane], 16) for lane in ticks])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.grid(False, axis="y")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    return axes


def _bars(
    axes: Axes, bars: Iterable[tuple[int, float, float]], lanes: int, colour: str, label: str
) -> None:
    """Each bar is a lane, a start and an end."""
    half = 0.3 if lanes <= 3 * MAX_LABELS else 0.5
    corners = [
        [(start, y - half), (end, y - half), (end, y + half), (start, y + half)]
        for y, start, end in bars
    ]
    if corners:
        shapes = PolyCollection(corners, facecolor=colour, linewidth=0, label=label)
        shapes.set(rasterized=len(corners) > MAX_SHAPES, antialiased=half < 0.5)
        axes.add_collection(shapes, autolim=False)
