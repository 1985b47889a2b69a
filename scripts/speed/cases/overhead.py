"""The share of wall time that is not gradient computation, for the paper's CNNs on loopback.

Where nodes share cores, a timer inside one also counts the others' turns. So the gradients are
timed apart, Line 9's included, in five processes that do nothing else.
"""

import json
import sys

from scripts.speed.bench import PROGRAMS, Bench
from scripts.speed.markdown import Cells, megabytes, percent, seconds
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Row

EPOCHS = 10


def run(bench: Bench) -> None:
    for data in ("mnist", "cifar10"):
        bench.measure({"data": data}, _compare, data)


def _compare(bench: Bench, data: str) -> Row:
    training = {"epochs": bench.options.epochs or EPOCHS}
    topology = paper_ring(bench.shards(data), f"{data}-cnn", training=training)
    with bench.crew(data) as crew:
        network = Network(crew, topology)
        network.start()
        trained = network.finish()
    with bench.crew(f"{data}-gradients") as crew:
        arguments = network.file, network.out, (result := crew.folder / "result.json")
        crew.start("gradients", sys.executable, "-m", f"{PROGRAMS}.gradients", *arguments)
        command_seconds = crew.wait()
    return trained | {
        "gradient_seconds": json.loads(result.read_text())["seconds"],
        "gradient_command_seconds": command_seconds,
    }


def table(rows: list[Row]) -> list[Cells]:
    return [
        {
            "Work": f"{row['data']}, {row['epochs']:g} epochs",
            "Gradients alone, s": seconds(row["gradient_seconds"]),
            "Training, s": seconds(row["training_seconds"]),
            "Overhead": f"{1 - row['gradient_seconds'] / row['training_seconds']:.1%}",
            "Whole command, s": seconds(row["seconds"]),
            "Overhead with start and end": f"{1 - row['gradient_seconds'] / row['seconds']:.1%}",
            "MB sent": megabytes(row["bytes"]),
            "Score": percent(row["accuracy"]),
        }
        for row in rows
    ]
