"""Run the paper's experiments, draw its figures and print the tables. Run it again to resume."""

import argparse
import logging
import sys
from pathlib import Path

from dasgd_node.cli.logs import start_logging
from dasgd_node.cli.signals import leave_on_signals
from dasgd_node.errors import DasgdError
from dasgd_node.launch.comparison.running import SEEDS
from dasgd_node.node.allocator import keep_freed_memory
from dasgd_node.node.folder import storing
from scripts.paper import topologies
from scripts.paper.running import run_studies
from scripts.paper.sizes import FULL, REDUCED
from scripts.paper.studies import studies


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/reproduce", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the folder for runs, figures and tables")
    add(
        "--data",
        type=Path,
        default=Path("data"),
        help="holds mushroom/, mnist/, cifar10/ and cifar100/ (default: data)",
    )
    add("--reduced", action="store_true", help="4,000 images a set, and about an hour of one core")
    add("--seeds", type=int, nargs="+", default=SEEDS, help="default: the paper's three")
    add("--without-auto", action="store_true", help="run only the paper's own methods")
    return parser.parse_args()


def reproduce(arguments: argparse.Namespace) -> None:
    data, out = arguments.data.resolve(), arguments.out.resolve()
    sizes = REDUCED if arguments.reduced else FULL
    with storing(out):
        out.mkdir(parents=True, exist_ok=True)
    networks = {name: topologies.images(name, size, data, out) for name, size in sizes.items()}
    networks["mushrooms"] = topologies.mushrooms(data)
    with_auto, leaving = not arguments.without_auto, leave_on_signals()
    run_studies(studies(sizes), networks, arguments.seeds, out, with_auto, leaving)


if __name__ == "__main__":
    start_logging()
    keep_freed_memory()
    try:
        reproduce(parse_arguments())
    except DasgdError as error:
        logging.getLogger("dasgd").error("%s", error)
        sys.exit(error.exit_code)
