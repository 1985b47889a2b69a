"""Time dasgd beside Flower, DistributedDataParallel and NVFlare, on an idle Linux machine.

    pip install -e '.[bench]'
    python -m venv build/peers && build/peers/bin/pip install -r scripts/speed/requirements.txt
    python -m scripts.speed all tables figure

Each measurement adds a line to OUT/results.jsonl. `tables` prints the newest of each as Markdown,
and `figure` draws the `loopback` race.
`all` is every case but `search`, which found the rivals' learning rates.
"""

import argparse
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from scripts.speed.bench import Bench
from scripts.speed.figure import draw_race
from scripts.speed.markdown import markdown

ALL = (
    *("loopback", "links", "traffic", "fine-tuning", "iteration"),
    *("overhead", "memory", "lora", "straggler", "scale"),
)
CASES: dict[str, ModuleType] = {
    name: import_module(f"scripts.speed.cases.{name.replace('-', '_')}")
    for name in (*ALL, "search")
}
NEED_PEERS = {"loopback", "links", "iteration", "search"}


def parse() -> argparse.Namespace:
    summaries = (f"  {name:16}{case.__doc__.splitlines()[0]}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="python -m scripts.speed",
        description=__doc__,
        epilog="cases:\n" + "\n".join(summaries),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )

    def option(name: str, kind: type, default: object, meaning: str, **more: str) -> None:
        shown = " (default: %(default)s)" if default else ""
        parser.add_argument(name, type=kind, default=default, help=meaning + shown, **more)

    parser.add_argument("cases", nargs="+", choices=[*CASES, "all", *VIEWS], metavar="CASE")
    option("--out", Path, "runs/speed", "the folder of results, runs and shards")
    option("--data", Path, "data", "holds mnist, fashion-mnist, cifar10 and sentences")
    option("--peers", Path, "build/peers/bin/python", "the Python that has Flower and NVFlare")
    option(
        "--only", str, [], "measure only what has each WORD in its labels, and no ^WORD", nargs="+"
    )
    option("--deadline", float, 3600, "seconds after which a measurement is given up")
    option("--seeds", int, [42, 1010, 2024], "dasgd's seeds in a race", nargs="+")
    option("--rounds", int, 20, "Flower's rounds at most")
    option("--epochs", float, None, "for traffic, overhead (10), fine-tuning and straggler (2)")
    option("--iterations", int, None, "for iteration, memory, lora and scale; at least 3")
    option("--launched", int, [8, 16, 32], "sizes of gRPC networks in `scale`", nargs="*")
    option("--simulated", int, [64, 256], "sizes of simulated networks in `scale`", nargs="*")
    option("--limit", int, None, "for a trial: training samples in all")
    option("--target", float, None, "for a trial: the accuracy to reach, as a fraction")
    options = parser.parse_args()
    options.cases = [case for name in options.cases for case in (ALL if name == "all" else [name])]
    options.peers = options.peers.absolute()
    if NEED_PEERS & set(options.cases) and not options.peers.is_file():
        parser.error(f"{options.peers} is missing; --help says how to make it")
    if options.iterations is not None and options.iterations < 3:
        parser.error("--iterations must be at least 3")
    return options


def print_tables(bench: Bench) -> None:
    for name, case in CASES.items():
        if rows := bench.results(name):
            print(f"## {name}\n\n{case.__doc__.strip()}\n")
            if measured := [row for row in rows if "failure" not in row]:
                print(markdown(case.table(measured)), end="\n\n")
            for row in rows:
                if "failure" in row:
                    print(f"{', '.join(map(str, row['labels'].values()))}: {row['failure']}\n")


VIEWS = {"tables": print_tables, "figure": lambda bench: print(draw_race(bench))}


def main() -> int:
    bench = Bench(parse())
    # An exit unwinds the stack, which kills the processes of the measurement in progress.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    for case in bench.options.cases:
        bench.case = case
        (VIEWS.get(case) or CASES[case].run)(bench)
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
