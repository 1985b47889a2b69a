"""The network as a picture: peers on a circle, and the weights of W on its edges."""

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize

from dasgd_node.report import style
from dasgd_node.report.nodes import Array
from dasgd_node.report.page import Chart
from dasgd_node.report.runs import Run
from dasgd_node.report.wording import counted

MAX_NAMES = 16
MAX_WRITTEN_WEIGHTS = 16
# Past this, a picture of every edge is a solid disc that takes seconds to paint.
MAX_EDGES = 5000


def graph_chart(run: Run) -> Chart | None:
    """None if the weights are not known."""
    if not run.weights:
        return None
    peers = run.peers
    index = {peer: number for number, peer in enumerate(peers)}
    angles = 2 * np.pi * np.arange(len(peers)) / len(peers)
    places = np.column_stack([np.sin(angles), np.cos(angles)]) * (len(peers) > 1)
    edges = [
        (index[peer], index[other], weight)
        for peer, row in run.weights.items()
        for other, weight in row.items()
        if index.get(other, -1) > index[peer]
    ]
    caption = f"{counted(len(peers), 'peer')} and {counted(len(edges), 'edge')}"
    if len(edges) > MAX_EDGES:
        caption += f", of which one in {(step := -(-len(edges) // MAX_EDGES))} is drawn"
        edges = edges[::step]
    caption += ", with the weights of W."
    axes = style.new_axes(style.HEIGHT + 0.2)
    axes.set(aspect="equal", xlim=(-1.45, 1.45), ylim=(-1.3, 1.3))
    axes.set_axis_off()
    if edges:
        _draw_edges(axes, places, edges)
    colours = dict.fromkeys((node.id for node in run.nodes), style.BLUE)
    if len(colours) <= len(style.COLOURS):
        colours = dict(zip(colours, style.COLOURS, strict=False))
    axes.scatter(
        places[:, 0],
        places[:, 1],
        s=min(200, 2500 / len(peers)),
        c=[colours.get(peer, "white") for peer in peers],
        edgecolors=[colours.get(peer, style.MUTED) for peer in peers],
        linewidths=min(1.2, 60 / len(peers)),
        zorder=3,
    )
    step = -(-len(peers) // MAX_NAMES)
    for peer, place in zip(peers[::step], places[::step], strict=True):
        name = style.plain(peer, 14)
        if len(edges) <= MAX_WRITTEN_WEIGHTS:
            others = sum(w for other, w in run.weights.get(peer, {}).items() if other != peer)
            name += "\n" if len(name) > 6 else " "
            name += f"({round(1 - others, 9):.2g})"
        _write_beside(axes, place, name)
    if len(edges) <= MAX_WRITTEN_WEIGHTS:
        caption += " A peer's weight for itself is in brackets."
    if len(colours) < len(peers):
        caption += " A hollow peer's folder is not here."
    return Chart("graph", "Graph", caption, axes)


def _draw_edges(axes: Axes, places: Array, edges: list[tuple[int, int, float]]) -> None:
    segments = [places[[a, b]] for a, b, _ in edges]
    weights = np.array([weight for _, _, weight in edges])
    heaviest = weights.max() or 1
    if len(edges) > MAX_WRITTEN_WEIGHTS:
        shades = ListedColormap(colormaps["Blues"](np.linspace(0.3, 1)))
        lines = LineCollection(segments, array=weights, cmap=shades, norm=Normalize(0, heaviest))
        lines.set(linewidth=min(1.2, 12 / len(edges) ** 0.5), rasterized=len(edges) > 200)
        axes.add_collection(lines, autolim=False)
        axes.figure.colorbar(lines, shrink=0.7, label="Edge weight").ax.set_frame_on(False)
        return
    widths = 0.8 + 2.2 * weights / heaviest
    axes.add_collection(LineCollection(segments, colors="#aab2bd", linewidths=widths), False)
    for (a, b, weight), (start, end) in zip(edges, segments, strict=True):
        # Diameters all cross at their middles.
        along = 0.32 if 2 * (b - a) == len(places) > 2 else 0.5
        axes.annotate(
            f"{weight:.2g}",
            start + along * (end - start),
            ha="center",
            va="center",
            size=9,
            bbox={"boxstyle": "round,pad=0.15", "color": "white"},
        )


def _write_beside(axes: Axes, place: Array, text: str) -> None:
    x, y = place if place.any() else (0, 1)
    axes.annotate(
        text,
        tuple(place),
        (11 * x, 11 * y),
        textcoords="offset points",
        ha="left" if x > 0.2 else "right" if x < -0.2 else "center",
        va="bottom" if y > 0.5 else "top" if y < -0.5 else "center",
    )
