"""One node from start to end, over any transport.

The node works in views: spells in which the same links are up. When a link breaks or returns,
the transaction in progress is dropped, the members meet, and training goes on among them.
"""

import copy
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dasgd_node.collectives.trees import all_gather, all_reduce
from dasgd_node.collectives.votes import Vote
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import (
    DasgdError,
    DivergedError,
    InputError,
    Interrupted,
    NetworkError,
    StorageError,
    blaming,
)
from dasgd_node.node import admission, meeting
from dasgd_node.node.allocator import return_freed_memory
from dasgd_node.node.alone import train_alone
from dasgd_node.node.evaluation import Evaluator
from dasgd_node.node.folder import REPLACED_MODEL
from dasgd_node.node.journal import Journal
from dasgd_node.node.meeting import Notes, PeerProgress
from dasgd_node.node.pacing import Timed
from dasgd_node.node.replica import Replica
from dasgd_node.node.status import status_of
from dasgd_node.node.store import Store
from dasgd_node.node.system import require_supported_system
from dasgd_node.node.tally import Tally
from dasgd_node.node.trainer import Hooks, Trainer
from dasgd_node.node.waiting import Waiting
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.gate import Gate
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.calls import Calls
from dasgd_node.transport.group import Clock, Group, OutOfStep
from dasgd_node.transport.handshake import Handshake
from dasgd_node.transport.membership import Membership
from dasgd_node.transport.mesh import MAX_NOTES_BYTES, Mesh, Regroup

# Peer timeouts for which a start waits for stragglers, once it could go on without them.
PATIENCE = 2
# After one member leaves on a signal, the time in which the same signal may reach the others.
SIGNAL_SPREAD_SECONDS = 1.0
# How often the members may fall out of step at one iteration before the node gives up.
MOST_MISSTEPS = 3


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
    # Whether all peers run on this machine, so that one path is one file.
    emulated: bool = False
    # What the pace is measured by. Deadlines always follow the real one.
    clock: Clock = time.monotonic


