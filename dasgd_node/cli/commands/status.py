"""Show every reachable node's state, iteration, stepsize, loss or epsilon, and links."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from dasgd_node.cli.operating import add_network, any_answer, find_network, require_an_answer

if TYPE_CHECKING:
    from dasgd_node.cli.progress import Replies

WATCH_SECONDS = 1.0


def configure(parser: ArgumentParser) -> None:
    add_network(parser)
    parser.add_argument("--watch", action="store_true", help="refresh until the nodes are gone")
    parser.add_argument("--json", action="store_true", help="one JSON object a refresh")


def run(arguments: Namespace) -> None:
    from dasgd_node.transport.operating import Operator

    topology = find_network(arguments)
    operator = Operator(topology, arguments.timeout)
    # Nodes that have yet to start get longer than nodes that have gone.
    deadline, answered = time.monotonic() + topology.network.start_timeout, False
    with _showing(arguments) as show:
        while True:
            replies = operator.status()
            if heard := any_answer(replies):
                deadline, answered = time.monotonic() + topology.network.peer_timeout, True
            if heard or not answered:
                show(replies)
            if not arguments.watch or (not heard and time.monotonic() > deadline):
                break
            time.sleep(WATCH_SECONDS)
    if not answered:
        require_an_answer(replies)
    elif arguments.watch:
        print("No node answers any more; the last answers are above.", file=sys.stderr)


@contextmanager
def _showing(arguments: Namespace) -> Iterator[Callable[["Replies"], None]]:
    from rich.console import Console
    from rich.live import Live

    from dasgd_node.cli.progress import as_data, as_table

    # A pipe has no width to fit.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    if arguments.json:
        yield lambda replies: print(json.dumps(as_data(replies)), flush=True)
    elif arguments.watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            yield lambda replies: live.update(as_table(replies), refresh=True)
    else:
        yield lambda replies: console.print(as_table(replies))
