"""Real nodes over the in-memory transport, with faults scheduled by frame number."""

import shutil
import threading
import time
from collections import defaultdict, deque

import numpy as np
from safetensors.torch import load_file

from dasgd_node.data.factories import load_function
from dasgd_node.data.seeds import seed_everything
from dasgd_node.deploy.certificates import make_certificates
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.pacing import Timed
from dasgd_node.node.presence import stored_membership
from dasgd_node.node.relay import Relay
from dasgd_node.objective.task import Given
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh
from tests import problems
from tests.harness import ROOT, summary

QUICK = {"peer_timeout": 0.01, "linger": 0.02, "rejoin_timeout": 60, "checkpoint_every": 0.25}
# When no frame has moved for this long, the network is waiting for the next event.
STALL_SECONDS = 0.03
HANG_SECONDS = 90


class Killed(BaseException):
    """Unwinds a node without letting it save anything."""


class MortalMesh(Mesh):
    """Also keeps its node's clock, which moves only by what links and gradients are set to cost."""

    dead = False

    def __init__(self, network, peer):
        super().__init__(peer, network.files[peer].links, 60, lambda: False, network.lock)
        self.network, self.now = network, 0.0

    def check(self, view):
        if self.dead:
            raise Killed
        super().check(view)

    def collect(self, view, peer):
        parcel = super().collect(view, peer)
        self.now += self.network.latency + parcel.header.size * self.network.seconds_a_byte
        return parcel

    def idle(self, *arguments):
        try:
            return None if self.dead else super().idle(*arguments)
        finally:
            if self.dead:
                raise Killed

    def ban(self, peer, fault):
        self.network.bans.append((self.me, peer, fault))
        super().ban(peer, fault)


class MortalNode(Node):
    def _save(self, *arguments):
        self._mesh.network.at("saving", self._mesh.me)
        if self._mesh.dead:
            raise Killed
        super()._save(*arguments)


