"""Compute a finished run's gradients again, one process a peer, and do nothing else."""

import argparse
import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from dasgd_node.data.spec import DataSpec
from dasgd_node.node.allocator import keep_freed_memory
from dasgd_node.node.folder import CHECKPOINT
from dasgd_node.node.networked import share_of_threads
from dasgd_node.node.record import Record
from dasgd_node.objective.task import Given, Task
from dasgd_node.optim.auto import CEILING, probes
from dasgd_node.topology.reading import load_topology
from scripts.speed.processes import Tail

START_SECONDS = 120
_all_ready = None


def _compute(file: Path, run: Path, peer: str) -> tuple[float, float]:
    topology = load_topology(file)
    keep_freed_memory()
    torch.set_num_threads(share_of_threads(len(topology.ids)))
    header = Record.unpack((run / peer / CHECKPOINT).read_bytes()).header
    spec, progress = DataSpec.model_validate(header["ledger"]["spec"]), header["progress"]
    learner = Task(topology, peer, Given(), topology.ids.index(peer)).learner(spec)
    learner.samples.resize(spec.batch_size)
    rows = list(Tail(run / peer / "metrics.jsonl").new())[: progress["settle_from"]]
    probing = {t for t, row in enumerate(rows) if probes(t, t + 1, row["stepsize"] >= CEILING)}
    x = learner.flat.read()
    learner.gradient(x, 0)
    _all_ready.wait(START_SECONDS)
    began = time.time()
    for iteration in range(progress["iteration"]):
        learner.gradient(x, iteration + 1)
        if iteration in probing:
            learner.gradient(x, iteration + 1)
    return began, time.time()


def main() -> None:
    global _all_ready
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("topology", "run", "result"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    peers, context = load_topology(options.topology).ids, multiprocessing.get_context("fork")
    _all_ready = context.Barrier(len(peers))
    with ProcessPoolExecutor(len(peers), context) as pool:
        spans = pool.map(partial(_compute, options.topology, options.run), peers)
        starts, ends = zip(*spans, strict=True)
    options.result.write_text(json.dumps({"seconds": max(ends) - min(starts)}))


if __name__ == "__main__":
    main()
