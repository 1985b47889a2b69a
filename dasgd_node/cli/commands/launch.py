"""Run every peer as a local process, over gRPC."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dasgd_node.cli.arguments import add_from, add_out, add_topology

if TYPE_CHECKING:
    from dasgd_node.topology.schema import Topology


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    add_out(parser)
    add_from(parser)


def run(arguments: Namespace) -> None:
    from dasgd_node.topology.reading import load_topology

    launch_and_show(load_topology(arguments.topology), arguments.out, arguments.start_from)


def launch_and_show(topology: "Topology", out: Path, start_from: Path | None = None) -> None:
    from dasgd_node.cli.progress import print_outcome, showing_progress
    from dasgd_node.cli.signals import leave_on_signals
    from dasgd_node.launch.processes import launch
    from dasgd_node.node.folder import MODEL

    with showing_progress() as show:
        summary = launch(topology, out, leave_on_signals(), show, start_from)
    print_outcome(summary, out / summary["finished_peers"][0] / MODEL)
