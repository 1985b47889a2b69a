"""A peer with `data: none`. It loads no data, model or torch, and its mesh does all its work."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from dasgd_node.errors import InputError, Interrupted
from dasgd_node.node.folder import MEMBERSHIP, SUMMARY, RunFolder, replace_json, storing
from dasgd_node.node.waiting import Waiting
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.calls import Calls
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import Membership
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

_POLL_SECONDS = 0.2


class Relay:
    """Stays while it reaches any site, and ends well if one has said that the run has its model."""

    replica = None

    def __init__(self, topology: Topology, out: Path, mesh: Mesh) -> None:
        self._topology, self._folder, self._mesh = topology, out / mesh.me, mesh
        self._hurried, self._finished = threading.Event(), threading.Event()
        self._began = time.monotonic()
        self.calls = Calls(mesh, self.status, self._told)

    def status(self) -> pb.StatusReply:
        sites = self._sites()
        return pb.StatusReply(
            peer=self._mesh.me,
            state="finished" if self._finished.is_set() else "relaying" if sites else "waiting",
            links=self._mesh.links(),
            members=sites,
            relays=[self._mesh.me],
            bytes_sent=self._mesh.bytes_sent,
            seconds=time.monotonic() - self._began,
        )

    def hurry(self) -> None:
        """A relay has no vote, so it asks the sites."""
        self._hurried.set()

    def run(self, connect: Callable[[Handshake], None], membership: Membership) -> None:
        """Raises DasgdError."""
        mesh = self._mesh
        with closing(RunFolder(self._folder)):
            connect(Handshake(mesh.me, membership))
            self._relay()
            # The sites hand the list back if it is needed again, and a new run must not get it.
            with storing(listed := self._folder / MEMBERSHIP):
                listed.unlink(missing_ok=True)
            seconds = round(time.monotonic() - self._began, 2)
            summary = {"id": mesh.me, "data": "none", "finished": True, "seconds": seconds}
            replace_json(self._folder / SUMMARY, summary | {"bytes_sent": mesh.bytes_sent})

    def _relay(self) -> None:
        mesh, waiting, known = self._mesh, None, list[str]()
        asked, begun = set[str](), False
        while not (mesh.leaving() or mesh.expelled):
            view, sites = mesh.reach()[0], self._sites()
            if sites and sites != known:
                log.info("relaying for %d of the sites", len(sites), extra={"peer": mesh.me})
            known = sites
            if sites:
                waiting, begun = None, True
                if self._hurried.is_set():
                    timeout = self._topology.network.peer_timeout
                    asked.update(self.calls.ask(set(sites) - asked, pb.Call.STOP, timeout))
                mesh.idle(_POLL_SECONDS)
            elif self._finished.is_set():
                return
            else:
                # A site with other settings is its own problem, and must not end the relay.
                waiting = waiting or Waiting(self._topology, mesh)
                waiting.for_peers(view, (), begun, {})
        if mesh.expelled and not self._finished.is_set():
            raise InputError(mesh.expelled)
        if not self._finished.is_set():
            raise Interrupted("interrupted; the same command resumes")

    def _sites(self) -> list[str]:
        links = self._mesh.reach()[1]
        return [peer for peer in links.rows if peer not in links.relays]

    def _told(self, kind: "pb.Call.Kind") -> None:
        if kind == pb.Call.FINISHED:
            self._finished.set()