class Network(Switchboard):
    """Each event is (frames since the last one, method name, *arguments).

    The event (0, "until", phase) holds back those after it until some node is in that phase.
    After each commit, members that must hold the same x are compared.
    """

    def __init__(self, document, out, events=(), timed=Timed.NOTHING):
        super().__init__()
        self.topology, self.out = self.parsed(document, out), out
        # The topology file that each device has.
        self.files = dict.fromkeys(self.topology.ids, self.topology)
        self.errors, self.bans, self.frames, self.nodes = {}, [], 0, {}
        # What the injected clocks charge for a parcel, a byte and each peer's sample.
        self.latency = self.seconds_a_byte = 0.0
        self.seconds_a_sample = defaultdict(lambda: 0.001)
        # The commits at which x was compared, and at which it differed.
        self.compared, self.differed = 0, []
        # The phases in which a kill or a cut fell.
        self.hit = set()
        self._events, self._last_event, self._awaited = deque(events), 0, None
        self._running, self._blocked, self._spoilt = {}, set(), set()
        self._timed, self._held, self._trained = timed, {}, False

    @staticmethod
    def parsed(document, out):
        network = document.get("network", {}) | {"certs": str(out / "certs")}
        topology = parse_topology(document | {"network": network}, ROOT)
        make_certificates(out / "certs", topology.ids)
        return topology

    def run(self):
        """Play all events and wait until every node that is up has ended."""
        with self.lock:
            for peer in self.topology.ids:
                self.start(peer)
        deadline, seen = time.monotonic() + HANG_SECONDS, -1
        while self._events or any(thread.is_alive() for _, thread in self._running.values()):
            assert time.monotonic() < deadline, f"hung with {list(self._events)} to come"
            time.sleep(STALL_SECONDS if self._events else 0.005)
            with self.lock:
                # On a busy machine, the start can look like a stall.
                starting = self._awaited == "training" and not self._trained
                if self.frames == seen > 0 and self._events and not starting:
                    self._next_event()
                seen = self.frames
        return self

    def start(self, peer, wiped=False):
        former, mesh = self._running.get(peer), MortalMesh(self, peer)
        topology = self.files[peer]
        if mesh.is_relay:
            node = self.nodes[peer] = Relay(topology, self.out, mesh)
        else:
            setup = Setup(
                topology,
                peer,
                self.out,
                self.given(mesh),
                on_metrics=lambda _: self.after_commit(peer, node.replica),
                clock=lambda: mesh.now,
            )
            node = self.nodes[peer] = MortalNode(setup, mesh, self._timed)

        def connect(_):
            mesh.on_list = lambda: mesh.dead or self.plug(mesh)
            mesh.on_list()

        def live():
            if former:
                former[1].join()
            if wiped:
                shutil.rmtree(self.out / peer, ignore_errors=True)
            with self.lock:
                self.errors.pop(peer, None)
                try:
                    mesh.follow(membership := stored_membership(topology, peer, self.out / peer))
                    node.run(connect, membership)
                except Killed:
                    pass
                except Exception as error:
                    self.errors[peer] = error
                mesh.on_list = lambda: None
                if not mesh.dead:
                    self.unplug(mesh)

        self._running[peer] = mesh, threading.Thread(target=live, daemon=True)
        self._running[peer][1].start()

    def given(self, mesh):
        """The topology's model, whose passes move the clock and can be spoilt."""
        if not (factory := self.topology.model.factory):
            return Given()
        seed_everything(self.topology.training.seed)
        model = load_function(factory, ROOT)()

        def after_pass(model, inputs, output):
            mesh.now += len(output) * self.seconds_a_sample[mesh.me]
            node = self.nodes[mesh.me]
            # Before the first scores there is no good point, and the run would rightly end.
            begun = node._phase == "training" and node.replica.state.recovery.first_losses
            if mesh.me in self._spoilt and output.requires_grad and begun:
                self._spoilt.remove(mesh.me)
                return output * float("nan")

        model.register_forward_hook(after_pass)
        return Given(model)

    def after_commit(self, peer, replica):
        state = replica.state
        self._trained |= state.progress.iteration > 0 or state.ledger.finished
        if replica.in_step(state):
            x = state.iterate.x.numpy().tobytes()
            self.compared += (commit := (state.ledger.view, state.ledger.commits)) in self._held
            if self._held.setdefault(commit, x) != x:
                self.differed.append(commit)

    def phases(self):
        """What the nodes that are up are in the middle of."""
        found = set()
        for peer, node in self.nodes.items():
            if node.replica and not self._running[peer][0].dead:
                state = node.replica.state
                training = node._phase == "training"
                conditions = {
                    "training": training and state.progress.iteration > 0,
                    "local steps": training and state.pace.local_steps > 1,
                    "a stop": training and node._hurried.is_set(),
                    "a back-off": training and state.troubled,
                    "the finish": node._phase == "finishing",
                    "saving": state.ledger.finished and not state.confirmed,
                }
                found |= {phase for phase, holds in conditions.items() if holds}
        return found

    def at(self, phase, peer):
        """A node is about to do what sends no frame. Events that await it can come first."""
        if self._awaited in (phase, f"{peer} is {phase}"):
            self._next_event()

    def until(self, phase):
        self._awaited = phase

    def stop(self, peer):
        self.nodes[peer].hurry()

    def spoil(self, peer):
        """Its next gradient is not finite."""
        self._spoilt.add(peer)

    def weather(self, latency, seconds_a_byte):
        """Links are timed when a view begins."""
        self.latency, self.seconds_a_byte = latency, seconds_a_byte

    def slow(self, peer, seconds_a_sample):
        self.seconds_a_sample[peer] = seconds_a_sample

    def kill(self, peer):
        mesh = self._running[peer][0]
        if not mesh.dead:
            self.hit |= self.phases()
            mesh.dead = True
            self.unplug(mesh)
            mesh.renew()

    def block(self, a, b):
        """Frames between a and b vanish, and neither end knows yet."""
        if frozenset((a, b)) not in self._blocked:
            self.hit |= self.phases()
        self._blocked.add(frozenset((a, b)))

    def cut(self, a, b):
        self.block(a, b)
        self._disconnect(a, b)

    def _disconnect(self, a, b):
        for near, far in ((a, b), (b, a)):
            mesh = self._running[near][0] if near in self._running else None
            for connection in mesh.connections() if mesh else ():
                if connection.peer == far:
                    mesh.detach(connection, "was cut")

    def heal(self, a, b):
        self.cut(a, b)
        # The link's closing is still under way, and must come first.
        self.schedule(lambda: (self._blocked.discard(frozenset((a, b))), self.connect(a, b)))

    def connect(self, a, b):
        if frozenset((a, b)) not in self._blocked:
            super().connect(a, b)

    def carry(self, mesh, connection, frame):
        self.frames += 1
        if self._awaited and self._awaited in self.phases():
            self._awaited, self._last_event = None, self.frames
        due = self._events and self.frames >= self._last_event + self._events[0][0]
        if due and not self._awaited:
            self._next_event()
        if frozenset((mesh.me, connection.peer)) not in self._blocked:
            super().carry(mesh, connection, frame)

    def models(self):
        """The different models that have been saved."""
        return {path.read_bytes() for path in self.out.glob("*/model.safetensors")}

    def _next_event(self):
        _, action, *arguments = self._events.popleft()
        self._last_event, self._awaited = self.frames, None
        getattr(self, action)(*arguments)


class LineNetwork(Network):
    """Runs the line problem at full batch.

    Whenever all members have committed an iteration, their trackers are summed and compared with
    their gradients, computed here.
    """

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tracker_gaps, self._reported = [], defaultdict(list)

    def after_commit(self, peer, replica):
        super().after_commit(peer, replica)
        state, index = replica.state, int(peer[1:])
        gradient = replica.learner.weight * problems.line_gradient(index, state.iterate.x.numpy())
        gaps = self._reported[state.ledger.view, state.progress.iteration]
        gaps.append(state.iterate.y1.numpy() - gradient)
        if len(gaps) == len(state.ledger.members):
            self.tracker_gaps.append(np.abs(np.sum(gaps, axis=0)).max())

    def distance_to_optimum(self, peer):
        """From the saved model to the optimum of the peers that it says took part at the end."""
        told = summary(self.out / peer)
        last = told["took_part"].keys() - {*told["missing"], *told["removed"]}
        present = [int(other[1:]) for other in last]
        optimum = problems.line_optimum(present, self.topology.algorithm.name == "auto")
        saved = problems.line_vector(load_file(self.out / peer / "model.safetensors"))
        return np.abs(saved - optimum).max()
