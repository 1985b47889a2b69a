"""One node from start to end, over any transport.

The node works in views: spells in which the same links are up. When a link breaks or returns,
the round in progress is void, the members meet, and training goes on with W cut to fit.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import DasgdError, DivergedError, Interrupted, StorageError, blaming
from dasgd_node.node import meeting
from dasgd_node.node.agreement import run_settings, shared_settings
from dasgd_node.node.allocator import return_freed_memory
from dasgd_node.node.finishing import finish
from dasgd_node.node.journal import Journal
from dasgd_node.node.meeting import Standing
from dasgd_node.node.pacing import Timed
from dasgd_node.node.record import Own
from dasgd_node.node.replica import Replica
from dasgd_node.node.reviewing import mark_final
from dasgd_node.node.status import status_of
from dasgd_node.node.store import Store
from dasgd_node.node.training import CHECKPOINT, HURRY, Hooks, Training
from dasgd_node.node.waiting import Waiting
from dasgd_node.objective.task import Given, Task
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.group import Group
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.mesh import MAX_NOTES_BYTES, Mesh, Regroup

# Peer timeouts for which a start waits for stragglers, once it could go on without them.
PATIENCE = 2
# After one member leaves on a signal, the time in which the same signal may reach the others.
SIGNAL_SPREAD_SECONDS = 1.0


@dataclass(frozen=True)
class Setup:
    """What a node is started with. It writes to `out / peer_id`."""

    topology: Topology
    peer_id: str
    out: Path
    given: Given = field(default_factory=Given)
    on_metrics: Callable[[dict[str, Any]], None] | None = None
    # This node's place among the nodes on its machine.
    local_index: int = 0


class Node:
    """`executor` lets an exchange run beside a gradient."""

    def __init__(
        self,
        setup: Setup,
        mesh: Mesh,
        executor: Executor | None = None,
        timed: Timed = Timed.NOTHING,
    ) -> None:
        self.replica: Replica | None = None
        self._setup, self._topology, self._mesh = setup, setup.topology, mesh
        self._executor, self._timed = executor, timed
        self._phase = "loading"
        self._latest: dict[str, Any] = {}
        self._group: Group | None = None
        self._hurried = threading.Event()
        self._patient, self._saved, self._trained = True, False, False
        self._waiting: Waiting | None = None
        # Peers that are known to need nothing more from this one.
        self._served: set[str] = set()

    def status(self) -> pb.StatusReply:
        members = self._group.members if self._group else [self._mesh.me]
        return status_of(self._mesh, self._phase, self.replica, self._latest, members)

    def hurry(self) -> None:
        """Ask the network to settle now."""
        self._hurried.set()

    def run(self, connect: Callable[[Handshake], None]) -> None:
        """Load, call `connect`, and take part until the model is saved. Raises DasgdError."""
        setup = self._setup
        own = Own(peer=setup.peer_id, settings=run_settings(self._topology))
        self._store = Store(setup.out / setup.peer_id, own, self._mesh)
        self._journal = journal = Journal(self._store, self._mesh)
        try:
            self._task = Task(self._topology, setup.peer_id, setup.given, setup.local_index)
            self._handshake = Handshake(
                setup.peer_id, shared_settings(self._topology), self._task.shapes
            )
            if header := self._store.header:
                self._store.resume(self._build(header.ledger.terms))
                self._handshake.run, self._saved = header.ledger.run, self._store.has_result
                at = header.progress.iteration
                if self._saved:
                    journal.say(f"this run has finished already, at iteration {at}")
                else:
                    journal.event(at, "resumed", f"resuming from iteration {at}")
            connect(self._handshake)
            self._live()
        except DasgdError as error:
            if self.replica and self.replica.ledger.run and not self._saved:
                with suppress(StorageError):
                    self._store.save_failure(self.replica, error)
            raise
        finally:
            self._store.close()

    def _live(self) -> None:
        try:
            while not self._mesh.leaving():
                with suppress(Regroup):
                    if self._attend(Group(self._mesh)):
                        return
            if not self._saved:
                raise Interrupted("interrupted; the same command resumes")
        except DasgdError as error:
            resumable = not isinstance(error, DivergedError | StorageError)
            if resumable and self.replica and self.replica.ledger.run and not self._saved:
                self._store.checkpoint(self.replica)
            raise

    def _attend(self, group: Group) -> bool:
        """Do what this view allows. True when the node is done."""
        self._phase = "finished" if self._saved else "waiting"
        waiting = self._waiting = self._waiting or Waiting(self._topology, self._mesh)
        before, self._group = self._group, group
        if before and self.replica and self._trained and not self._saved:
            self._journal.changes(self.replica.state.progress.iteration, before, group, waiting)
        standings = group.gather(self._standing(group), Standing)
        if all(standing.saved for standing in standings.values()):
            self._served.update(group.members)
            everyone = len(self._served) == len(self._topology.ids)
            return everyone or not self._mesh.idle(self._topology.network.linger, group.view)
        if not self._may_begin(group, standings, waiting):
            return False
        known = self.replica.ledger.terms if self.replica else None
        terms = meeting.share_terms(group, standings, self._task, known)
        replica = self.replica if self.replica and terms == known else self._build(terms)
        tracking = meeting.catch_up(group, standings, replica)
        self._handshake.run = replica.ledger.run
        self._patient, self._trained, self._waiting = False, True, None
        if not standings[group.me].run:
            # From now on this node's folder shows which run it belongs to.
            self._store.checkpoint(replica)
        marks = None
        if replica.ledger.finished and not standings[group.me].finished:
            self._journal.say("the others have finished the run; taking their model", warn=True)
        elif not replica.ledger.finished:
            self._phase = "training"
            hooks = Hooks(self._wishes, self._checkpoint, self._report, self._journal.event)
            Training(group, replica, hooks, self._executor).run(tracking, self._timed)
            self._phase = "finishing"
            marks = finish(group, replica)
        if not self._saved:
            own = marks or mark_final(replica, 0.0)
            self._store.save_result(replica, own.local, self._task.exports(terms))
            self._saved = True
        self._served.update(replica.ledger.members, group.members)
        return False

    def _may_begin(self, group: Group, standings: dict[str, Standing], waiting: Waiting) -> bool:
        """Whether enough peers are here. If not, wait for a change."""
        topology, ahead = self._topology, meeting.furthest(standings)
        finished = bool(ahead) and standings[ahead[0]].finished
        needed = 1 if finished else topology.quorum if ahead else len(topology.ids)
        if meeting.lacks_witnesses(group, standings, topology) or len(group.members) < needed:
            mismatches = {} if self._trained else self._handshake.mismatches
            waiting.for_peers(group, bool(ahead), mismatches)
            return False
        patient = not finished and all(standing.patient for standing in standings.values())
        if patient and group.weights != topology.weights:
            if not self._mesh.idle(PATIENCE * topology.network.peer_timeout, group.view):
                self._patient = False
                self._mesh.renew()
            return False
        return True

    def _standing(self, group: Group) -> Standing:
        if self.replica is None or not (ledger := self.replica.ledger).run:
            return Standing(patient=self._patient)
        return Standing(
            run=ledger.run,
            finished=ledger.finished,
            commits=ledger.commits,
            view=ledger.view,
            iteration=self.replica.state.progress.iteration,
            tracking=self.replica.own.tracking and ledger.members == group.members,
            patient=self._patient,
            saved=self._saved,
        )

    def _build(self, terms: DataSpec) -> Replica:
        self.replica = Replica(self._topology, terms, self._task.learner(terms), self._store.own)
        self._mesh.parcel_limit = MAX_NOTES_BYTES + self.replica.largest_parcel()
        return_freed_memory()
        return self.replica

    def _wishes(self) -> int:
        due = self._store.seconds_unsaved > self._topology.network.checkpoint_every
        return CHECKPOINT * (due or self._mesh.leaving()) | HURRY * self._hurried.is_set()

    def _checkpoint(self, group: Group) -> None:
        """All members save the same iteration, and none leaves before all have."""
        assert self.replica is not None
        self._store.checkpoint(self.replica)
        if any(group.gather(self._mesh.leaving(), bool).values()):
            self._mesh.idle(SIGNAL_SPREAD_SECONDS)
            self._mesh.renew()
            raise Regroup

    def _report(self, row: dict[str, Any]) -> None:
        self._store.add_metrics(row)
        self._latest = row
        if self._setup.on_metrics:
            with blaming("the metrics callback failed"):
                self._setup.on_metrics({"peer": self._setup.peer_id, **row})
