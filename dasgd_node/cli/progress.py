"""Progress on standard output: a live table on a terminal, plain lines when piped."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from dasgd_node.report.wording import ENDINGS, score, size
from dasgd_node.transport import node_pb2 as pb

LINE_SECONDS = 5.0
MAX_ROWS = 20


def cells(status: pb.StatusReply) -> dict[str, str]:
    """One node's figures as text, by heading."""
    last = f"/{status.last_iteration}" if status.HasField("last_iteration") else ""
    return {
        "iteration": f"{status.iteration}{last}",
        "epoch": f"{status.epoch:.1f}",
        "stepsize": f"{status.stepsize:.1e}" if status.HasField("stepsize") else "-",
        "loss": f"{status.loss:.3g}" if status.HasField("loss") else "-",
        "sent": size(status.bytes_sent),
    }


def line(status: pb.StatusReply) -> str:
    figures = [f"{heading} {text}" for heading, text in cells(status).items()]
    return f"{status.peer} {status.state}: " + ", ".join(
        filter(None, [*figures, score(status.scores)])
    )


def table(statuses: Sequence[pb.StatusReply]) -> Table:
    furthest = max(statuses, key=lambda status: status.iteration)
    more = f"{len(statuses) - MAX_ROWS} more peers; " if statuses[MAX_ROWS:] else ""
    shown = Table("peer", "state", "progress", box=None, caption=more + score(furthest.scores))
    for heading in cells(furthest):
        shown.add_column(heading, justify="right")
    for status in statuses[:MAX_ROWS]:
        done = status.state == "finished"
        bar = ProgressBar(
            status.iteration if done else status.last_iteration or None, status.iteration, width=12
        )
        shown.add_row(status.peer, status.state, bar, *cells(status).values())
    return shown


@contextmanager
def showing_progress() -> Iterator[Callable[[Sequence[pb.StatusReply]], None]]:
    """A function to call, as often as wished, with the nodes' statuses."""
    if sys.stdout.isatty():
        with Live(auto_refresh=False) as live:
            yield lambda statuses: live.update(table(statuses), refresh=True)
        return
    printed = -LINE_SECONDS

    def print_line(statuses: Sequence[pb.StatusReply]) -> None:
        nonlocal printed
        furthest = max(statuses, key=lambda status: status.iteration)
        moving = furthest.iteration and furthest.state not in ("waiting", "finished")
        if moving and time.monotonic() > printed + LINE_SECONDS:
            printed = time.monotonic()
            print(line(furthest), flush=True)

    yield print_line


def print_outcome(summary: Mapping[str, Any], model: Path) -> None:
    """The last lines of a run that succeeded."""
    ending = (
        f"The run {ENDINGS[summary['stop_reason']]} after {summary['iterations']} iterations "
        f"({summary['epochs']:g} epochs) and {summary['seconds']:.1f} s"
    )
    print(": ".join(filter(None, [ending, score(summary)])) + ".")
    if summary["missing"]:
        print(f"Missing at the end: {', '.join(summary['missing'])}.")
    print(f"The model is {model}")
