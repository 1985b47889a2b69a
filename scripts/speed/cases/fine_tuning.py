"""All of MiniLM on 1,008 sentences of SST-2 and three nodes, with and without a slow link."""

import json
from pathlib import Path

from scripts.speed.bench import Bench
from scripts.speed.markdown import Cells, megabytes, percent, seconds
from scripts.speed.network import Network
from scripts.speed.processes import Row
from scripts.speed.relay import Link, relaying

MODEL, PEERS = "sentence-transformers/all-MiniLM-L6-v2", ("a", "b", "c")
SENTENCES, LENGTH, EPOCHS = 1008, 32, 2
LINK = Link(20, 20)


def run(bench: Bench) -> None:
    for link in (LINK, None):
        bench.measure({"link": str(link or "loopback")}, _train, link)


def _share(bench: Bench, part: str, index: int, folder: Path, most: int | None = None) -> str:
    lines = (bench.options.data / "sentences" / f"stsa.binary.{part}").read_text().splitlines()
    rows = (line.split(" ", 1) for line in lines[:most][index :: len(PEERS)])
    file = folder / f"{PEERS[index]}-{part}.jsonl"
    file.write_text("".join(json.dumps({"label": a, "text": b}) + "\n" for a, b in rows))
    return str(file)


def _train(bench: Bench, link: Link | None) -> Row:
    with relaying(link) as relay, bench.crew("dasgd") as crew:
        files = [
            {
                "path": _share(bench, "train", index, crew.folder, SENTENCES),
                "test": _share(bench, "test", index, crew.folder),
            }
            for index in range(len(PEERS))
        ]
        topology = {
            "peers": [
                {"id": p, "device": "cpu", "data": d} for p, d in zip(PEERS, files, strict=True)
            ],
            "graph": "ring",
            "model": MODEL,
            "data": {"name": "text", "text": "text", "target": "label", "max_length": LENGTH},
            "training": {"epochs": bench.options.epochs or EPOCHS},
        }
        network = Network(crew, topology)
        network.start_over(relay)
        return network.finish()


def table(rows: list[Row]) -> list[Cells]:
    return [
        {
            "Links": row["link"],
            "Seconds": seconds(row["seconds"]),
            "MB a peer": megabytes(row["bytes"] / len(PEERS)),
            "Score": percent(row["accuracy"]),
        }
        for row in rows
    ]
