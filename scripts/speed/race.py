"""From launch to a target accuracy: dasgd with its defaults, then Flower."""

from contextlib import suppress

from scripts.speed.bench import Bench
from scripts.speed.flower import flower_to_target
from scripts.speed.markdown import Cells, mebibytes, megabytes, percent, seconds, times
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Failed, Overdue, Row
from scripts.speed.relay import Link, relaying


def race(bench: Bench, data: str, link: Link | None = None) -> None:
    labels = {"work": f"{data}, {link}" if link else data}
    bench.measure(labels | {"system": "dasgd"}, _dasgd_to_target, data, link)
    rate = getattr(bench.options, f"{data}_rate")
    for variant in ("quickstart", "tuned"):
        arguments = data, variant, rate, bench.options.rounds, link
        bench.measure(labels | {"system": f"Flower {variant}"}, flower_to_target, *arguments)


def _dasgd_to_target(bench: Bench, data: str, link: Link | None) -> Row:
    topology, target = paper_ring(bench.shards(data), f"{data}-cnn"), bench.target(data)
    scored: list[Row] = []
    with relaying(link) as relay, bench.crew(f"dasgd-{data}", weighs=True) as crew:
        network = Network(crew, topology)
        network.start_over(relay)

        def passing() -> Row | None:
            scored.extend(row for row in network.read() if row.get("test_accuracy") is not None)
            return next((row for row in scored if row["test_accuracy"] >= target), None)

        passed, ending = None, {}
        with suppress(Overdue):
            passed = crew.until(passing)
        elapsed = crew.seconds
        crew.take_census()
        if passed:
            network.stop()
            try:
                ending = {"ended": network.finish()}
            except Failed as failure:
                ending = {"not_ended": str(failure)}
    if not scored:
        raise Failed(f"no evaluation ended (see {crew.folder})")
    last = passed or scored[-1]
    return {
        "target": target,
        "reached": bool(passed),
        "seconds": elapsed,
        "epochs": last["epoch"],
        "accuracy": last["test_accuracy"],
        "bytes": network.bytes_until(last["iteration"]),
        "first_step": network.first_step(),
        "peak_pss": crew.peak_pss,
        **ending,
    }


def race_table(rows: list[Row]) -> list[Cells]:
    ours = {row["work"]: row for row in rows if row["system"] == "dasgd" and row["reached"]}
    lines = []
    for row in rows:
        own, ended, bound = ours.get(row["work"]), row.get("ended"), "over " * (not row["reached"])
        line = {
            "Work": f"{row['work']}, to {row['target']:.1%}",
            "System": row["system"],
            "Seconds": bound + seconds(row["seconds"]),
            "MB sent": megabytes(row["bytes"]),
            "Time / dasgd's": bound + times(row["seconds"] / own["seconds"]) if own else "",
            "Epochs": f"{row['epochs']:.1f}",
            "Score": percent(row["accuracy"]),
            "First step, s": seconds(row["first_step"]) if row["first_step"] else "",
            "Peak PSS, MiB": mebibytes(row["peak_pss"]),
            "PSS / dasgd's": times(row["peak_pss"] / own["peak_pss"]) if own else "",
        }
        if ended:
            line["Model saved, s"] = seconds(ended["seconds"])
            line["Its score"] = percent(ended["accuracy"])
        elif "not_ended" in row:
            line["Model saved, s"] = row["not_ended"]
        lines.append(line)
    return lines
