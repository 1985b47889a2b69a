"""Train on MNIST with 32 real processes over gRPC, while one after another is replaced.

    python -m scripts.churn --mnist FOLDER [--nodes 32] [--iterations 400] [--every 4]

Each replacement is a signed list that takes one peer off and puts a newcomer, with a new key and
other samples, in its place. The next comes `--every` seconds later, or once the newcomer has
trained if that takes longer. n0 stays, so that its memory can be followed. The result must be
within one point of a steady run of the first 32.
"""

import argparse
import gc
import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from dasgd_node.data.public import _splits
from dasgd_node.deploy.applying import draft, hand_over
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.errors import DasgdError
from dasgd_node.node.life import Setup
from dasgd_node.node.networked import run_networked
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.operating import Operator
from tests.harness import eventually, free_ports, iteration, ring, simulated, summary

SAMPLES_A_SITE = 500
MAX_GROWTH_MIB = 20
# Nodes are forked from a process that has imported these, and has opened no connection.
SHARED_IMPORTS = ["dasgd_node.node.networked", "tests.harness", "dasgd_node.data.npz", "pandas"]


def node(document: dict[str, Any], folder: Path, peer: str) -> None:
    gc.freeze()
    os.environ["XDG_STATE_HOME"] = str(folder / "state" / peer)
    logging.basicConfig(filename=folder / f"{peer}.log", level=logging.INFO)
    try:
        run_networked(Setup(parse_topology(document, folder), peer, folder / "out"), lambda: False)
    except DasgdError as error:
        logging.error("%s", error)
        sys.exit(error.exit_code)


class Fleet:
    """The processes, and the operator who replaces them."""

    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder, self.processes, self._count = folder, {}, options.nodes
        self._train, self._test = _splits("mnist", options.mnist)
        self._numbers = itertools.count()
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(SHARED_IMPORTS)
        self.document = ring(
            peers=[self._entry(place, port) for place, port in enumerate(free_ports(self._count))],
            graph="random-regular",
            data={"name": "npz"},
            training={"iterations": options.iterations, "batch_size": 8, "pace": "fixed"},
            network={"peer_timeout": 60, "linger": 60},
        )

    def start(self, *ids: str) -> None:
        make_certificates(self.folder / "certs", ids)
        for peer in ids:
            arguments = self.document, self.folder, peer
            self.processes[peer] = self._context.Process(target=node, args=arguments, daemon=True)
            self.processes[peer].start()

    def replace(self, place: int) -> str:
        """Returns the newcomer."""
        peers = list(self.document["peers"])
        peers[place] = self._entry(place, *free_ports(1))
        self.document = self.document | {"peers": peers}
        topology = parse_topology(self.document, self.folder)
        operator = Operator(topology.model_copy(update={"peers": topology.peers[:1]}), 120)
        answers = {"n0": operator.status(with_list=True)["n0"]}
        hand_over(topology, operator, draft(topology, operator, answers).signed, ["n0"])
        self.start(peers[place]["id"])
        return peers[place]["id"]

    def _entry(self, place: int, port: int) -> dict[str, Any]:
        """The test samples go with the place, so that both runs are scored on all of them."""
        number = next(self._numbers)
        own = (number * SAMPLES_A_SITE + np.arange(SAMPLES_A_SITE)) % len(self._train.labels)
        tested = np.arange(place, len(self._test.labels), self._count)
        for name, split, rows in (("path", self._train, own), ("test", self._test, tested)):
            np.savez(self.folder / f"{name}{number}.npz", x=split.read(rows), y=split.labels[rows])
        data = {name: f"{name}{number}.npz" for name in ("path", "test")}
        return {"id": f"n{number}", "address": f"127.0.0.1:{port}", "data": data}


def churn(fleet: Fleet, options: argparse.Namespace) -> list[tuple[float, float, int]]:
    """For each replacement: its seconds, n0's MiB, and the iterations until the newcomer trains."""
    out, draw, found = fleet.folder / "out", random.Random(options.seed), []
    fleet.start(*(peer["id"] for peer in fleet.document["peers"]))
    eventually(lambda: iteration(out / "n0") > 0 or time.sleep(0.5), "the start", 1200)
    first = psutil.Process(fleet.processes["n0"].pid)
    while (at := iteration(out / "n0")) < 0.9 * options.iterations:
        began, newcomer = time.monotonic(), out / fleet.replace(draw.randrange(1, options.nodes))
        ended = out / "n0" / "model.safetensors"
        eventually(
            lambda f=newcomer, e=ended: iteration(f) > 0 or e.exists() or time.sleep(0.2),
            newcomer.name,
            600,
        )
        if ended.exists():
            # The run has converged before its budget.
            break
        joined = iteration(newcomer)
        time.sleep(max(began + options.every - time.monotonic(), 0))
        found.append((time.monotonic() - began, first.memory_info().rss / 2**20, joined - at))
        print(
            f"{newcomer.name} trains from iteration {joined}; n0 has {found[-1][1]:.0f} MiB",
            flush=True,
        )
    for process in fleet.processes.values():
        process.join(1200)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the folder of the IDX files")
    parser.add_argument("--nodes", type=int, default=32)
    parser.add_argument("--iterations", type=int, default=400)
    parser.add_argument("--every", type=float, default=4, metavar="SECONDS")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= {"GRPC_VERBOSITY": "NONE", "OMP_NUM_THREADS": "1"}
        fleet = Fleet(folder := Path(name), options)
        founding = fleet.document
        seconds, memory, delays = zip(*churn(fleet, options), strict=True)
        last = [peer["id"] for peer in fleet.document["peers"]]
        codes = {peer: process.exitcode for peer, process in fleet.processes.items()}
        odd = {peer: code for peer, code in codes.items() if code != (0 if peer in last else 2)}
        churned = summary(folder / "out" / "n0")
        models = {path.read_bytes() for path in folder.glob("out/*/model.safetensors")}
        steady = simulated(founding, folder / "steady", folder=folder)
    quarter = max(len(memory) // 4, 1)
    early, late = max(memory[:quarter]), max(memory[-quarter:])
    print(f"{len(seconds)} replacements, a median of {np.median(seconds):.1f} s apart")
    print(f"a newcomer trained within a median of {np.median(delays):g} iterations of its list")
    print(f"distinct saved models: {len(models)}; unexpected exit codes: {odd or 'none'}")
    print(f"accuracy: {churned['test_accuracy']:.2%} churned, {steady['test_accuracy']:.2%} steady")
    print(f"n0's peak memory: {early:.0f} MiB in the first quarter, {late:.0f} MiB in the last")
    return not (
        len(models) == 1
        and not (odd or churned["missing"])
        and churned["test_accuracy"] > steady["test_accuracy"] - 0.01
        and late < early + MAX_GROWTH_MIB
    )


if __name__ == "__main__":
    raise SystemExit(main())
