"""Run one device's node."""

import json
import logging
import time
from argparse import ArgumentParser, Namespace
from typing import Any

from dasgd_node.cli.options import add_out, add_topology


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    parser.add_argument("--id", required=True, help="which peer this device is")
    add_out(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.topology.reading import load_topology

    topology = load_topology(arguments.topology)
    peer_id, out = topology.peer(arguments.id).id, arguments.out

    import torch

    from dasgd_node.cli.progress import LINE_SECONDS, line, print_outcome
    from dasgd_node.cli.signals import leave_on_signals
    from dasgd_node.node.folder import MODEL, SUMMARY
    from dasgd_node.node.life import Node, Setup
    from dasgd_node.node.networked import local_peers, run_networked, share_of_threads

    nearby = local_peers(topology, peer_id)
    torch.set_num_threads(share_of_threads(len(nearby)))
    started: list[Node] = []
    logged = -LINE_SECONDS

    def log_progress(_: dict[str, Any]) -> None:
        nonlocal logged
        if time.monotonic() > logged + LINE_SECONDS:
            logged = time.monotonic()
            logging.getLogger("dasgd").info("%s", line(started[0].status()))

    setup = Setup(
        topology, peer_id, out, on_metrics=log_progress, local_index=nearby.index(peer_id)
    )
    run_networked(setup, leave_on_signals().is_set, started.append)
    print_outcome(json.loads((out / peer_id / SUMMARY).read_bytes()), out / peer_id / MODEL)
