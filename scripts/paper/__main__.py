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
from dasgd_node.node.folder import replace_file, storing
from scripts.paper import topologies
from scripts.paper.figures import draw_all
from scripts.paper.outcomes import collect
from scripts.paper.running import Experiments
from scripts.paper.sizes import FULL, REDUCED
from scripts.paper.studies import studies
from scripts.paper.tables import all_tables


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
    add("--reduced", action="store_true", help="4,000 images a set, and under an hour of one core")
    add("--seeds", type=int, nargs="+", default=SEEDS, help="default: the paper's three")
    add("--without-auto", action="store_true", help="run only the paper's own methods")
    add("--draw-only", action="store_true", help="run nothing, and show the runs that have ended")
    return parser.parse_args()


def reproduce(arguments: argparse.Namespace) -> None:
    data, out = arguments.data.resolve(), arguments.out.resolve()
    sizes = REDUCED if arguments.reduced else FULL
    with storing(out):
        for name in (*sizes, "mushrooms"):
            (out / name).mkdir(parents=True, exist_ok=True)
    networks = {name: topologies.images(name, size, data, out) for name, size in sizes.items()}
    networks["mushrooms"] = topologies.mushrooms(data)
    experiments = Experiments(studies(sizes), networks, list(dict.fromkeys(arguments.seeds)), out)
    if not arguments.draw_only:
        experiments.run(not arguments.without_auto, leave_on_signals())
    outcomes = collect({name: experiments.results(s) for name, s in experiments.studies.items()})
    draw_all(outcomes, out)
    tables = all_tables(outcomes)
    replace_file(out / "tables.md", tables.encode())
    print(tables, end="")


if __name__ == "__main__":
    start_logging()
    keep_freed_memory()
    try:
        reproduce(parse_arguments())
    except DasgdError as error:
        logging.getLogger("dasgd").error("%s", error)
        sys.exit(error.exit_code)
