"""The nodes' statuses as a table or as JSON data. All text in them comes from peers."""

import math
from collections.abc import Mapping
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from dasgd_node.cli.progress import cells
from dasgd_node.cli.text import printable
from dasgd_node.report.wording import score
from dasgd_node.transport import node_pb2 as pb

# By peer, its status or why there is none.
Replies = Mapping[str, pb.StatusReply | str]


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
        return {"peer": peer, "reachable": True, **fields_of(reply)}

    return {"peers": [entry(peer, reply) for peer, reply in replies.items()]}


def as_table(replies: Replies) -> Group:
    """A row a peer, and below them the cause of everything that is missing."""
    table, notes = Table("peer", "state", box=None, pad_edge=False), []
    for heading in (*cells(pb.StatusReply()), "links"):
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
        table.add_row(peer, state, *cells(reply).values(), links)
        notes += [f"{peer}: no link to {other} ({why})" for other, why in down.items()]
    answers = [reply for reply in replies.values() if not isinstance(reply, str)]
    if answers and (best := score(max(answers, key=lambda reply: reply.iteration).scores)):
        notes.insert(0, f"Latest {best}.")
    return Group(table, *(Text(printable(note[:400])) for note in notes))


def _seen_by(peer: str, replies: Replies) -> list[str]:
    """The nodes that answered and can reach `peer`."""
    return [
        other
        for other, reply in replies.items()
        if not isinstance(reply, str) and peer in reply.members
    ]


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
