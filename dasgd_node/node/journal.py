"""What a node tells of its run as it goes: the log, and the events that a report shows."""

import logging
from collections.abc import Iterable
from typing import Literal

from dasgd_node.node.store import Store
from dasgd_node.node.waiting import Waiting
from dasgd_node.transport.group import Group
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

Event = Literal["lost", "joined", "link_down", "resumed", "backed_off", "paced"]
_WARNINGS = ("lost", "link_down", "backed_off")


class Journal:
    def __init__(self, store: Store, mesh: Mesh) -> None:
        self._store, self._mesh = store, mesh

    def say(self, message: str, warn: bool = False) -> None:
        level = logging.WARNING if warn else logging.INFO
        log.log(level, "%s", message, extra={"peer": self._mesh.me})

    def event(self, iteration: int, event: Event, message: str, peers: Iterable[str] = ()) -> None:
        """Say something, and keep it for the report's timeline."""
        self.say(message, warn=event in _WARNINGS)
        entry = {"iteration": iteration, "event": event, "peers": sorted(peers), "message": message}
        self._store.add_event(entry)

    def changes(self, iteration: int, before: Group, after: Group, waiting: Waiting) -> None:
        """Tell which peers and links went or came between two views."""
        if lost := set(before.members) - set(after.members):
            named = waiting.absent(self._mesh.declared.rows.keys() - lost)
            self.event(iteration, "lost", f"lost {named}", lost)
        if back := [peer for peer in after.members if peer not in before.members]:
            self.event(iteration, "joined", f"{', '.join(back)} joined again", back)
        for peer in sorted(before.edge_weights.keys() - after.edge_weights.keys() - lost):
            # "up" means that it was made anew, and the other end has not yet said so.
            if (why := self._mesh.links()[peer]) != "up":
                self.event(iteration, "link_down", f"the link to {peer} is down ({why})", [peer])
