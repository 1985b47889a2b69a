"""The events of a run, each told once however many nodes saw it."""

from dataclasses import dataclass

from dasgd_node.report.runs import Run

NAMES = {
    "lost": "lost",
    "joined": "joined",
    "removed": "removed",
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
    # Those it happened to. Empty for the whole network, and where the event names none.
    peers: list[str]
    message: str
    witnesses: list[str]


def incidents(run: Run) -> list[Incident]:
    """In order of iteration."""
    seen: dict[tuple[int, str, tuple[str, ...]], tuple[str, list[str]]] = {}
    for node in run.nodes:
        for event in node.events:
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
