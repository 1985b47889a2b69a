"""MNIST on five emulated devices, of which one may be four times slower.

A device sleeps for each sample, so that none gains from the cores that another leaves idle.
"""

from scripts.speed.bench import PROGRAMS, Bench
from scripts.speed.markdown import Cells, megabytes, percent, seconds, times
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Row

SECONDS_A_SAMPLE = 0.75e-3
EPOCHS = 2
EQUAL = "all equal"


def run(bench: Bench) -> None:
    for devices, slowdown in ((EQUAL, 1), ("one 4x slower", 4)):
        bench.measure({"devices": devices}, _train, slowdown)


def _train(bench: Bench, slowdown: float) -> Row:
    shards, training = bench.shards("mnist"), {"epochs": bench.options.epochs or EPOCHS}
    topology = paper_ring(shards, {"factory": f"{PROGRAMS}.emulated:Device"}, training=training)
    variables = {
        shard.stem: {"SECONDS_A_SAMPLE": str(SECONDS_A_SAMPLE * (1 if index else slowdown))}
        for index, shard in enumerate(shards)
    }
    with bench.crew("dasgd") as crew:
        network = Network(crew, topology)
        network.start_nodes(variables=variables)
        return network.finish()


def table(rows: list[Row]) -> list[Cells]:
    base = next((row for row in rows if row["devices"] == EQUAL), None)
    return [
        {
            "Devices": row["devices"],
            "Epochs": f"{row['epochs']:g}",
            "Training, s": seconds(row["training_seconds"]),
            "Ratio": times(row["training_seconds"] / base["training_seconds"]) if base else "",
            "Whole command, s": seconds(row["seconds"]),
            "MB sent": megabytes(row["bytes"]),
            "Score": percent(row["accuracy"]),
        }
        for row in rows
    ]
