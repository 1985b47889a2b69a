"""Groups of runs that differ only in their seeds, each as a mean curve in a 95% band."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from dasgd_node.launch.comparison.results import mean_and_margin
from dasgd_node.report.curves import outline
from dasgd_node.report.nodes import LARGEST, Array
from dasgd_node.report.runs import Run
from dasgd_node.report.style import COLOURS, label_axis, plain, use_log

POINTS = 600
_DASHES = ("solid", "dashed", "dotted", "dashdot")


def draw_bands(
    axes: Axes,
    groups: Mapping[str, Sequence[Run]],
    metric: str | Callable[[Run], tuple[Array, Array]],
    *,
    against: str = "epoch",
    log: bool = False,
) -> None:
    """Draw a labelled line and its band for each group. A group's place decides its colour.

    `metric` is a key of metrics.jsonl, or a function from a run to its x and y, and then the
    caller labels the y axis. A run that ended before the others keeps its last value. With `log`,
    the mean and the band are those of the logarithms, and values of 0 or less are left out.
    """
    key = metric if isinstance(metric, str) else ""
    for index, (label, runs) in enumerate(groups.items()):
        curves = [
            run.curve(key, against) if isinstance(metric, str) else metric(run) for run in runs
        ]
        x, seeds = _aligned(curves, log)
        if not len(x):
            continue
        mean, margin = mean_and_margin(seeds)
        kept = outline(mean, POINTS)
        x, mean, margin = x[kept], mean[kept], margin[kept]
        band = np.concatenate([mean - margin, (mean + margin)[::-1]])
        # Two seeds can give a band so wide that it would flatten every curve, so the view
        # follows it only a little way past the seeds' own values.
        room = np.ptp(seeds) / 4
        view = band.clip(seeds.min() - room, seeds.max() + room)
        if log:
            mean, band, view = (10 ** v.clip(max=np.log10(LARGEST)) for v in (mean, band, view))
        if key.endswith("accuracy"):
            band, view = band.clip(0, 1), view.clip(0, 1)
        lap, place = divmod(index, len(COLOURS))
        axes.plot(
            x,
            mean,
            color=COLOURS[place],
            linestyle=_DASHES[lap % len(_DASHES)],
            marker="o" if len(x) == 1 else "",
            label=plain(label),
        )
        if len(seeds) > 1:
            around = np.concatenate([x, x[::-1]])
            shape = PolyCollection(
                [np.column_stack([around, band])], facecolor=COLOURS[place], alpha=0.18, linewidth=0
            )
            axes.add_collection(shape, autolim=False)
            axes.update_datalim(np.column_stack([around, view]))
    if log:
        use_log(axes)
    axes.autoscale_view()
    label_axis(axes.xaxis, against)
    label_axis(axes.yaxis, key)


def _aligned(curves: Sequence[tuple[Array, Array]], log: bool) -> tuple[Array, Array]:
    """One x for all, from where all have begun, and a row of y or its logarithm for each."""
    usable = []
    for x, y in (map(np.asarray, curve) for curve in curves):
        if (known := np.isfinite(y) & (y > 0 if log else True)).any():
            # A node that is away drops out of the mean time, which may then step back.
            usable.append(
                (np.maximum.accumulate(x[known]), np.log10(y[known]) if log else y[known])
            )
    if not usable:
        return np.empty(0), np.empty((0, 0))
    shared = np.unique(np.concatenate([x for x, _ in usable]))
    shared = shared[shared >= max(x[0] for x, _ in usable)]
    return shared, np.array([np.interp(shared, x, y) for x, y in usable])
