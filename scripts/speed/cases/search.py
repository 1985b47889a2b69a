"""The rivals' learning rates: three for each, around the ones that the race uses."""

from scripts.speed.bench import Bench
from scripts.speed.flower import flower_to_target
from scripts.speed.markdown import Cells, percent
from scripts.speed.processes import Row
from scripts.speed.race import DDP, FLOWER, ddp
from scripts.speed.works import BUDGETS, WORKS

LADDER = (3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1)


def run(bench: Bench) -> None:
    for work in WORKS.values():
        for rate in _around(work.flower_rate):
            labels = {"work": work.data, "system": FLOWER, "rate": rate}
            bench.measure(labels, flower_to_target, work, rate)
        # By default at the budget below the race's, with which no rate should reach the target.
        epochs = bench.options.epochs or BUDGETS[BUDGETS.index(work.ddp_budget) - 1]
        for rate in _around(work.adamw_rate):
            labels = {"work": work.data, "system": DDP, "rate": rate, "epochs": epochs}
            bench.measure(labels, ddp, epochs, work, rate)


def _around(rate: float) -> tuple[float, ...]:
    return LADDER[LADDER.index(rate) - 1 :][:3]


def table(rows: list[Row]) -> list[Cells]:
    return [
        {
            "Work": f"{row['work']}, to {row['target']:.1%}",
            "System": row["system"],
            "Rate": row["rate"],
            "Epochs": f"{row['epochs']:g}",
            "Score": percent(row["accuracy"]),
        }
        for row in rows
    ]
