"""Train five local nodes on built-in handwritten digits. Nothing is downloaded."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dasgd_node.cli.commands.launch import launch_and_show

_PEERS = [f"n{index}" for index in range(5)]
TOPOLOGY = {
    "peers": _PEERS,
    "edges": [{"between": [_PEERS[i - 1], _PEERS[i]], "weight": 0.3} for i in range(5)],
    "model": "cnn",
    "data": {"name": "digits", "partition": "paper"},
    # Fewer, larger steps than the default, since five nodes may be sharing two cores.
    "training": {"batch_size": 32},
}


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new runs/demo-N")


def run(arguments: Namespace) -> None:
    from dasgd_node.topology.reading import parse_topology

    fresh = (Path("runs", f"demo-{number}") for number in itertools.count(1))
    out = arguments.out or next(path for path in fresh if not path.exists())
    print("Five nodes on a ring, each with its own share of the digits, over gRPC.", flush=True)
    launch_and_show(parse_topology(TOPOLOGY, Path.cwd()), out)
