"""What fewer bytes cost in accuracy: CIFAR-10 for the same epochs at each pace."""

from scripts.speed.bench import Bench
from scripts.speed.markdown import Cells, megabytes, percent, seconds
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Row

EPOCHS = 10
# The traffic, and how the classes are shared out.
RUNS = (("auto", "paper"), ("low", "paper"), ("low", "by-class"))


def run(bench: Bench) -> None:
    for traffic, partition in RUNS:
        bench.measure({"traffic": traffic, "partition": partition}, _train, traffic, partition)


def _train(bench: Bench, traffic: str, partition: str) -> Row:
    sections = {
        "training": {"epochs": bench.options.epochs or EPOCHS},
        "network": {"traffic": traffic},
    }
    topology = paper_ring(bench.shards("cifar10", partition=partition), "cifar10-cnn", **sections)
    with bench.crew("dasgd") as crew:
        network = Network(crew, topology)
        network.start()
        return network.finish()


def table(rows: list[Row]) -> list[Cells]:
    return [
        {
            "Traffic": row["traffic"],
            "Partition": row["partition"],
            "Epochs": f"{row['epochs']:.0f}",
            "Seconds": seconds(row["seconds"]),
            "MB sent": megabytes(row["bytes"]),
            "Score": percent(row["accuracy"]),
            "Last local steps": row["pace"]["local_steps"],
        }
        for row in rows
    ]
