"""The numbers behind each claim, as Markdown. A ± is the 95% interval over the seeds."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from dasgd_node.launch.comparison.results import mean_and_margin
from dasgd_node.report.runs import Run
from scripts.paper.figures import IMAGE_SETS, METHODS
from scripts.paper.outcomes import Outcome, Outcomes, series
from scripts.paper.studies import SWEEPS

DATA_SETS = IMAGE_SETS | {"mushrooms": "Mushrooms"}
NOISY = {"noise": "Mushrooms, minibatches"}


def all_tables(outcomes: Outcomes) -> str:
    def by_method(studies: Mapping[str, str], cell: Callable[[Outcome], str]) -> str:
        rows = (
            [method, *(cell(outcomes[study].get(method, Outcome())) for study in studies)]
            for method in METHODS
        )
        return _table(["Method", *studies.values()], rows)

    def over_seeds(measure: Callable[[Run], float], style: str) -> Callable[[Outcome], str]:
        return lambda outcome: _interval(list(map(measure, outcome.runs)), style)

    tables = {
        "Seeds that finished": by_method(DATA_SETS | NOISY, _seeds),
        "Final test accuracy, %": by_method(DATA_SETS, over_seeds(_accuracy, ".1f")),
        "Mean test accuracy over a run's second half, %": by_method(
            DATA_SETS, over_seeds(_late_accuracy, ".1f")
        ),
        "Swing of test accuracy, points": by_method(
            DATA_SETS, over_seeds(lambda run: 100 * _swing(run, "test_accuracy"), ".1f")
        ),
        "Swing of test loss": by_method(
            NOISY, over_seeds(lambda run: _swing(run, "test_loss"), ".1e")
        ),
        "Smallest stepsize of any peer and seed in a run's second half": by_method(
            DATA_SETS | NOISY, _smallest_stepsize
        ),
        "Distance to the optimum at full batch, by iterations": _distances(outcomes["convergence"]),
        "Distance to the optimum, by batch size": _distances(outcomes["batches"]),
        "Sweeps": _sweeps(outcomes),
    }
    return "\n".join(f"## {title}\n\n{table}" for title, table in tables.items())


def _accuracy(run: Run) -> float:
    return 100 * run.scores["test_accuracy"]


def _late_accuracy(run: Run) -> float:
    return 100 * float(_second_half(run.curve("test_accuracy")[1]).mean())


def _second_half(values: np.ndarray) -> np.ndarray:
    return values[len(values) // 2 :]


def _swing(run: Run, key: str) -> float:
    """How far an evaluation in the second half lies from the mean of its neighbours, on average.

    A steady trend counts for nothing.
    """
    return float(np.abs(np.diff(_second_half(run.curve(key)[1]), 2)).mean() / 2)


def _seeds(outcome: Outcome) -> str:
    diverged = sum(result.state == "diverged" for result in outcome.results)
    return f"{len(outcome.runs) or '-'}" + f" ({diverged} diverged)" * bool(diverged)


def _smallest_stepsize(outcome: Outcome) -> str:
    nodes = [node for run in outcome.runs for node in run.nodes]
    smallest = [np.nanmin(_second_half(node.columns["stepsize"])) for node in nodes]
    return f"{min(smallest):.2g}" if smallest else "-"


def _distances(cases: dict[str, Outcome]) -> str:
    methods = series(cases)
    rows = (
        [method, *(_interval(outcome.distances, ".2g") for outcome in found.values())]
        for method, found in methods.items()
    )
    return _table(["Method", *map(str, methods["paper"])], rows)


def _sweeps(outcomes: Outcomes) -> str:
    def cells(on_mnist: Outcome, on_mushrooms: Outcome) -> list[str]:
        curves = [100 * run.curve("test_accuracy")[1][1:] for run in on_mnist.runs]
        return [
            _interval([curve.mean() for curve in curves], ".1f"),
            _interval(list(map(_accuracy, on_mnist.runs)), ".1f"),
            _interval(on_mushrooms.distances, ".2g"),
        ]

    rows = (
        [label, *cells(outcome, outcomes[f"mushrooms {key}"][label])]
        for key in SWEEPS
        for label, outcome in outcomes[f"mnist {key}"].items()
        if label != "auto"
    )
    heads = ["Setting", "MNIST, mean over the run, %", "MNIST, final, %", "Mushrooms, distance"]
    return _table(heads, rows)


def _interval(values: Sequence[float], style: str) -> str:
    if not values:
        return "-"
    mean, margin = mean_and_margin(values)
    return format(mean, style) + f" ± {margin:{style}}" * (len(values) > 1)


def _table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    filled = [row for row in rows if set(row[1:]) != {"-"}]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heads, ["---"] * len(heads), *filled])
