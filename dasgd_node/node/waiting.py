"""Waiting for peers, with a deadline, while saying whom for."""

import logging
import time
from collections.abc import Collection, Mapping

from dasgd_node.errors import InputError, NetworkError
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

FIRST_NOTICE_SECONDS = 2.0
NOTICE_SECONDS = 30.0
# Lets a refused neighbour hear the reason before this node exits over it.
MISMATCH_SECONDS = 2.0
_POLL_SECONDS = 0.2


class Waiting:
    """One spell without enough peers, which may span many views."""

    def __init__(self, topology: Topology, mesh: Mesh) -> None:
        self._topology, self._mesh = topology, mesh
        self._began = time.monotonic()
        self._next_notice = self._began + FIRST_NOTICE_SECONDS
        self._mismatched_since: float | None = None

    def for_peers(
        self, view: int, present: Collection[str], begun: bool, mismatches: Mapping[str, str]
    ) -> None:
        """Return when the view changes or the node must leave. Raise at the deadline."""
        network = self._topology.network
        limit = network.rejoin_timeout if begun else network.start_timeout
        while not self._mesh.idle(_POLL_SECONDS, view):
            now = time.monotonic()
            found = list(mismatches.values())
            self._mismatched_since = (self._mismatched_since or now) if found else None
            if self._mismatched_since and now > self._mismatched_since + MISMATCH_SECONDS:
                raise InputError(f"refused at the handshake: {found[0]}")
            if now > self._began + limit:
                raise NetworkError(self._gave_up(present, begun, limit))
            if now > self._next_notice:
                log.info("waiting for %s", self.absent(present), extra={"peer": self._mesh.me})
                self._next_notice = now + NOTICE_SECONDS

    def absent(self, members: Collection[str]) -> str:
        """The missing peers, with the cause for those that are neighbours."""
        links, here = self._mesh.links(), self._mesh.reach()[1].relays.union(members)
        missing = sorted(
            (peer for peer in self._mesh.declared.rows if peer not in here),
            key=lambda p: p not in links,
        )
        named = [f"{peer} ({links[peer]})" if peer in links else peer for peer in missing[:12]]
        return ", ".join(named) + (f" and {len(missing) - 12} more" if missing[12:] else "")

    def _gave_up(self, present: Collection[str], begun: bool, limit: float) -> str:
        return (
            f"gave up after {limit:g} s of waiting for {self.absent(present)}. "
            + ("What it has is saved, and the same command resumes. " if begun else "")
            + "If the others have finished, run their command again to hand over the model"
        )
