"""The nodes' progress as lines, tables or JSON data. All text in a status comes from a peer."""

import math
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dasgd_node.node.folder import COEFFICIENTS, SCORES
from dasgd_node.report.closing import comparisons, headline_scores, score_lines, suspicion
from dasgd_node.report.wording import ending, printable, privacy_spent, score, shortfall, size
from dasgd_node.scores.findings import Findings, ScoresFile
from dasgd_node.transport import node_pb2 as pb

LINE_SECONDS = 5.0
MAX_ROWS = 20
# By peer, its status or why there is none.
Replies = Mapping[str, pb.StatusReply | str]


def _is_private(*statuses: pb.StatusReply) -> bool:
    return any(status.HasField("epsilon") for status in statuses)


def _is_relay(status: pb.StatusReply) -> bool:
    return status.peer in status.relays


def _score(status: pb.StatusReply) -> str:
    text = score(status.scores)
    return f"{text} (a noisy estimate)" if text and _is_private(status) else text


def _cells(status: pb.StatusReply, private: bool) -> dict[str, str]:
    """One node's figures as text, by heading. A private run tells epsilon in place of its loss."""
    key = "epsilon" if private else "loss"
    told = status.HasField("epsilon") if private else status.HasField("loss")
    if _is_relay(status):
        return dict.fromkeys(("iteration", "epoch", "stepsize", key), "-") | {
            "sent": size(status.bytes_sent)
        }
    last = f"/{status.last_iteration}" if status.HasField("last_iteration") else ""
    return {
        "iteration": f"{status.iteration}{last}",
        "epoch": f"{status.epoch:.1f}",
        "stepsize": f"{status.stepsize:.1e}" if status.HasField("stepsize") else "-",
        key: f"{getattr(status, key):.3g}" if told else "-",
        "sent": size(status.bytes_sent),
    }


def line(status: pb.StatusReply) -> str:
    figures = [f"{heading} {text}" for heading, text in _cells(status, _is_private(status)).items()]
    return f"{status.peer} {status.state}: " + ", ".join(filter(None, [*figures, _score(status)]))


def _live_table(statuses: Sequence[pb.StatusReply]) -> Table:
    furthest = max(statuses, key=lambda status: status.iteration)
    more = f"{len(statuses) - MAX_ROWS} more peers; " if statuses[MAX_ROWS:] else ""
    shown = Table("peer", "state", "progress", box=None, caption=more + _score(furthest))
    private = _is_private(*statuses)
    for heading in _cells(furthest, private):
        shown.add_column(heading, justify="right")
    for status in statuses[:MAX_ROWS]:
        done = status.state == "finished"
        bar = ProgressBar(
            status.iteration if done else status.last_iteration or None, status.iteration, width=12
        )
        shown.add_row(status.peer, status.state, bar, *_cells(status, private).values())
    return shown


@contextmanager
def showing_progress() -> Iterator[Callable[[Sequence[pb.StatusReply]], None]]:
    """A function to call, as often as wished, with the nodes' statuses.

    It keeps a live table on a terminal, and prints plain lines when piped.
    """
    if sys.stdout.isatty():
        with Live(auto_refresh=False) as live:
            yield lambda statuses: live.update(_live_table(statuses), refresh=True)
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
    """The last lines of a run that saved its model. A whole run's summary covers all its peers."""
    folders = [model.parent.parent / peer for peer in summary.get("finished_peers", ())]
    files = list(_read_scores(folders or [model.parent]))
    findings = files[0].network if files else None
    verdict = summary.get("verdict")
    ended = (
        f"The run {ending(summary['stop_reason'], verdict)} after {summary['iterations']} "
        f"iterations ({summary['epochs']:g} epochs) and {summary['seconds']:.1f} s"
    )
    print(_for_terminal(": ".join(filter(None, [ended, headline_scores(summary, findings)])) + "."))
    if warning := shortfall(verdict, summary.get("compared_with"), "epsilon" in summary):
        print(warning)
    if findings:
        for text in _found(findings, files, model.parent, private="epsilon" in summary):
            print(_for_terminal(text))
    if "epsilon" in summary:
        print(privacy_spent(summary["epsilon"], summary["delta"], summary.get("tally")))
        network = "The network's score is a noisy estimate"
        print(
            f"{network if score(summary) else 'The network released no score'}; "
            "local_test_* in each site's own summary.json is exact, and is for that site alone."
        )
    if summary["missing"]:
        print(f"Missing at the end: {', '.join(summary['missing'])}.")
    if summary.get("removed"):
        print(f"Removed during the run: {', '.join(summary['removed']):.500}.")
    print(f"The model is {model}")


