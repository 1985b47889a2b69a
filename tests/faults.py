"""Real nodes over the in-memory transport, with faults scheduled by frame number."""

import random
import shutil
import threading
import time
from collections import defaultdict, deque

import numpy as np
from safetensors.torch import load_file

from dasgd_node.node.life import Node, Setup
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh
from tests import problems
from tests.harness import ROOT, ring, summary

QUICK = {"peer_timeout": 0.01, "linger": 0.02, "rejoin_timeout": 60, "checkpoint_every": 0.25}
# When no frame has moved for this long, the network is waiting for the next event.
STALL_SECONDS = 0.03
HANG_SECONDS = 90


class Killed(BaseException):
    """Unwinds a node without letting it save anything."""


class MortalMesh(Mesh):
    dead = False

    def swap(self, *arguments):
        return self._unless_dead(super().swap, *arguments)

    def idle(self, *arguments):
        return self._unless_dead(super().idle, *arguments)

    def _unless_dead(self, wait, *arguments):
        try:
            return None if self.dead else wait(*arguments)
        finally:
            if self.dead:
                raise Killed


class Network(Switchboard):
    """Runs the line problem. Each event is (frames since the last one, method name, *arguments).

    Whenever all members have finished an iteration, their trackers are summed and compared with
    their gradients, computed here.
    """

    def __init__(self, document, out, events=()):
        super().__init__()
        self.topology, self.out = parse_topology(document, ROOT), out
        self.errors, self.tracker_gaps, self.frames = {}, [], 0
        self._events, self._last_event = deque(events), 0
        self._running, self._blocked = {}, set()
        self._reported = defaultdict(list)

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
                if self.frames == seen > 0 and self._events:
                    self._next_event()
                seen = self.frames
        return self

    def start(self, peer, wiped=False):
        former = self._running.get(peer)
        mesh = MortalMesh(peer, self.topology.weights, 60, lambda: False, self.lock)
        node = Node(Setup(self.topology, peer, self.out, on_metrics=lambda _: check()), mesh)

        def check():
            self._check_trackers(node.replica)

        def live():
            if former:
                former[1].join()
            if wiped:
                shutil.rmtree(self.out / peer, ignore_errors=True)
            with self.lock:
                self.errors.pop(peer, None)
                try:
                    node.run(lambda _: mesh.dead or self.plug(mesh))
                except Killed:
                    pass
                except Exception as error:
                    self.errors[peer] = error
                if not mesh.dead:
                    self.unplug(mesh)

        self._running[peer] = mesh, threading.Thread(target=live, daemon=True)
        self._running[peer][1].start()

    def kill(self, peer):
        mesh = self._running[peer][0]
        if not mesh.dead:
            mesh.dead = True
            self.unplug(mesh)
            mesh.renew()

    def block(self, a, b):
        """Frames between a and b vanish, and neither end knows yet."""
        self._blocked.add(frozenset((a, b)))

    def cut(self, a, b):
        self.block(a, b)
        for near, far in ((a, b), (b, a)):
            mesh = self._running[near][0]
            for connection in mesh.connections():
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
        if self._events and self.frames >= self._last_event + self._events[0][0]:
            self._next_event()
        if frozenset((mesh.me, connection.peer)) not in self._blocked:
            super().carry(mesh, connection, frame)

    def distance_to_optimum(self, peer):
        """From the saved model to the optimum of the peers that it says took part at the end."""
        missing = summary(self.out / peer)["missing"]
        present = [i for i, other in enumerate(self.topology.ids) if other not in missing]
        optimum = problems.line_optimum(present, self.topology.algorithm.name == "auto")
        saved = problems.line_vector(load_file(self.out / peer / "model.safetensors"))
        return np.abs(saved - optimum).max()

    def _next_event(self):
        _, action, *arguments = self._events.popleft()
        self._last_event = self.frames
        getattr(self, action)(*arguments)

    def _check_trackers(self, replica):
        ledger, state = replica.ledger, replica.state
        index = self.topology.ids.index(replica.own.peer)
        gradient = replica.learner.weight * problems.line_gradient(index, state.x.numpy())
        gaps = self._reported[ledger.view, state.progress.iteration]
        gaps.append(state.y1.numpy() - gradient)
        if len(gaps) == len(ledger.members):
            self.tracker_gaps.append(np.abs(np.sum(gaps, axis=0)).max())


def play_schedule(seed, out):
    """One random run of kills, wiped disks and cuts. Raises AssertionError if a promise breaks."""
    draw = random.Random(seed)
    graph, count = draw.choice([("ring", 5), ("ring", 4), ("star", 4), ("exponential", 6)])
    algorithm = draw.choice(["auto", "paper", {"name": "paper", "mixing_rounds": 1}])
    document = ring(count, graph=graph, network=QUICK, **problems.line(algorithm))
    rows = parse_topology(document, ROOT).weights.rows
    edges = [(a, b) for a in rows for b in rows[a] if a < b]
    events, mends, wipes = [], {}, 0
    for _ in range(draw.randint(1, 10)):
        gap = draw.choice([0, 1, 3, 20, 100, 300]) + draw.randrange(20)
        target = draw.choice([*rows, *edges, *mends])
        if target in mends:
            events.append((gap, *mends.pop(target)))
        elif target in rows:
            events.append((gap, "kill", target))
            # With most disks empty, the peers would rightly take it for a new run.
            wipes += (wiped := wipes < count // 2 and draw.random() < 0.4)
            mends[target] = ("start", target, wiped)
        else:
            events += [(gap, "block", *target), (draw.randrange(8), "cut", *target)]
            mends[target] = ("heal", *target)
    events += [(draw.randrange(200), *mend) for mend in mends.values()]
    network = HandingOver(document, out, events).run()

    assert not network.errors, network.errors
    assert network.tracker_gaps
    assert max(network.tracker_gaps) < 1e-9
    for peer in rows:
        assert summary(out / peer)["stop_reason"] == "converged"
        assert network.distance_to_optimum(peer) < 1e-6
    return network


class HandingOver(Network):
    """After the last event, nodes that have ended are started again for any that came late."""

    def run(self):
        self._events.append((10**9, "hand_over"))
        return super().run()

    def hand_over(self):
        ended = [peer for peer, (_, thread) in self._running.items() if not thread.is_alive()]
        if self.errors:
            return
        if not all((self.out / peer / "model.safetensors").exists() for peer in self._running):
            for peer in ended:
                self.start(peer)
            self._events.append((10**9, "hand_over"))
