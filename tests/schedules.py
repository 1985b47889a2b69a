"""Seeded runs of random faults. Each raises AssertionError if a promise breaks."""

import json
import random
import threading
from collections import Counter, defaultdict

import pytest

from dasgd_node.collectives import sum as tree_sum
from dasgd_node.collectives.sum import masked_mean
from dasgd_node.node import life
from dasgd_node.node.pacing import Timed
from dasgd_node.optim import sharding
from dasgd_node.privacy import private_gate
from dasgd_node.privacy.gate import Fact
from dasgd_node.privacy.masks import secret_normal
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.reading import parse_topology
from tests import problems
from tests.changes import ChangingLineNetwork, ChangingNetwork, relayed
from tests.faults import QUICK, LineNetwork, Network
from tests.harness import ROOT, ring, summary

GRAPHS = [("ring", 5), ("ring", 4), ("star", 4), ("exponential", 6)]
# Seconds a parcel and a byte, at which the pace is 32 bits, 16, 8, and local steps with 32 and 8.
WEATHERS = [(0, 0), (0, 5e-6), (0, 3e-5), (0.3, 0), (0.1, 3e-4)]
# Phases in which a fault may fall, each with the event that brings it about.
PHASES = [("a back-off", "spoil"), ("a stop", "stop")]


class Faults:
    """Draws kills, wiped disks and cuts, and what mends each."""

    def __init__(self, draw, document):
        rows = parse_topology(document, ROOT).links.rows
        self.peers, self.most_wipes = list(rows), len(rows) // 2
        self._edges = [(a, b) for a in rows for b in rows[a] if a < b]
        self._draw, self._mends, self._wipes = draw, {}, 0

    def one(self, gap):
        """The events of one fault, or of the mend of an earlier one."""
        draw, mends = self._draw, self._mends
        target = draw.choice([*self.peers, *self._edges, *mends])
        if target in mends:
            return [(gap, *mends.pop(target))]
        if target in self._edges:
            mends[target] = ("heal", *target)
            return [(gap, "block", *target), (draw.randrange(8), "cut", *target)]
        # With most disks empty, the peers would rightly take it for a new run.
        self._wipes += (wiped := self._wipes < self.most_wipes and draw.random() < 0.4)
        mends[target] = ("start", target, wiped)
        return [(gap, "kill", target)]

    def mended(self, longest_gap):
        mends, self._mends = self._mends, {}
        return [(self._draw.randrange(longest_gap), *mend) for mend in mends.values()]


def handing_over(kind):
    class HandingOver(kind):
        """After the last event, nodes that have ended are started again for any that came late."""

        def run(self):
            self._events.append((10**9, "hand_over"))
            with pytest.MonkeyPatch.context() as patch:
                # Members that fall out of step even once fail the schedule.
                patch.setattr(life, "MOST_MISSTEPS", 1)
                patch.setenv("XDG_STATE_HOME", str(self.out / "state"))
                return super().run()

        def hand_over(self):
            listed, sites = self.topology.ids, self.topology.sites
            ended = [peer for peer in listed if not self._running[peer][1].is_alive()]
            saved = [(self.out / peer / "model.safetensors").exists() for peer in sites]
            if not self.errors.keys() & set(listed) and not all(saved):
                for peer in ended:
                    self.start(peer)
                # A list is lost with the one node that has heard it. The operator then repeats it.
                for peer in list(self._meshes) if getattr(self, "signed", None) else ():
                    if peer in listed:
                        self.hand_list_to(peer)
                self._events.append((10**9, "hand_over"))
            else:
                # These would wait out their deadlines, if they were away when the news came.
                for peer in self._running.keys() - set(sites):
                    self.kill(peer)

    return HandingOver


def require_one_model(network):
    sites = network.topology.sites
    for peer, error in network.errors.items():
        assert peer not in network.topology.ids, network.errors
        assert f"{peer} has been removed" in str(error)
    assert not network.bans, network.bans
    assert not network.differed
    assert len({(network.out / peer / "model.safetensors").read_bytes() for peer in sites}) == 1


