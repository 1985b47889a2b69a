"""A dasgd network, started through the command line and read through its run folder."""

import json
import math
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import yaml

from scripts.speed.processes import HOST, ROOT, Crew, Failed, Row, Tail, free_ports
from scripts.speed.relay import Relay

DASGD = sys.executable, "-m", "dasgd_node"
CERTIFICATE_SECONDS = 60
# The share of a run's first iterations that `per_iteration` leaves out.
WARM_UP = 0.2


def paper_ring(shards: list[Path], model: object, **sections: Row) -> Row:
    """The peers and edges of deploy/paper-ring.yaml, each peer with its shard."""
    edges = yaml.safe_load((ROOT / "deploy" / "paper-ring.yaml").read_text())["edges"]
    peers = [{"id": shard.stem, "device": "cpu", "data": {"path": str(shard)}} for shard in shards]
    return {"peers": peers, "edges": edges, "model": model, "data": {"name": "npz"}, **sections}


def per_iteration(nodes: Iterable[list[Row]]) -> Row:
    """A node's seconds and bytes an iteration, as means over the nodes' rows of metrics."""
    spans = [(rows[math.ceil(WARM_UP * len(rows))], rows[-1]) for rows in nodes]
    iterations = sum(last["iteration"] - first["iteration"] for first, last in spans)
    return {
        name: sum(last[key] - first[key] for first, last in spans) / iterations
        for name, key in (("iteration_seconds", "seconds"), ("iteration_bytes", "bytes_sent"))
    }


class Network:
    def __init__(self, crew: Crew, topology: Row) -> None:
        self._crew, self._topology = crew, topology
        self.out, self.file = crew.folder / "run", self._write("topology", topology)
        self.rows: dict[str, list[Row]] = {peer["id"]: [] for peer in topology["peers"]}
        self._tails = {peer: Tail(self.out / peer / "metrics.jsonl") for peer in self.rows}
        # Each node's clock starts at most this long after the crew's.
        self._offsets = dict.fromkeys(self.rows, math.inf)

    def start(self, command: str = "launch") -> None:
        self._crew.start(command, *DASGD, command, self.file, "--out", self.out)

    def start_over(self, relay: Relay | None) -> None:
        """`launch` cannot be led through a relay, so there each node is a command of its own."""
        if relay:
            self.start_nodes(relay)
        else:
            self.start()

    def start_nodes(
        self, relay: Relay | None = None, variables: Mapping[str, Mapping[str, str]] | None = None
    ) -> None:
        """One `dasgd node` a peer. Each has a topology file that leads it through `relay`."""
        ports = dict(zip(self.rows, free_ports(len(self.rows)), strict=True))
        command = *DASGD, "certs", self._addressed("operator", ports)
        done = subprocess.run(
            command, cwd=ROOT, capture_output=True, text=True, timeout=CERTIFICATE_SECONDS
        )
        if done.returncode:
            raise Failed(f"no certificates: {done.stderr.strip()}")
        for me in ports:
            seen = {
                peer: relay.port(me, peer, port) if relay and peer != me else port
                for peer, port in ports.items()
            }
            arguments = self._addressed(me, seen), "--id", me, "--out", self.out
            self._crew.start(me, *DASGD, "node", *arguments, **(variables or {}).get(me, {}))

    def read(self) -> list[Row]:
        """Take in the rows that the nodes have written since the last call, and return them."""
        fresh = []
        for peer, tail in self._tails.items():
            if rows := list(tail.new()):
                offset = self._crew.seconds - rows[-1]["seconds"]
                self._offsets[peer] = min(self._offsets[peer], offset)
                self.rows[peer] += rows
                fresh += rows
        return fresh

    def first_step(self) -> float | None:
        """When the last node had taken a step. It needs `read` to have been called often."""
        if all(len(rows) > 1 for rows in self.rows.values()):
            return max(self._offsets[peer] + rows[1]["seconds"] for peer, rows in self.rows.items())
        return None

    def finish(self) -> Row:
        """Wait for the end. `training_seconds` runs from the first row of metrics to the last."""
        self._crew.until(lambda: self.read() and None)
        seconds = self._crew.seconds
        self.read()
        if missing := [p for p in self.rows if not (self.out / p / "model.safetensors").exists()]:
            raise Failed(f"{', '.join(missing)} saved no model (see {self._crew.folder})")
        nodes = [json.loads((self.out / peer / "summary.json").read_text()) for peer in self.rows]
        return {
            "seconds": seconds,
            "training_seconds": max(
                rows[-1]["seconds"] - rows[0]["seconds"] for rows in self.rows.values()
            ),
            "bytes": sum(node["bytes_sent"] for node in nodes),
            "accuracy": nodes[0].get("test_accuracy"),
            "pace": nodes[0].get("pace"),
            **{key: nodes[0][key] for key in ("iterations", "epochs", "batch_size", "precision")},
        }

    def _addressed(self, name: str, ports: Mapping[str, int]) -> Path:
        peers = [
            peer | {"address": f"{HOST}:{ports[peer['id']]}"} for peer in self._topology["peers"]
        ]
        return self._write(name, self._topology | {"peers": peers, "privacy": "trusted"})

    def _write(self, name: str, topology: Row) -> Path:
        (file := self._crew.folder / f"{name}.yaml").write_text(yaml.safe_dump(topology))
        return file
