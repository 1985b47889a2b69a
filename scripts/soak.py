"""Train on MNIST with five real processes while they are killed, frozen and cut apart.

    python -m scripts.soak --mnist FOLDER [--faults 50] [--seed 0]

Faults begin at evenly spaced iterations and last a random time, so they overlap. n0 is never
killed, so that its memory can be followed over the whole run. The result must be within one
point of a run without faults.
"""

import argparse
import random
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import psutil

from tests.harness import Devices, iteration, ring, simulated, summary, write_topology
from tests.relay import Relay

ITERATIONS = 6000
PEER_TIMEOUT = 2
FAULT_SECONDS = (0.3, 2 * PEER_TIMEOUT)
MAX_GROWTH_MIB = 50


class Soaked:
    """Nodes whose every link runs through relays, and the faults that can befall them."""

    def __init__(self, folder: Path, document: dict[str, Any], seed: int) -> None:
        self.nodes, self._draw = Devices(folder, document), random.Random(seed)
        self._relays: dict[tuple[str, str], Relay] = {}
        self._paths, self._mends = {}, {}
        ids = self.nodes.ids
        self._edges = [(ids[index - 1], ids[index]) for index in range(len(ids))]
        for me in ids:
            peers = [
                peer if peer["id"] == me else peer | {"address": self._relayed(me, peer)}
                for peer in self.nodes.document["peers"]
            ]
            network = document["network"] | {"certs": "../certs"}
            (folder / me).mkdir()
            self._paths[me] = write_topology(
                folder / me, document | {"peers": peers, "network": network}
            )
            self._start(me)

    def strike(self) -> str | None:
        """Begin a fault, unless the drawn target has one already."""
        kind = self._draw.choice(["kill", "kill and wipe", "freeze", "freeze", "cut", "cut"])
        targets = self._edges if kind == "cut" else self.nodes.ids[kind != "freeze" :]
        if (target := self._draw.choice(targets)) in self._mends:
            return None
        until = time.monotonic() + self._draw.uniform(*FAULT_SECONDS)
        self._mends[target] = until, self._begin(kind, target)
        return kind

    def mend(self) -> None:
        for target, (until, undo) in list(self._mends.items()):
            if time.monotonic() > until:
                del self._mends[target]
                undo()

    def _begin(self, kind: str, target: Any) -> Callable[[], object]:
        if kind == "cut":
            relays = self._relays[target], self._relays[target[::-1]]
            for relay in relays:
                relay.silence()
            return lambda: [relay.restore() for relay in relays]
        process = self.nodes.processes[target]
        if kind == "freeze":
            process.send_signal(signal.SIGSTOP)
            return lambda: process.send_signal(signal.SIGCONT)
        process.kill()
        process.wait()
        if kind == "kill and wipe":
            shutil.rmtree(self.nodes.out / target, ignore_errors=True)
        return lambda: self._start(target)

    def _start(self, peer: str) -> None:
        self.nodes.start(peer, path=self._paths[peer])

    def _relayed(self, me: str, peer: dict[str, str]) -> str:
        relay = self._relays[me, peer["id"]] = Relay(int(peer["address"].rpartition(":")[2]))
        return relay.address


def soak(folder: Path, document: dict[str, Any], count: int, seed: int) -> tuple[Counter, list]:
    """The faults that were struck, and n0's memory in MiB at each."""
    network, struck, memory = Soaked(folder, document, seed), Counter(), []
    with closing(network.nodes) as nodes:
        first = psutil.Process(nodes.processes["n0"].pid)
        deadline = time.monotonic() + 3600
        while any(
            process.poll() in (None, -signal.SIGKILL) for process in nodes.processes.values()
        ):
            if time.monotonic() > deadline:
                raise SystemExit("the run hung")
            network.mend()
            due = 0.85 * ITERATIONS * (struck.total() + 1) / count
            wanted = struck.total() < count and iteration(nodes.out / "n0") > due
            if wanted and (kind := network.strike()):
                struck[kind] += 1
                memory.append(first.memory_info().rss / 2**20)
            time.sleep(0.25)
        if any(codes := nodes.wait()):
            raise SystemExit(f"the nodes exited with {codes}")
    return struck, memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mnist", type=Path, required=True, help="the folder of the IDX files")
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    document = ring(
        model="mlp",
        data={"name": "mnist", "path": str(args.mnist.absolute()), "partition": "paper"},
        training={"iterations": ITERATIONS, "batch_size": 16},
        network={"peer_timeout": PEER_TIMEOUT, "checkpoint_every": 5, "linger": 60},
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        struck, memory = soak(folder, document, args.faults, args.seed)
        soaked = summary(folder / "out" / "n0")
        models = {path.read_bytes() for path in folder.glob("out/*/model.safetensors")}
        clean = simulated(document, folder / "clean")
    quarter = len(memory) // 4
    early, late = max(memory[:quarter]), max(memory[-quarter:])
    print(f"faults: {dict(struck)}; distinct saved models: {len(models)}")
    print(
        "iterations taken part in:", [part["iterations"] for part in soaked["took_part"].values()]
    )
    print(f"accuracy: {soaked['test_accuracy']:.2%} soaked, {clean['test_accuracy']:.2%} clean")
    print(f"n0's peak memory: {early:.0f} MiB in the first quarter, {late:.0f} MiB in the last")
    return not (
        struck.total() == args.faults
        and len(models) == 1
        and soaked["test_accuracy"] > clean["test_accuracy"] - 0.01
        and late < early + MAX_GROWTH_MIB
    )


if __name__ == "__main__":
    raise SystemExit(main())
