"""The paper's Figures 1 to 5, and two more for claims that it makes without one."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dasgd_node.report.bands import draw_bands
from dasgd_node.report.style import COLOURS, label_axis, styled
from scripts.paper.outcomes import Outcome, Outcomes, series
from scripts.paper.studies import BATCHES, CENTRALISED, DISTRIBUTED, PAPERS_BATCH, SWEEPS

IMAGE_SETS = {"mnist": "MNIST", "cifar10": "CIFAR-10", "cifar100": "CIFAR-100"}
# A method's place here decides its colour in every figure.
METHODS = (*DISTRIBUTED, *CENTRALISED, "dadam")
PANEL = (3.7, 2.7)
DOTS_AN_INCH = 110


def draw_all(outcomes: Outcomes, out: Path) -> None:
    def methods(study: str, *shown: str) -> dict[str, Outcome]:
        cases = {m: o for m, o in outcomes[study].items() if m in ("paper", "auto", *shown)}
        return dict.fromkeys(METHODS, Outcome()) | cases

    def on_images(*shown: str) -> dict[str, dict[str, Outcome]]:
        return {title: methods(study, *shown) for study, title in IMAGE_SETS.items()}

    with styled():
        figures = {
            "1": _accuracy_and_stepsize(on_images(*DISTRIBUTED)),
            "2": _accuracy_and_stepsize(on_images(*CENTRALISED)),
            "3": _accuracy_and_stepsize({f"MNIST: {k}": outcomes[f"mnist {k}"] for k in SWEEPS}),
            "4": _accuracy_and_stepsize(
                {"Mushrooms": methods("mushrooms", *DISTRIBUTED)}, against="iteration"
            ),
            "5": _accuracy_and_stepsize({"CIFAR-10": methods("cifar10", "dadam")}),
            "distance": _distances(outcomes),
            "noise": _noise(methods("noise", *DISTRIBUTED)),
        }
        for name, figure in figures.items():
            figure.savefig(out / f"paper-{name}.png", dpi=DOTS_AN_INCH)


def _panels(rows: int, columns: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure((PANEL[0] * columns, PANEL[1] * rows + 0.3), layout="constrained")
    return figure, list(figure.subplots(rows, columns).flat)


def _legend(figure: Figure, axes: Axes) -> None:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=len(METHODS))


def _accuracy_and_stepsize(
    columns: Mapping[str, Mapping[str, Outcome]], against: str = "epoch"
) -> Figure:
    count = len(columns)
    figure, panels = _panels(2, count) if count > 1 else _panels(1, 2)
    alike = len({tuple(cases) for cases in columns.values()}) == 1
    for index, (title, cases) in enumerate(columns.items()):
        accuracy, stepsize = panels[index::count]
        groups = {label: outcome.runs for label, outcome in cases.items()}
        draw_bands(accuracy, groups, "test_accuracy", against=against)
        draw_bands(stepsize, groups, "stepsize", against=against, log=True)
        accuracy.set_title(title)
        if not alike and any(groups.values()):
            accuracy.legend(loc="lower right", fontsize="small")
    if alike:
        _legend(figure, panels[0])
    return figure


def _distances(outcomes: Outcomes) -> Figure:
    figure, (by_iteration, by_batch) = _panels(1, 2)
    by_iteration.set(title="Mushrooms, full batch", xlabel="Iteration")
    by_batch.set(title="Mushrooms, minibatches", xlabel="Batch size (log scale)", xscale="log")
    by_batch.set_xticks(BATCHES, map(str, BATCHES))
    by_batch.set_xticks([], minor=True)
    for axes, study in ((by_iteration, "convergence"), (by_batch, "batches")):
        for method, cases in series(outcomes[study]).items():
            done = {number: o.distances for number, o in cases.items() if o.distances}
            colour = COLOURS[METHODS.index(method)]
            axes.plot([*done], list(map(np.mean, done.values())), color=colour, label=method)
            for number, distances in done.items():
                axes.plot([number] * len(distances), distances, "o", color=colour, markersize=3)
        axes.set_yscale("log")
        label_axis(axes.yaxis, "distance_to_optimum")
    _legend(figure, by_iteration)
    return figure


def _noise(cases: Mapping[str, Outcome]) -> Figure:
    """One seed, since a mean over seeds would smooth away what is looked for."""
    figure, (loss, stepsize) = _panels(1, 2)
    groups = {label: outcome.runs[:1] for label, outcome in cases.items()}
    draw_bands(loss, groups, "test_loss", against="iteration", log=True)
    draw_bands(stepsize, groups, "stepsize", against="iteration", log=True)
    loss.set_title(f"Mushrooms, batches of {PAPERS_BATCH}")
    _legend(figure, loss)
    return figure
