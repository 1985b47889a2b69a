"""ResNet-18: the largest peak RSS of five `dasgd node` processes, beside plain AdamW's."""

import json
import sys

from scripts.speed.bench import PROGRAMS, Bench
from scripts.speed.markdown import Cells, mebibytes, megabytes, seconds
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Row

SAMPLES, BATCH_SIZE, ITERATIONS = 1000, 32, 8
# Shorter than the run, so that the peak covers a checkpoint of a state in full use.
CHECKPOINT_SECONDS = 2


def run(bench: Bench) -> None:
    bench.measure({"model": "resnet18"}, _compare)


def _compare(bench: Bench) -> Row:
    shards, iterations = bench.shards("cifar10", SAMPLES), bench.options.iterations or ITERATIONS
    topology = paper_ring(
        shards,
        "resnet18",
        training={"iterations": iterations, "batch_size": BATCH_SIZE},
        network={"checkpoint_every": CHECKPOINT_SECONDS},
    )
    with bench.crew("dasgd") as crew:
        network = Network(crew, topology)
        network.start_nodes()
        peaks, trained = crew.wait_for_peaks(), network.finish()
    with bench.crew("adamw") as crew:
        arguments = shards[0], BATCH_SIZE, iterations, (result := crew.folder / "result.json")
        program = sys.executable, "-m", f"{PROGRAMS}.adamw"
        crew.start("adamw", *program, *arguments, OMP_NUM_THREADS="1")
        plain = crew.wait_for_peaks()["adamw"]
    return trained | {"node_rss": peaks, "adamw_rss": plain} | json.loads(result.read_text())


def table(rows: list[Row]) -> list[Cells]:
    lines = []
    for row in rows:
        peak = max(row["node_rss"].values())
        lines.append(
            {
                "Work": f"{row['model']}, {row['iterations']} iterations",
                "Model, MB": megabytes(row["model_bytes"]),
                "Node, MiB": mebibytes(peak),
                "Plain AdamW, MiB": mebibytes(row["adamw_rss"]),
                "Model copies more": f"{(peak - row['adamw_rss']) / row['model_bytes']:.1f}",
                "Seconds": seconds(row["seconds"]),
                "MB sent": megabytes(row["bytes"]),
            }
        )
    return lines
