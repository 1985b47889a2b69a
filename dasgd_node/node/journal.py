"""What a node tells of its run as it goes: the log, and the events that a report shows."""

import logging
from collections.abc import Collection, Iterable
from typing import Literal

from dasgd_node.node.store import Store
from dasgd_node.node.waiting import Waiting
from dasgd_node.transport.group import Group
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

Event = Literal["lost", "joined", "removed", "link_down", "resumed", "backed_off", "paced"]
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

    def changes(
        self, iteration: int, before: Group, after: Group, waiting: Waiting, known: Collection[str]
    ) -> None:
        """Tell which peers and links went or came between two views. `known` have been members."""
        listed, gone = self._mesh.declared.rows.keys(), set(before.members) - set(after.members)
        if removed := sorted(before.declared.rows.keys() - after.declared.rows.keys()):
            self.event(iteration, "removed", f"the operator removed {', '.join(removed)}", removed)
        if lost := gone & listed:
            self.event(iteration, "lost", f"lost {waiting.absent(listed - lost)}", lost)
        if back := [peer for peer in after.members if peer not in before.members]:
            again = " again" * all(peer in known for peer in back)
            self.event(iteration, "joined", f"{', '.join(back)} joined{again}", back)
        links = self._mesh.links()
        for peer in sorted(before.linked - after.linked - gone):
            # "up" means that it was made anew, and the other end has not yet said so.
            if (why := links.get(peer, "up")) != "up":
                self.event(iteration, "link_down", f"the link to {peer} is down ({why})", [peer])