def play_full_batch(seed, out):
    """`auto` or `paper` on a convex problem, which must end at its last members' optimum."""
    draw = random.Random(seed)
    graph, count = draw.choice(GRAPHS)
    algorithm = draw.choice(["auto", "paper", {"name": "paper", "mixing_rounds": 1}])
    document = ring(count, graph=graph, network=QUICK, **problems.line(algorithm))
    faults, events = Faults(draw, document), []
    for _ in range(draw.randint(1, 10)):
        events += faults.one(draw.choice([0, 1, 3, 20, 100, 300]) + draw.randrange(20))
    network = handing_over(LineNetwork)(document, out, events + faults.mended(200)).run()

    require_one_model(network)
    assert network.tracker_gaps
    assert max(network.tracker_gaps) < 1e-9
    for peer in faults.peers:
        assert summary(out / peer)["stop_reason"] == "converged"
        assert network.distance_to_optimum(peer) < 1e-6
    return network


def play_changes(seed, out):
    """The convex problem again, while the operator adds and removes peers."""
    draw = random.Random(seed)
    algorithm = draw.choice(["auto", "auto", "paper"])
    network = _play_changes(draw, out, ChangingLineNetwork, problems.line(algorithm), 60)
    assert max(network.tracker_gaps) < 1e-9
    for peer in network.topology.sites:
        assert summary(out / peer)["stop_reason"] == "converged"
        assert network.distance_to_optimum(peer) < 1e-6
    return network


def play_default_changes(seed, out):
    """The same with minibatches and BatchNorm."""
    network = _play_changes(random.Random(seed), out, ChangingNetwork, problems.blobs(), 30)
    assert summary(out / network.topology.sites[0])["test_accuracy"] > 0.7
    return network


def play_private_changes(seed, out):
    """The same under privacy. In each sum, those who do not collude must add the whole noise."""
    draw, noises, add_noise = random.Random(seed), defaultdict(dict), PrivateGate._release
    colluders, released = draw.choice([1, 2]), Counter()

    def measured(gate, fact, pieces, sigma, *rest):
        """Finds the deviation from what is really added, against the standard normal draws."""
        count = released[gate] = released[gate] + 1
        released[gate.me] += fact is Fact.GRADIENTS

        def masked(group, tag, noisy, *more):
            own = next(piece for piece in pieces if len(piece.values)).values.double()
            drawn = noisy[0].values - own
            deviation = (drawn.norm() / draws[gate.me][0].norm()).item()
            key = group.view, tuple(group.members), count
            noises[key][gate.me] = (deviation / sigma) ** 2
            masked_mean(group, tag, noisy, *more)

        draws[gate.me], current.sum = [], (gate.me, masked)
        add_noise(gate, fact, pieces, sigma, *rest)

    def noted(count):
        draws[current.sum[0]].append(values := secret_normal(count))
        return values.clone()

    draws, current = {}, threading.local()
    privacy = {"privacy": {"epsilon": 3, "colluders": colluders}}
    sections = problems.blobs(batch_size=None, iterations=40) | privacy
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateGate, "_release", measured)
        patch.setattr(private_gate, "secret_normal", noted)
        patch.setattr(private_gate, "masked_mean", lambda *given: current.sum[1](*given))
        network = _play_changes(draw, out, ChangingNetwork, sections, 15)
    assert noises
    for (_, members, _), shares in noises.items():
        assert set(members) <= network.files.keys() - network.topology.links.relays
        for share in shares.values():
            assert share * max(len(members) - colluders, 1) > 0.999
    for peer in (peer for peer in network.files if released[peer]):
        (training,) = json.loads((out / peer / "budget.json").read_text())["spending"]["training"]
        assert released[peer] <= training["count"] <= 40
    for peer in network.topology.sites:
        assert summary(out / peer)["epsilon"] <= 3
    return network


