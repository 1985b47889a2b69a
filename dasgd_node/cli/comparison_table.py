"""A comparison as a table: a row a case, with means and 95% intervals over the seeds."""

import math
from collections.abc import Callable, Sequence
from itertools import groupby

from rich.console import Console
from rich.table import Table
from rich.text import Text

from dasgd_node.launch.comparison.results import Result, mean_and_margin
from dasgd_node.report.wording import printable, size

Style = Callable[[float], str]
# By key, the heading, and how the mean and the margin are written.
_COLUMNS: dict[str, tuple[str, Style, Style]] = {
    "test_accuracy": ("test accuracy", "{:.2%}".format, lambda margin: f"{100 * margin:.2f}"),
    "test_metric": ("test metric", "{:#.4g}".format, "{:.2g}".format),
    "test_loss": ("test loss", "{:#.4g}".format, "{:.2g}".format),
    "train_loss": ("train loss", "{:#.4g}".format, "{:.2g}".format),
    "epsilon": ("epsilon", "{:.3g}".format, "{:.1g}".format),
    "iterations": ("iterations", "{:.0f}".format, "{:.0f}".format),
    "seconds": ("seconds", "{:.1f}".format, "{:.1f}".format),
    "bytes_sent": ("sent", size, size),
}


def print_comparison(results: Sequence[Result]) -> None:
    finished = [run.figures for run in results if run.state == "finished"]
    all_tested = all("test_loss" in figures for figures in finished)
    keys = [key for key in _COLUMNS if any(key in figures for figures in finished)]
    keys = [key for key in keys if key != "train_loss" or not all_tested]
    table, notes = Table("case", box=None, pad_edge=False), []
    for heading in ("runs", *(_COLUMNS[key][0] for key in keys)):
        table.add_column(heading, justify="right")
    for label, group in groupby(results, lambda run: printable(run.case.label)):
        runs = list(group)
        failed = [str(run.seed) for run in runs if run.state != "finished"]
        count = f"{len(runs) - len(failed)}/{len(runs)}"
        table.add_row(Text(label), count, *(_estimate(key, runs) for key in keys))
        if failed:
            notes.append(f"Diverged, and left out: {label} (seed {', '.join(failed)}).")
    if "epsilon" in keys:
        notes.append("Private runs' scores are noisy estimates, and each run adds to the tally.")
    if any("test_loss" not in figures and "epsilon" not in figures for figures in finished):
        notes.append("Runs that hold no samples out lack test scores; give the data a test set.")
    # A long line may wrap, but no figure is cut short to fit.
    Console(width=10_000).print(table)
    print(
        "Means over the seeds, ± their 95% interval where two or more finished.", *notes, sep="\n"
    )


def _estimate(key: str, runs: Sequence[Result]) -> str:
    _, of_mean, of_margin = _COLUMNS[key]
    mean, margin = mean_and_margin([run.figures.get(key, math.nan) for run in runs])
    if math.isnan(mean):
        return "-"
    # Epsilon is planned, and hardly differs from seed to seed.
    bare = math.isnan(margin) or key == "epsilon"
    return of_mean(mean) if bare else f"{of_mean(mean)} ± {of_margin(margin)}"
