"""The `loopback` race as a picture: test accuracy against the time since the launch."""

from pathlib import Path

from matplotlib.figure import Figure

from dasgd_node.report.style import MUTED, label_axis, styled
from scripts.speed.bench import Bench
from scripts.speed.processes import Row, Tail

TITLES = {"mnist": "MNIST", "cifar10": "CIFAR-10"}
LOWEST = {"mnist": 0.94, "cifar10": 0.6}
NAMES = {"Flower tuned": "Flower with bfloat16 and channels-last"}


def draw_race(bench: Bench) -> Path:
    with styled():
        figure = Figure((8.4, 3), layout="constrained")
        for axes, data in zip(figure.subplots(1, len(TITLES)), TITLES, strict=True):
            rows = [row for row in bench.results("loopback") if row["work"] == data]
            for row in rows:
                label = NAMES.get(row["system"], row["system"])
                (line,) = axes.plot(*_curve(bench.runs / row["folder"], row), ".-", label=label)
                end, colour = (row["seconds"], row["accuracy"]), line.get_color()
                place = {"xytext": (0, 6), "textcoords": "offset points", "ha": "center"}
                axes.annotate(f"{row['seconds']:.0f} s", end, color=colour, **place)
            target = bench.target(data)
            axes.axhline(target, color=MUTED, linestyle=":", linewidth=1)
            top = target + (target - LOWEST[data]) / 4
            axes.set(title=f"{TITLES[data]} to {100 * target:g}%", ylim=(LOWEST[data], top))
            axes.set_xlim(0, 1.08 * max(row["seconds"] for row in rows))
            axes.set_xlabel("Seconds since the launch")
            label_axis(axes.yaxis, "test_accuracy")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.savefig(path := bench.runs.parent / "race.png", dpi=130)
    return path


def _curve(folder: Path, row: Row) -> tuple[list[float], list[float]]:
    """The scores up to the row's own, on the clock that timed it."""
    if row["system"] == "dasgd":
        scored = (r for r in Tail(folder / "run/n0/metrics.jsonl").new() if "test_accuracy" in r)
        points = [(r["seconds"], r["test_accuracy"]) for r in scored if r["epoch"] <= row["epochs"]]
    else:
        rounds = Tail(folder / "rounds.jsonl").new()
        points = [(r["time"], r["accuracy"]) for r in rounds if r["round"] <= row["epochs"]]
    shift = row["seconds"] - points[-1][0]
    return [time + shift for time, _ in points], [accuracy for _, accuracy in points]