def _read_scores(folders: list[Path]) -> Iterator[ScoresFile]:
    for folder in folders:
        # A run that an older release finished has none.
        with suppress(OSError, ValueError):
            yield ScoresFile.model_validate_json((folder / SCORES).read_bytes())


def _found(
    findings: Findings, files: list[ScoresFile], folder: Path, private: bool
) -> Iterator[str]:
    yield from score_lines(findings)
    yield from findings.notes
    if warning := suspicion(findings, files):
        yield warning
    compared = list(comparisons(files))
    if compared and private:
        # A terminal's lines are often collected elsewhere.
        yield f"Each site's own {SCORES} compares this model with one that it trained alone."
    elif compared:
        yield "Was joining worth it? Both models on each site's own rows:"
        for peer, rows, name, together, alone in compared[:MAX_ROWS]:
            yield f"  {peer} ({rows:,}): {name} {together} together, and {alone} alone"
    if findings.coefficients:
        yield f"The coefficients are in {folder / COEFFICIENTS}"


def _for_terminal(text: str) -> str:
    """Class names may hold control characters, or letters that the terminal's encoding lacks."""
    encoding = sys.stdout.encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def fields_of(status: pb.StatusReply) -> dict[str, Any]:
    """Every key is always there. JSON has no NaN, so that is null like a value not yet known."""

    def known(name: str) -> float | None:
        return _finite(getattr(status, name)) if status.HasField(name) else None

    return {
        "state": status.state,
        "hung": status.hung,
        "iteration": status.iteration,
        "last_iteration": known("last_iteration"),
        "epoch": _finite(status.epoch),
        "stepsize": known("stepsize"),
        "loss": known("loss"),
        "epsilon": known("epsilon"),
        "scores": {name: _finite(value) for name, value in sorted(status.scores.items())},
        "links": dict(sorted(status.links.items())),
        "members": list(status.members),
        "bytes_sent": status.bytes_sent,
        "seconds": _finite(status.seconds),
    }


def as_data(replies: Replies) -> dict[str, Any]:
    def entry(peer: str, reply: pb.StatusReply | str) -> dict[str, Any]:
        if isinstance(reply, str):
            seen = _seen_by(peer, replies)
            return {"peer": peer, "reachable": False, "error": reply, "seen_by": seen}
        return {
            "peer": peer,
            "reachable": True,
            "through": reply.through or None,
            "list": reply.list_number,
            **fields_of(reply),
        }

    return {"peers": [entry(peer, reply) for peer, reply in replies.items()]}


def as_table(replies: Replies) -> Group:
    """A row a peer, and below them the cause of everything that is missing."""
    table, notes = Table("peer", "state", box=None, pad_edge=False), []
    answers = [reply for reply in replies.values() if not isinstance(reply, str)]
    private = _is_private(*answers)
    for heading in (*_cells(pb.StatusReply(), private), "links"):
        table.add_column(heading, justify="right")
    for peer, reply in replies.items():
        if isinstance(reply, str):
            seen = _seen_by(peer, replies)
            table.add_row(peer, Text("linked") if seen else Text("unreachable", "red"))
            through = f"; in the network according to {seen[0]}" if seen else ""
            notes.append(f"{peer}: {reply}{through}")
            continue
        down = {other: why for other, why in sorted(reply.links.items()) if why != "up"}
        state = Text("hung", "red") if reply.hung else Text(printable(reply.state[:12]))
        links = Text(f"{len(reply.links) - len(down)}/{len(reply.links)}", "yellow" if down else "")
        table.add_row(peer, state, *_cells(reply, private).values(), links)
        notes += [f"{peer}: no link to {other} ({why})" for other, why in down.items()]
    newest = max((reply.list_number for reply in answers), default=0)
    if behind := [reply.peer for reply in answers if reply.list_number < newest]:
        notes.append(f"List {newest} of the peers has not reached {', '.join(behind)}.")
    if answers and (best := _score(max(answers, key=lambda reply: reply.iteration))):
        notes.insert(0, f"Latest {best}.")
    return Group(table, *(Text(printable(note[:400])) for note in notes))


def _seen_by(peer: str, replies: Replies) -> list[str]:
    """The nodes that answered and can reach `peer`."""
    return [
        other
        for other, reply in replies.items()
        if not isinstance(reply, str) and peer in (*reply.members, *reply.relays)
    ]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
