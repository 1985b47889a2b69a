"""The events of a run, each told once however many nodes saw it."""

from dataclasses import dataclass

import numpy as np

from dasgd_node.report.nodes import Event, NodeRecord
from dasgd_node.report.runs import Run

NAMES = {
    "lost": "lost",
    "joined": "joined",
    "link_down": "link down",
    "resumed": "resumed",
    "backed_off": "backed off",
    "paced": "paced",
}
FAULTS = ("lost", "link_down", "backed_off")


@dataclass(frozen=True)
class Incident:
    iteration: int
    kind: str
    # Those it happened to. Empty for the whole network, and where an older folder does not say.
    peers: list[str]
    message: str
    witnesses: list[str]


def incidents(run: Run) -> list[Incident]:
    """In order of iteration."""
    seen: dict[tuple[int, str, tuple[str, ...]], tuple[str, list[str]]] = {}
    for node in run.nodes:
        for event in node.events if run.settings else node.events or _changes_of_size(node):
            key = (event.iteration, event.event, tuple(sorted(event.peers)))
            witnesses = seen.setdefault(key, (event.message, []))[1]
            if node.id not in witnesses[-1:]:
                witnesses.append(node.id)
    # A peer's links go down just before it counts as lost, and that is one fault.
    lost = {(at, (peer,)) for at, kind, peers in seen if kind == "lost" for peer in peers}
    found = [
        Incident(
            iteration, kind, witnesses if kind == "resumed" else list(peers), message, witnesses
        )
        for (iteration, kind, peers), (message, witnesses) in seen.items()
        if kind != "link_down" or (iteration, peers) not in lost
    ]
    return sorted(found, key=lambda incident: incident.iteration)


def _changes_of_size(node: NodeRecord) -> list[Event]:
    """Older releases wrote no events, but their rows count the members."""
    iterations, members = node.curve("members")
    return [
        Event(
            iteration=int(iterations[row]),
            event="lost" if members[row + 1] < members[row] else "joined",
            message=f"the network went from {members[row]:g} to {members[row + 1]:g} members",
        )
        for row in np.flatnonzero(np.diff(members))
    ]
