"""Flower's learning rate, chosen by the rounds that the tuned client takes to the target."""

from scripts.speed.bench import Bench
from scripts.speed.flower import flower_to_target
from scripts.speed.markdown import Cells
from scripts.speed.processes import Row

# The quickstart's own rate is 0.1.
RATES = {"mnist": (0.03, 0.1, 0.3), "cifar10": (0.03, 0.1, 0.01)}


def run(bench: Bench) -> None:
    for data, rates in RATES.items():
        rounds = bench.options.rounds
        for rate in bench.options.rates or rates:
            labels = {"data": data, "rate": rate}
            row = bench.measure(labels, flower_to_target, data, "tuned", rate, rounds)
            if row.get("reached"):
                rounds = row["epochs"]


def table(rows: list[Row]) -> list[Cells]:
    return [
        {
            "Work": f"{row['data']}, to {row['target']:.1%}",
            "Rate": row["rate"],
            "Rounds": "over " * (not row["reached"]) + str(row["epochs"]),
            "Score by round, %": ", ".join(f"{100 * score:.1f}" for score in row["accuracies"]),
        }
        for row in rows
    ]
