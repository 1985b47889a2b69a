"""What a slow link costs in accuracy: CIFAR-10 for the same epochs with and without it."""

from scripts.speed.bench import Bench
from scripts.speed.cases.links import FAST
from scripts.speed.markdown import Cells, megabytes, percent, seconds
from scripts.speed.network import Network, paper_ring
from scripts.speed.processes import Row
from scripts.speed.relay import Link, relaying

EPOCHS = 10


def run(bench: Bench) -> None:
    for link in (None, FAST):
        bench.measure({"link": str(link or "loopback")}, _train, link)


def _train(bench: Bench, link: Link | None) -> Row:
    training = {"epochs": bench.options.epochs or EPOCHS}
    topology = paper_ring(bench.shards("cifar10"), "cifar10-cnn", training=training)
    with relaying(link) as relay, bench.crew("dasgd") as crew:
        network = Network(crew, topology)
        network.start_over(relay)
        return network.finish()


def table(rows: list[Row]) -> list[Cells]:
    base = next((row for row in rows if row["link"] == "loopback"), None)
    return [
        {
            "Links": row["link"],
            "Epochs": f"{row['epochs']:g}",
            "Seconds": seconds(row["seconds"]),
            "MB sent": megabytes(row["bytes"]),
            "Score": percent(row["accuracy"]),
            "Points from loopback": f"{100 * (row['accuracy'] - base['accuracy']):+.2f}"
            if base
            else "",
        }
        for row in rows
    ]
