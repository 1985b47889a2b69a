"""Print the suite's results as Markdown tables.

python -m scripts.suite.report --results suite.jsonl
"""

from collections.abc import Iterable
from statistics import fmean
from typing import Any

from .results import Results, parser_for
from .tasks import TASKS, Task

FIXED_BUDGETS = ("half", "equal", "double", "quadruple")


class Table:
    """One task's runs, averaged over the seeds."""

    def __init__(self, results: Results, task: Task, seeds: Iterable[int]) -> None:
        self._task = task
        self._rows = [row for seed in seeds for row in results.matching(task=task.name, seed=seed)]
        self._best = min if task.loss == "mse" else max

    def runs(self, **key: Any) -> list[dict[str, Any]]:
        return [row for row in self._rows if key.items() <= row.items()]

    def mean(self, field: str = "score", **key: Any) -> float | None:
        """None if there is no such run, or one diverged."""
        values = [row[field] for row in self.runs(**key)]
        return fmean(values) if values and None not in values else None

    def best(self, scores: Iterable[float | None]) -> float | None:
        return self._best((score for score in scores if score is not None), default=None)

    def cells(self) -> dict[str, str]:
        task = self._task
        rates = {"adamw": task.adamw_rates, "fedavg": task.fedavg_rates}
        adamw, fedavg = (
            self.best(self.mean(method=method, rate=rate) for rate in rates[method])
            for method in rates
        )
        settled = [run["last_accuracies"] for run in self.runs(case="open")]
        spreads = [max(last) - min(last) for last in settled if last]
        return {
            "Task (epochs)": f"{task.name} ({task.epochs})",
            "AdamW": _text(adamw),
            "FedAvg": _text(fedavg),
            "`auto`": _text(self.mean(case="equal")),
            "Best fixed budget": _text(self.best(self.mean(case=case) for case in FIXED_BUDGETS)),
            "Open budget": _text(self.mean(case="open")),
            "Stopped at epoch": _text(self.mean("epochs", case="open"), 0),
            "Last three": _text(max(spreads, default=None)),
            "Two classes a node": _text(self.mean(case="by-class")),
            "Ring of 16": _text(self.mean(case="ring-16")),
            "Unsettled": _text(self.mean(case="unsettled")),
        }


def _text(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:.{digits}f}"


def main() -> None:
    args = parser_for(__doc__).parse_args()
    results = Results(args.results)
    for half in ("development", "held-back"):
        tasks = [TASKS[name] for name in args.tasks if TASKS[name].half == half]
        if rows := [Table(results, task, args.seeds).cells() for task in tasks]:
            print(f"\nThe {half} half\n")
            for line in (rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)):
                print("| " + " | ".join(line) + " |")


if __name__ == "__main__":
    main()
