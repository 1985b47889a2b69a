"""Run methods or parameter values, times seeds, and compare them in a table and a CSV."""

import io
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from dasgd_node.cli.arguments import add_topology, items, keys_and_values, whole_numbers
from dasgd_node.errors import InputError


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="where the runs and the results go; runs that are there already are reused",
    )
    parser.add_argument(
        "--methods",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="values of algorithm.name (default: the file's)",
    )
    parser.add_argument(
        "--vary",
        nargs="+",
        action="append",
        default=[],
        metavar="KEY=VALUES",
        help="a key of the file, as in algorithm.beta=1.1,1.2; repeat it for every combination",
    )
    parser.add_argument(
        "--seeds",
        nargs="+",
        action="extend",
        metavar="SEED",
        help="values of training.seed (default: 42 1010 2024)",
    )
    parser.add_argument(
        "--launch",
        action="store_true",
        help="run the peers as local processes over gRPC, and not simulated",
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.cli.comparison_table import print_comparison
    from dasgd_node.cli.progress import showing_progress
    from dasgd_node.cli.signals import leave_on_signals
    from dasgd_node.launch.comparison.cases import METHOD, grid
    from dasgd_node.launch.comparison.results import TABLE
    from dasgd_node.launch.comparison.running import SEEDS, compare
    from dasgd_node.topology.reading import load_topology

    seeds = whole_numbers("--seeds", arguments.seeds) if arguments.seeds else SEEDS
    axes = [pair for typed in arguments.vary for pair in keys_and_values("--vary", typed)]
    if arguments.methods:
        if not (methods := items(arguments.methods)):
            raise InputError("--methods names none; write them as in --methods auto paper")
        axes.insert(0, (METHOD, methods))
    topology, out = load_topology(arguments.topology), arguments.out
    cases = grid(topology, axes)
    with showing_progress() as show:
        results = compare(
            topology,
            cases,
            out,
            seeds,
            over_grpc=arguments.launch,
            leaving=leave_on_signals(),
            watch=show,
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    print()
    print_comparison(results)
    print(f"Each run is a row of {out / TABLE}")
