"""The report on a comparison."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from dasgd_node.launch.comparison.results import mean_and_margin
from dasgd_node.report import style
from dasgd_node.report.bands import draw_bands
from dasgd_node.report.comparison import Case
from dasgd_node.report.page import Chart, Page, Table, Tone
from dasgd_node.report.runs import Run
from dasgd_node.report.wording import SCORES, amount, counted, listed

# Past this, neither lines nor a legend can be told apart.
MAX_DRAWN = 24
_AGAINST = {"epoch": "epoch", "seconds": "time", "bytes_sent": "traffic"}
_COSTS = {"epochs": "Epochs", "seconds": "Time", "bytes_sent": "Sent"}
_PENDING = ("missing", "unfinished", "interrupted")


def comparison_report(cases: list[Case]) -> Page:
    trials = [(case, trial) for case in cases for trial in case.trials]
    others = [(case, trial) for case, trial in trials if not (trial.run and trial.run.finished)]
    scored = {key for case in cases for run in case.runs for key in run.scores}
    keys = [key for key in (*SCORES, "train_loss") if key in scored]
    tone: Tone = "doubtful" if others else "good"
    if others and len(others) == len(trials) and all(t.state not in _PENDING for _, t in others):
        tone = "bad"
    lines = list(_leader(cases, keys[0])) if keys else []
    if others:
        states = Counter(trial.state.replace("_", " ") for _, trial in others)
        told = ", ".join(f"{count} {state}" for state, count in states.items())
        lines.append(f"Left out of the means and the curves: {told}.")
    if private := any(run.epsilon is not None for case in cases for run in case.runs):
        lines.append(
            "A private run's final scores are noisy estimates. Curves of local scores are the "
            "mean of the sites' exact ones, which epsilon does not cover."
        )
    if cases[MAX_DRAWN:]:
        lines.append(f"The figures show the first {MAX_DRAWN} cases.")
    words = ("Case", "State", "Message")
    unfinished = Table(
        "Runs that did not finish",
        ["Case", "Seed", "State", "Message"],
        [[c.label, str(t.seed), t.state.replace("_", " "), t.error or ""] for c, t in others],
        words,
    )
    settings = [
        [case.label, listed([f"{key}={value}" for key, value in case.settings.items()], 50)]
        for case in cases
    ]
    return Page(
        tone,
        f"{counted(len(cases), 'case')} compared: "
        f"{len(trials) - len(others)} of {counted(len(trials), 'run')} finished",
        lines,
        [_results(cases, keys + ["epsilon"] * private), *[unfinished] * bool(others)],
        list(_charts(cases[:MAX_DRAWN], keys, private)),
        [Table("Settings", ["Case", "Changes"], settings, ("Case", "Changes"))],
    )


def _interval(case: Case, key: str) -> tuple[float, float]:
    return mean_and_margin([_value(run, key) for run in case.runs])


def _value(run: Run, key: str) -> float:
    value = getattr(run, key) if key in _COSTS else run.furthest.last(key)
    return math.nan if value is None else value


def _written(case: Case, key: str) -> str:
    mean, margin = _interval(case, key)
    if math.isnan(mean):
        return "-"
    if math.isnan(margin) or key == "epsilon":
        return amount(key, mean)
    return f"{amount(key, mean)} ± {margin:{'.2%' if key == 'test_accuracy' else '.2g'}}"


def _leader(cases: list[Case], key: str) -> Iterator[str]:
    # Only its author knows which way a metric of the task's own is better.
    key = "test_loss" if key == "test_metric" else key
    sign, word = (1, "highest") if key == "test_accuracy" else (-1, "lowest")
    intervals = [(*_interval(case, key), case) for case in cases]
    ranked = sorted((i for i in intervals if not math.isnan(i[0])), key=lambda i: -sign * i[0])
    if len(ranked) < 2:
        return
    (best, reach, leader), *rest = ranked
    name = style.name_of(key).lower()
    yield f"{leader.label} has the {word} mean {name}: {_written(leader, key)}."
    if close := [case.label for mean, margin, case in rest if abs(best - mean) <= reach + margin]:
        yield f"Its 95% interval overlaps with that of {listed(close)}."
    if any(math.isnan(margin) for _, margin, _ in ranked):
        yield "A case with one finished run has no interval."


def _results(cases: list[Case], keys: list[str]) -> Table:
    rows = [
        [
            case.label,
            *(_written(case, key) for key in keys),
            f"{len(case.runs)} of {len(case.trials)}",
            *(amount(key, _interval(case, key)[0] if case.runs else None) for key in _COSTS),
        ]
        for case in cases
    ]
    return Table(
        "Results",
        ["Case", *map(style.name_of, keys), "Finished", *_COSTS.values()],
        rows,
        ("Case",),
        "Means over the seeds that finished, ± half the 95% interval by Student's t.",
    )


def _charts(cases: list[Case], keys: list[str], private: bool) -> Iterator[Chart]:
    if keys:
        yield _final_scores(cases, keys[0])
    if private:
        # A private run has the network's scores only at its end.
        keys = [f"local_{key}" for key in keys or SCORES[:1]]
    wanted = [(key, against) for key in keys[:1] for against in _AGAINST]
    wanted += [(key, "epoch") for key in (*keys, "train_loss", "stepsize", "disagreement")]
    # Told apart by number where labels repeat.
    repeated = len({case.label for case in cases}) < len(cases)
    groups = {f"{n}. " * repeated + case.label: case.runs for n, case in enumerate(cases, 1)}
    for key, against in dict.fromkeys(wanted):
        values = [node.curve(key)[1] for case in cases for run in case.runs for node in run.nodes]
        if not any(map(np.any if key == "disagreement" else len, values)):
            continue
        log = style.suits_log(key, np.concatenate(values))
        axes = style.new_axes()
        draw_bands(axes, groups, key, against=against, log=log)
        style.add_legend(axes)
        yield Chart(
            f"{key}-by-{_AGAINST[against]}".replace("_", "-"),
            f"{style.title_of(key)} by {_AGAINST[against]}",
            f"The {'geometric ' * log}mean over seeds, in its 95% band.",
            axes,
        )


def _final_scores(cases: list[Case], key: str) -> Chart:
    axes = style.new_axes(max(style.HEIGHT, 0.8 + 0.42 * len(cases)))
    for place, case in enumerate(cases):
        colour = style.COLOURS[place % len(style.COLOURS)]
        mean, margin = _interval(case, key)
        seeds = [_value(run, key) for run in case.runs]
        ends = np.array([mean - margin, mean + margin])
        ends = ends.clip(0, 1) if key == "test_accuracy" else ends
        axes.axhline(place, color=style.FAINT, linewidth=0.8, zorder=1)
        axes.plot(ends, [place] * 2, color=colour, lw=7, alpha=0.3, solid_capstyle="butt")
        axes.plot(seeds, [place] * len(seeds), "o", color=colour, markersize=4)
        axes.plot(mean, place, "|", color=style.INK, markersize=10, markeredgewidth=1.5)
        label = style.plain(case.label) + ("" if seeds else ": no run finished")
        axes.annotate(
            label,
            (0.01, place),
            (0, 7),
            xycoords=("axes fraction", "data"),
            textcoords="offset points",
        )
    axes.set(yticks=[], ylim=(len(cases) - 0.6, -0.7))
    axes.spines["left"].set_visible(False)
    style.label_axis(axes.xaxis, key)
    caption = "A dot for each seed, a tick for their mean, and a bar for its 95% interval."
    return Chart("final", f"Final {style.name_of(key).lower()}", caption, axes)
