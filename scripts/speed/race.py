"""From the launch until a model that meets the target is saved: dasgd, Flower and DDP."""

import json
import sys
from collections.abc import Callable
from itertools import groupby
from statistics import median

from scripts.speed.bench import PROGRAMS, SEED, Bench
from scripts.speed.flower import flower_to_target
from scripts.speed.markdown import Cells, megabytes, percent, seconds, times
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Row
from scripts.speed.relay import Link, relaying
from scripts.speed.works import BUDGETS, Work

OURS, LOW, FLOWER, DDP = "dasgd", "dasgd, traffic low", "Flower", "DistributedDataParallel"
LOOPBACK = "loopback"
# Under this rate the peers choose local steps on the paper's networks.
LOCAL_MEGABITS = 50


def race(bench: Bench, work: Work, link: Link | None = None) -> None:
    labels = {"work": work.data, "link": str(link or LOOPBACK)}
    for system in (OURS,) if link else (OURS, LOW):
        local = system == LOW or (link and link.megabits < LOCAL_MEGABITS)
        for seed in bench.options.seeds:
            first, arguments = work.local_budget if local else work.budget, (link, system, seed)
            climb(bench, labels | {"system": system, "seed": seed}, first, ours, work, *arguments)
    bench.measure(labels | {"system": FLOWER}, flower_to_target, work, work.flower_rate, link)
    if not link:
        climb(bench, labels | {"system": DDP}, work.ddp_budget, ddp, work, work.adamw_rate)


def climb(
    bench: Bench, labels: Row, first: float, how: Callable[..., Row], *arguments: object
) -> None:
    """Give a side one budget after another, until it reaches the target."""
    for epochs in BUDGETS[BUDGETS.index(first) :]:
        if bench.measure(labels | {"epochs": epochs}, how, epochs, *arguments).get("reached", True):
            return


def ours(bench: Bench, epochs: float, work: Work, link: Link | None, system: str, seed: int) -> Row:
    sections: dict[str, Row] = {"training": {"epochs": epochs, "seed": seed}}
    if system == LOW:
        sections["network"] = {"traffic": "low"}
    topology = paper_ring(bench.shards(work.data), work.model, **sections)
    with relaying(link) as relay, bench.crew(f"dasgd-{work.data}", weighs=True) as crew:
        network = Network(crew, topology)
        network.start_over(relay)
        ended = network.finish() | {"peak_pss": crew.peak_pss, "first_step": network.first_step()}
    return _judged(bench, work, ended | {"epochs": epochs})


def ddp(bench: Bench, epochs: float, work: Work, rate: float) -> Row:
    shards = bench.shards(work.data)
    with bench.crew(f"ddp-{work.data}", weighs=True) as crew:
        arguments = crew.folder, work.model, rate, epochs, SEED, *shards
        crew.start("ddp", sys.executable, "-m", f"{PROGRAMS}.ddp", *arguments)
        ended = {"seconds": crew.wait(), "peak_pss": crew.peak_pss, "rate": rate, "epochs": epochs}
    return _judged(bench, work, ended | json.loads((crew.folder / "result.json").read_text()))


def _judged(bench: Bench, work: Work, row: Row) -> Row:
    target = bench.options.target or work.target
    return row | {"target": target, "reached": row["accuracy"] >= target}


def medians(rows: list[Row]) -> list[Row]:
    """For each side, the medians over its seeds of the shortest runs that reached the target."""

    def side(row: Row) -> tuple[str, str, str]:
        return row["work"], row["link"], row["system"]

    found = []
    for _, group in groupby(sorted(rows, key=side), side):
        runs = sorted(group, key=lambda row: (row["reached"], -row["epochs"]))
        best = list({row.get("seed"): row for row in runs}.values())
        figures = ("seconds", "bytes", "epochs", "accuracy", "peak_pss")
        middle = {key: median(row[key] for row in best) for key in figures}
        found.append(
            best[0] | middle | {"runs": len(best), "reached": all(r["reached"] for r in best)}
        )
    return found


def race_table(rows: list[Row]) -> list[Cells]:
    sides = medians(rows)
    flower = {(row["work"], row["link"]): row for row in sides if row["system"] == FLOWER}
    lines = []
    for row in sides:
        theirs = flower.get((row["work"], row["link"]))
        lines.append(
            {
                "Work": f"{row['work']} to {row['target']:.1%}, {row['link']}",
                "System": row["system"],
                "Runs": row["runs"],
                "Seconds": "over " * (not row["reached"]) + seconds(row["seconds"]),
                "Speed / Flower's": times(theirs["seconds"] / row["seconds"]) if theirs else "",
                "MB sent": megabytes(row["bytes"]),
                "Epochs": f"{row['epochs']:g}",
                "Score": percent(row["accuracy"]),
                "Peak PSS, MiB": f"{row['peak_pss'] / 2**20:,.0f}",
            }
        )
    return lines