def _play_changes(draw, out, kind, sections, gap):
    """Each change comes amid a fault, or while the network is split, or in peace."""
    count = draw.choice([4, 5])
    layout = draw.choice([{}, {"graph": "exponential"}, relayed(count, ["hub1", "hub2"])])
    document = ring(count, network=QUICK, **sections) | layout
    faults, events = Faults(draw, document), [(0, "until", "training")]
    # A newcomer cannot vouch for the run, so one empty disk is all that a shrunk network bears.
    faults.most_wipes = 0 if "privacy" in sections else 1
    sites, unused = [f"n{index}" for index in range(count)], [f"n{count + k}" for k in range(4)]
    for _ in range(draw.randint(1, 4)):
        trouble, side = draw.choice(["fault", "split", "none"]), draw.sample(sites, len(sites) // 2)
        if trouble == "split":
            events += [(draw.randrange(gap * count), "split", *side)]
        if trouble == "fault":
            events += faults.one(draw.randrange(gap * count))
        through = draw.choice(sites)
        remove = [draw.choice(sites)] * (len(sites) > 3 and draw.random() < 0.7)
        add = [unused.pop(0)] if not remove or draw.random() < 0.5 else []
        sites = [site for site in sites if site not in remove] + add
        events += [(draw.randrange(gap * count), "apply", through, add, remove)]
        events += [(draw.randrange(gap * count), "merge"), *faults.mended(gap * count)]
    network = handing_over(kind)(document, out, events).run()
    require_one_model(network)
    return network


def play_default(seed, out):
    """The default method with minibatches and BatchNorm, at a pace that keeps changing."""
    network = _play_minibatches(seed, out, problems.blobs(), PHASES)
    ended = summary(out / "n0")
    assert ended["backoffs"] or ended["stop_reason"] == "stopped" or ended["test_accuracy"] > 0.7
    return network


def play_private(seed, out):
    """The same under privacy. No peer may make a release that its record does not show."""
    released, release = Counter(), PrivateGate._release

    def counted(gate, fact, *rest):
        released[gate.me] += fact is Fact.GRADIENTS
        release(gate, fact, *rest)

    sections = problems.blobs(batch_size=None, iterations=40) | {"privacy": {"epsilon": 3}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PrivateGate, "_release", counted)
        # A private run never backs off.
        network = _play_minibatches(seed, out, sections, PHASES[1:])
    for peer in network.topology.ids:
        (training,) = json.loads((out / peer / "budget.json").read_text())["spending"]["training"]
        assert released[peer] <= training["count"] <= 40
        assert summary(out / peer)["epsilon"] <= 3
    return network


def _play_minibatches(seed, out, sections, phases):
    draw = random.Random(seed)
    graph, count = draw.choice([*GRAPHS, ("ring", 3)])
    document = ring(count, graph=graph, network=QUICK, **sections)
    faults, events = Faults(draw, document), [(0, "weather", *draw.choice(WEATHERS))]
    if draw.random() < 0.7:
        events += [(0, "until", "training")]
    for _ in range(draw.randint(0, 4)):
        events += [(0, "weather", *draw.choice(WEATHERS))]
        events += [(0, "slow", draw.choice(faults.peers), draw.choice([0.001, 0.008]))]
        events += faults.one(draw.choice([0, 3, 20, 100]) + draw.randrange(20))
    events += faults.mended(60)
    for phase, cause in phases:
        if draw.random() < 0.5:
            events += [(0, "until", "training"), (draw.randrange(60), cause, faults.peers[0])]
            events += [(0, "until", phase), *faults.one(draw.randrange(20 * count))]
            events += faults.mended(60)
    events += [(0, "until", draw.choice(["the finish", "saving"]))]
    for _ in range(draw.randint(1, 3)):
        events += faults.one(draw.randrange(4 * count))
    with pytest.MonkeyPatch.context() as patch:
        # The small model then has several owners, as a large one has.
        patch.setattr(tree_sum, "LEAST_SHARE", 100)
        patch.setattr(sharding, "LEAST_SHARD_VALUES", 100)
        network = handing_over(Network)(document, out, events + faults.mended(60), Timed.LINKS)
        require_one_model(network.run())
    return network
