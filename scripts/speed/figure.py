"""The `loopback` race as a picture: each side's time and bytes to the target."""

from pathlib import Path

from matplotlib.figure import Figure

from dasgd_node.report.style import styled
from scripts.speed.bench import Bench
from scripts.speed.race import DDP, FLOWER, LOW, OURS, medians
from scripts.speed.works import WORKS

TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10", "fashion-mnist": "Fashion-MNIST"}


def draw_race(bench: Bench) -> Path:
    rows = [row for row in bench.results("loopback") if "failure" not in row]
    sides = {(row["work"], row["system"]): row for row in medians(rows)}
    with styled():
        figure = Figure((8.4, 3.2), layout="constrained")
        panels = figure.subplots(1, len(WORKS), sharey=True)
        for axes, work in zip(panels, WORKS.values(), strict=True):
            for system in (OURS, LOW, FLOWER, DDP):
                row = sides[work.data, system]
                # An arrow marks a side that was stopped short of the target.
                marker = "o" if row["reached"] else ">"
                axes.plot(row["seconds"], row["bytes"] / 1e6, marker, markersize=8, label=system)
            title = f"{TITLES[work.data]} to {100 * work.target:g}%"
            axes.set(title=title, xlabel="Seconds since the launch", yscale="log")
            axes.set_xlim(0, 1.05 * axes.get_xlim()[1])
        panels[0].set_ylabel("MB sent in all")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        figure.savefig(path := bench.runs.parent / "race.png", dpi=130)
    return path
