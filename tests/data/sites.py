"""Files for the data tests, and peers that agree on them without training."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from dasgd_node.data.spec import DataSpec
from dasgd_node.objective.task import Given, Task
from dasgd_node.topology.reading import parse_topology
from tests.harness import ring


def write_csv(path, rows, columns=None):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_image(path, colour, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def patients(count, seed, wards=("east", "west", "icu")):
    """Rows whose outcome, one of three, follows from two numbers and a category."""
    random = np.random.RandomState(seed)
    effects = {"east": -1.0, "west": 0.0, "icu": 1.5, "day": 0.7}
    rows = []
    for age, dose, noise in random.randn(count, 3):
        ward = wards[random.randint(len(wards))]
        risk = age - 0.8 * dose + effects[ward] + 0.3 * noise
        rows.append(
            {
                "age": round(50 + 12 * age),
                "dose": round(2000 + 400 * dose, 2),
                "ward": ward,
                "outcome": "Home" if risk < -0.5 else "Stay" if risk < 1 else "Transfer",
            }
        )
    return rows


def network(paths, data, **sections):
    """A topology in which peer i reads `paths[i]`."""
    peers = [{"id": f"n{i}", "data": {"path": str(path)}} for i, path in enumerate(paths)]
    return ring(peers=peers, data=data, **sections)


@dataclass
class Agreed:
    spec: DataSpec
    data: list
    # Every note that any peer sent, as JSON.
    sent: str
    tasks: list

    @property
    def columns(self):
        return {column["name"]: column for column in self.spec.preprocessing["inputs"]["columns"]}

    @property
    def classes(self):
        return self.spec.preprocessing["classes"]

    def samples(self, peer=0):
        return self.tasks[peer].learner(self.spec).samples

    def held_out(self, peer=0):
        return [row for batch in self.samples(peer).held_out() for row in batch.rows.tolist()]

    def everything(self, peer=0, part="train"):
        examples = getattr(self.data[peer], part)
        return examples.take(np.arange(len(examples)), False)


def agreed(document, folder):
    """Negotiate as nodes do, and open every peer's data."""
    topology = parse_topology(document, folder)
    tasks = [Task(topology, peer, Given(), 0) for peer in topology.ids]
    barrier, board, sent = threading.Barrier(len(tasks)), {}, []

    def negotiate(peer, task):
        def share(fact, value, kind):
            board[peer] = (notes := TypeAdapter(kind)).dump_json(value)
            sent.append(board[peer].decode())
            barrier.wait()
            told = {other: notes.validate_json(board[other]) for other in topology.ids}
            barrier.wait()
            return told

        try:
            return task.negotiate(SimpleNamespace(share=share))
        except Exception:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = list(map(pool.submit, [negotiate] * len(tasks), topology.ids, tasks))
    for error in (future.exception() for future in futures):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    spec = futures[0].result()
    assert all(future.result() == spec for future in futures)
    return Agreed(spec, [task._open(spec.preprocessing) for task in tasks], "\n".join(sent), tasks)