class Node:
    """Owns the replica and the folder. Only `status` and `hurry` may be called by other threads."""

    def __init__(self, setup: Setup, mesh: Mesh, timed: Timed = Timed.NOTHING) -> None:
        require_supported_system()
        self.replica: Replica | None = None
        self._setup, self._topology, self._mesh, self._timed = setup, setup.topology, mesh, timed
        self._phase = "loading"
        self._latest: dict[str, Any] = {}
        self._group: Group | None = None
        self._hurried = threading.Event()
        self._patient, self._overdue, self._trained = True, False, False
        self.calls = Calls(mesh, self.status, self._told)
        self._waiting: Waiting | None = None
        self._tally: Tally | None = None
        # The peers that are known to have saved the model that this one has.
        self._served: set[str] = set()

    def status(self) -> pb.StatusReply:
        members = self._group.members if self._group else [self._mesh.me]
        return status_of(self._mesh, self._phase, self.replica, self._latest, members)

    def hurry(self) -> None:
        """Ask the network to settle now."""
        self._hurried.set()

    def run(
        self, connect: Callable[[Handshake], None], membership: Membership | None = None
    ) -> None:
        """Load, call `connect`, and take part until the model is saved. Raises DasgdError.

        Peers that are threads of one process need no `membership`, and keep the topology's list.
        """
        setup = self._setup
        self._membership = membership = membership or Membership(self._topology)
        self._store = Store(setup.out / setup.peer_id, dict(membership.settings), self._mesh)
        self._journal = journal = Journal(self._store, self._mesh)
        try:
            if ledger := self._store.ledger:
                self._take_seat(ledger.spec)
            self._load_task()
            self._handshake = Handshake(setup.peer_id, membership, self._task.shapes)
            if ledger:
                self._store.resume(self._build(ledger.spec))
                membership.run, at = ledger.run, self._iteration
                if self._saved:
                    journal.say(f"this run has finished already, at iteration {at}")
                else:
                    journal.event(at, "resumed", f"resuming from iteration {at}")
            connect(self._handshake)
            self._live()
            if self._topology.training.train_alone and not self._store.has_trained_alone:
                self._train_alone()
        except DasgdError as error:
            if replica := self._unsaved:
                with suppress(StorageError):
                    self._store.save_summary(replica, error, self._privacy_summary())
            raise
        finally:
            self._store.close()

    def _told(self, kind: "pb.Call.Kind") -> None:
        if kind == pb.Call.STOP:
            self.hurry()

    @property
    def _iteration(self) -> int:
        return self.replica.state.progress.iteration if self.replica else 0

    @property
    def _saved(self) -> bool:
        return self.replica is not None and self.replica.state.confirmed and self._store.has_model

    @property
    def _unsaved(self) -> Replica | None:
        """The replica, if it is in a run of which this node has no model."""
        in_run = self.replica and self.replica.state.ledger.run
        return self.replica if in_run and not self._store.has_model else None

    def _take_seat(self, spec: DataSpec) -> bool:
        """Keep the share of common data that the run knows this site by. True if it differs."""
        me, topology = self._setup.peer_id, self._topology
        seat = spec.seats.get(me, topology.seat(me))
        self._topology = topology.seated(me, seat)
        return seat != topology.seat(me)

    def _load_task(self) -> None:
        setup, privacy = self._setup, self._topology.budget
        tally = self._tally = Tally(setup.out / setup.peer_id, privacy) if privacy else None
        if self._topology.training.train_alone:
            with blaming("training.train_alone needs a copy of the model"):
                self._untrained = replace(setup.given, model=copy.deepcopy(setup.given.model))
        self._task = self._new_task(setup.given)
        if tally:
            tally.note_data(self._task.data_names())
            if tally.budget.split_again:
                changed = "its data has changed or its folder was lost since the run began"
                self._journal.say(f"{changed}, so it gives no held-out scores", warn=True)

    def _new_task(self, given: Given) -> Task:
        setup, secret = self._setup, self._tally.secret if self._tally else None
        return Task(self._topology, setup.peer_id, given, setup.local_index, secret, setup.emulated)

    def _train_alone(self) -> None:
        """After the network is done with this node. A failure here takes nothing from the run."""
        assert self.replica is not None
        me, spec, say = self._setup.peer_id, self.replica.state.ledger.spec, self._journal.say
        spec = admission.with_me(spec, self._task, me)
        if not (site := self.replica.state.site) or not site.samples:
            say("not training alone, as this site has no test rows to compare on", warn=True)
            return
        say("the model is saved; now training alone, to compare")
        try:
            task = self._new_task(self._untrained)
            if alone := train_alone(self._topology, me, task, spec, self._mesh.leaving):
                self._store.save_alone(self.replica, alone)
        except DasgdError as error:
            say(f"there is no comparison with training alone: {error}", warn=True)

    def _privacy_summary(self) -> dict[str, Any]:
        return self._tally.summary() if self._tally else {}

    def _live(self) -> None:
        missteps: list[int] = []
        try:
            while not (self._mesh.leaving() or self._mesh.expelled):
                try:
                    if self._attend(Group(self._mesh, self._setup.clock)):
                        return
                except OutOfStep as misstep:
                    self._journal.say(f"{misstep}; comparing states", warn=True)
                    missteps.append(self._iteration)
                    if missteps.count(self._iteration) >= MOST_MISSTEPS:
                        raise DasgdError(f"{misstep}, time and again: a fault of dasgd") from None
                except Regroup:
                    continue
            if self._mesh.expelled and not self._saved:
                raise InputError(self._mesh.expelled)
            if not self._saved:
                raise Interrupted("interrupted; the same command resumes")
        except DasgdError as error:
            if not isinstance(error, DivergedError | StorageError) and (replica := self._unsaved):
                self._store.checkpoint(replica)
            raise

    def _attend(self, group: Group) -> bool:
        """Meet, and do the next thing that this view allows. True when the node is done."""
        self._phase = "finished" if self._saved else "waiting"
        waiting = self._waiting = self._waiting or Waiting(self._topology, self._mesh)
        before, self._group = self._group, group
        if self._mesh.expelled:
            return False
        if before and self.replica and self._trained and not self._saved:
            sites = self.replica.state.ledger.spec.samples
            self._journal.changes(self._iteration, before, group, waiting, sites)
        self._store.describe()
        group.seal(identity := self._membership.identity)
        notes = all_gather(group, "progress", self._progress(group), PeerProgress)
        ahead = meeting.furthest(notes)
        if len(ahead) == len(notes) and all(note.saved for note in notes.values()):
            return self._may_leave(group, notes)
        if not self._may_begin(group, notes, waiting):
            return False
        tally = self._tally
        gate = PrivateGate(group, tally.budget, identity) if tally else Gate(group)
        known = self.replica.state.ledger.spec if self.replica else None
        spec = meeting.share_spec(gate, notes, self._task, known)
        if ahead and not self.replica and self._take_seat(spec):
            # Its folder was lost, and its topology file is not the one that it began with.
            self._task = self._new_task(self._setup.given)
        if ahead and not notes[ahead[0]].finished:
            spec = admission.with_newcomers(gate, spec, self._task, group.declared.rows)
        replica = self.replica if self.replica and _alike(spec, known) else self._build(spec)
        begun = meeting.catch_up(group, gate, notes, replica, self._task.continues)
        admission.enrol(group, replica, spec)
        self._membership.run = replica.state.ledger.run
        if tally:
            tally.note_run(replica.state.ledger.run)
        self._patient, self._trained, self._waiting = False, True, None
        if not replica.state.ledger.finished:
            if not notes[group.me].run:
                # From now on this node's folder shows which run it belongs to.
                self._store.checkpoint(replica)
            self._train(group, gate, replica, begun)
            self._store.checkpoint(replica)
        elif not (notes[ahead[0]].confirmed or self._is_quorum(ahead, group, notes)):
            # A model is saved only once a quorum holds it, so that no other can be finished.
            self._store.checkpoint(replica)
        elif not self._saved:
            self._save(gate, replica, ahead)
        return False

    def _train(self, group: Group, gate: Gate, replica: Replica, begun: bool) -> None:
        self._phase = "training"
        count, event = self._store.count_gradient, self._journal.event
        hooks = Hooks(self._wishes, count, self._checkpoint, self._report, event)
        trainer = Trainer(group, gate, replica, hooks)
        trainer.train(begun, self._timed)
        self._phase = "finishing"
        trainer.finish()

    def _save(self, gate: Gate, replica: Replica, holders: list[str]) -> None:
        state, say = replica.state, self._journal.say
        if self._store.has_model:
            say(
                f"the run was finished twice; taking the model of {', '.join(holders[:5])}, and "
                f"keeping this peer's as {REPLACED_MODEL}",
                warn=True,
            )
        elif gate.me not in holders:
            say("the others have finished the run; taking their model", warn=True)
        site = state.site or Evaluator(replica, gate).own_scores(state.iterate.x)
        self._served.clear()
        replica.confirm(site)
        self._store.save_result(
            replica, self._task.exports(state.ledger.spec), self._privacy_summary()
        )

    def _may_leave(self, group: Group, notes: Notes) -> bool:
        """All members have saved one model. Linger for the peers that may still lack it."""
        self._served.update(notes, *(note.served for note in notes.values()))
        self.calls.ask(
            self._mesh.declared.relays, pb.Call.FINISHED, self._topology.network.peer_timeout
        )
        # Nobody leaves before all know that, or they would linger for the one that left.
        all_reduce(group, "saved", True, bool, min)
        everyone = self._served.issuperset(group.declared.rows)
        return everyone or not self._mesh.idle(self._topology.network.linger, group.view)

    def _may_begin(self, group: Group, notes: Notes, waiting: Waiting) -> bool:
        """Whether enough peers are here. If not, wait for a change."""
        topology, ahead = self._topology, meeting.furthest(notes)
        first = notes[ahead[0]] if ahead else PeerProgress()
        if ahead:
            enough = first.confirmed or self._is_quorum(group.members, group, notes)
        else:
            overdue = any(note.overdue for note in notes.values())
            may_start = self._may_start_short(group, notes)
            enough = len(group.members) == len(group.declared.rows) or (overdue and may_start)
        if meeting.lacks_witnesses(group.me, notes, meeting.voters(group, notes)) or not enough:
            mismatches = {} if self._trained else self._handshake.mismatches
            try:
                waiting.for_peers(group.view, group.members, bool(ahead), mismatches)
            except NetworkError:
                if ahead or self._overdue or not self._may_start_short(group, notes):
                    raise
                absent = waiting.absent(group.members)
                self._journal.say(f"starting without {absent}; they may join later", warn=True)
                self._overdue, self._patient, self._waiting = True, False, None
                self._mesh.renew()
            return False
        patient = not first.finished and all(note.patient for note in notes.values())
        if patient and group.weights != group.declared:
            if not self._mesh.idle(PATIENCE * topology.network.peer_timeout, group.view):
                self._patient = False
                self._mesh.renew()
            return False
        return True

    def _is_quorum(self, peers: list[str], group: Group, notes: Notes) -> bool:
        voters = meeting.voters(group, notes)
        quorum = self._membership.current.peers.quorum or len(voters) // 2 + 1
        return len(set(peers) & set(voters)) >= min(quorum, len(voters))

    def _may_start_short(self, group: Group, notes: Notes) -> bool:
        """A list that names a run shows that there is one, to be joined and not begun again."""
        allowed = self._topology.network.start_with == "quorum"
        is_new = not self._membership.current.peers.run
        return allowed and is_new and self._is_quorum(group.members, group, notes)

    def _progress(self, group: Group) -> PeerProgress:
        if self.replica is None or not (state := self.replica.state).ledger.run:
            return PeerProgress(patient=self._patient, overdue=self._overdue)
        return PeerProgress(
            run=state.ledger.run,
            commits=state.ledger.commits,
            iteration=state.progress.iteration,
            digest=self.replica.digest(),
            begun=state.begun and state.ledger.members == tuple(group.members),
            patient=self._patient,
            finished=state.ledger.finished,
            confirmed=state.confirmed,
            saved=self._saved,
            served=sorted(self._served - set(group.members)),
            awaited=[site for site in group.declared.rows if site not in state.ledger.spec.samples],
        )

    def _build(self, spec: DataSpec) -> Replica:
        spec = admission.with_me(spec, self._task, self._setup.peer_id)
        self.replica = Replica(self._topology, spec, self._task.learner(spec))
        self._mesh.parcel_limit = MAX_NOTES_BYTES + self.replica.largest_parcel()
        return_freed_memory()
        return self.replica

    def _wishes(self) -> int:
        due = self._store.seconds_unsaved > self._topology.network.checkpoint_every
        return Vote.CHECKPOINT * (due or self._mesh.leaving()) | Vote.HURRY * self._hurried.is_set()

    def _checkpoint(self, group: Group) -> None:
        """All members save the same iteration, and none leaves before all have."""
        assert self.replica is not None
        self._store.checkpoint(self.replica)
        if all_reduce(group, "leaving", self._mesh.leaving(), bool, max):
            self._mesh.idle(SIGNAL_SPREAD_SECONDS)
            self._mesh.renew()
            raise Regroup

    def _report(self, row: dict[str, Any]) -> None:
        self._store.add_metrics(row)
        self._latest = row
        if self._setup.on_metrics:
            with blaming("the metrics callback failed"):
                self._setup.on_metrics({"peer": self._setup.peer_id, **row})


def _alike(spec: DataSpec, known: DataSpec | None) -> bool:
    """Whether a replica that was built for one serves for the other."""
    return known is not None and (spec == known or spec.as_founded() == known.as_founded())
