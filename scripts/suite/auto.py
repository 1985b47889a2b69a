"""Run `auto`, with its defaults, on the suite's tasks.

    python -m scripts.suite.auto --results suite.jsonl [--tasks NAME ...] [--cases CASE ...]

Each case changes the budget, the graph or the partition, never the optimiser.
"""

import json
import tempfile
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from dasgd_node.data.catalogue import given_source
from dasgd_node.data.people import shard
from dasgd_node.launch.simulation import simulate
from dasgd_node.node.life import Setup
from dasgd_node.objective.task import Given
from dasgd_node.topology.reading import parse_topology

from .results import Results, parser_for
from .tasks import NODES, TASKS, Task, score, shards


@dataclass(frozen=True)
class Case:
    """`times` multiplies the task's own epochs, unless `epochs` is given."""

    times: float = 1
    epochs: int | None = None
    nodes: int = NODES
    by_class: bool = False
    settle: bool = True


CASES = {
    "equal": Case(),
    "half": Case(times=0.5),
    "double": Case(times=2),
    "quadruple": Case(times=4),
    "open": Case(epochs=1000),
    "by-class": Case(by_class=True),
    "ring-16": Case(nodes=16),
    "unsettled": Case(epochs=200, settle=False),
}


def _shards(train: TensorDataset, case: Case, seed: int) -> list[TensorDataset]:
    if case.nodes == NODES and not case.by_class:
        return shards(train, seed)
    partition = "by-class" if case.by_class else "iid"
    labels = train.tensors[1].numpy()
    rows = [shard(labels, partition, 1, seed, index, case.nodes) for index in range(case.nodes)]
    return [TensorDataset(*train[torch.from_numpy(own)]) for own in rows]


def run(task: Task, case: Case, seed: int) -> dict[str, Any]:
    """Simulate one run, and score the model that it saved."""
    train, test = task.load()
    document = {
        "peers": [f"n{index}" for index in range(case.nodes)],
        "graph": "ring",
        "model": {"factory": "given:model"},
        "data": {"factory": "given:data"},
        "algorithm": {"settle": case.settle},
        "training": {
            "epochs": case.epochs or task.epochs * case.times,
            # Any number of nodes sees the same number of samples a step.
            "batch_size": round(task.batch_size * NODES / case.nodes),
            "loss": task.loss,
            "seed": seed,
        },
    }
    topology = parse_topology(document, Path.cwd())
    with tempfile.TemporaryDirectory() as folder:
        out, setups = Path(folder), []
        for index, own in enumerate(_shards(train, case, seed)):
            torch.manual_seed(seed)
            tested = TensorDataset(*test[index :: case.nodes])
            given = Given(task.build_model(), given_source((own, tested)))
            setups.append(Setup(topology, f"n{index}", out, given))
        simulate(setups)
        model = task.build_model()
        model.load_state_dict(load_file(out / "n0" / "model.safetensors"))
        summary = json.loads((out / "n0" / "summary.json").read_text())
        rows = map(json.loads, (out / "n0" / "metrics.jsonl").read_text().splitlines())
        accuracies = [100 * row["test_accuracy"] for row in rows if "test_accuracy" in row]
    told = {key: summary[key] for key in ("stop_reason", "epochs", "backoffs", "seconds")}
    return {"score": score(model, test), **told, "last_accuracies": accuracies[-3:]}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["equal", "open"])
    args = parser.parse_args()
    results = Results(args.results)
    for case, name, seed in product(args.cases, args.tasks, args.seeds):
        key = {"task": name, "method": "auto", "case": case, "seed": seed}
        if key not in results:
            results.add(key | run(TASKS[name], CASES[case], seed))


if __name__ == "__main__":
    torch.set_num_threads(1)
    main()
