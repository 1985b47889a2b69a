"""Files for the data tests, and peers that agree on them without training."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from PIL import Image
from pydantic import TypeAdapter

from dasgd_node.data.spec import DataSpec
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.budget import Allocation
from dasgd_node.privacy.gate import Fact
from dasgd_node.privacy.plan import Plan
from dasgd_node.topology.reading import parse_topology
from tests.harness import ring

# The noise of a release that takes the whole budget, at epsilon 3.
SIGMA = 1.39


def write_csv(path, rows, columns=None):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns or list(rows[0]), extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_image(path, colour, size=(8, 8)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, colour).save(path)
    return path


def patients(count, seed, wards=("east", "west", "icu")):
    """Rows whose outcome, one of three, follows from two numbers and a category."""
    random = np.random.RandomState(seed)
    effects = {"east": -1.0, "west": 0.0, "icu": 1.5, "day": 0.7}
    rows = []
    for age, dose, noise in random.randn(count, 3):
        ward = wards[random.randint(len(wards))]
        risk = age - 0.8 * dose + effects[ward] + 0.3 * noise
        rows.append(
            {
                "age": round(50 + 12 * age),
                "dose": round(2000 + 400 * dose, 2),
                "ward": ward,
                "outcome": "Home" if risk < -0.5 else "Stay" if risk < 1 else "Transfer",
            }
        )
    return rows


def network(paths, data, **sections):
    """A topology in which peer i reads `paths[i]`."""
    peers = [{"id": f"n{i}", "data": {"path": str(path)}} for i, path in enumerate(paths)]
    return ring(peers=peers, data=data, **sections)


@dataclass
class Agreed:
    spec: DataSpec
    data: list
    # Every note that any peer sent, as JSON.
    sent: str
    tasks: list
    members: "Members"

    @property
    def columns(self):
        return {column["name"]: column for column in self.spec.preprocessing["inputs"]["columns"]}

    @property
    def classes(self):
        return self.spec.preprocessing["classes"]

    def samples(self, peer=0):
        return self.tasks[peer].learner(self.spec).samples

    def held_out(self, peer=0):
        return [row for batch in self.samples(peer).held_out() for row in batch.rows.tolist()]

    def everything(self, peer=0, part="train"):
        examples = getattr(self.data[peer], part)
        return examples.take(np.arange(len(examples)), False)


class Members:
    """What the peers' gates have in common. Given `sigma`, they are private."""

    def __init__(self, ids, sigma=None, seed=0):
        self.ids, self.sigma = ids, sigma
        self.barrier, self.board = threading.Barrier(len(ids)), {}
        self.randoms = {peer: np.random.default_rng([seed, n]) for n, peer in enumerate(ids)}
        self.sent = []
        # Each noisy sum before and after its noise, and the share of each release.
        self.sums = []
        self.answers = []
        self.shares = []

    def gather(self, peer, value):
        self.board[peer] = value
        self.barrier.wait()
        values = {other: self.board[other] for other in self.ids}
        self.barrier.wait()
        return values


class ThreadGate:
    """One member's gate, with real Gaussian noise from a seeded generator."""

    def __init__(self, members, peer):
        self._members, self._peer = members, peer
        self.me, self.members = peer, members.ids
        self._random, self._first = members.randoms[peer], peer == members.ids[0]
        self.private = members.sigma is not None

    def share(self, fact, value, kind):
        assert not self.private or fact in (Fact.SETTINGS, Fact.SIZES, Fact.COLUMNS)
        note = (notes := TypeAdapter(kind)).dump_json(value)
        self._members.sent.append(note.decode())
        gathered = self._members.gather(self._peer, note)
        return {peer: notes.validate_json(note) for peer, note in gathered.items()}

    def noise(self, share):
        return self._members.sigma / share**0.5

    def noisy_sum(self, fact, values, share):
        assert values.ndim == 1 and len(values) <= 1_000_000 and np.isfinite(values).all()
        noise = self._random.normal(0, self.noise(share), len(values)) * self._first
        parts = list(self._members.gather(self._peer, (values, noise)).values())
        answer = sum(values + noise for values, noise in parts)
        if self._first:
            self._members.answers.append(answer)
            self._members.shares.append(share)
            self._members.sums.append(sum(values for values, _ in parts))
        return answer

    def allocate(self, people, *sizes):
        """Any plan serves, since these gates train nothing."""
        plan = Plan(steps=1, rate=0.1, sigma=1, stepsize=0.01)
        return Allocation(training=plan, scores_sigma=1, scores_held_out=True, most_people=1)

    def frequent(self, fact, counts, share):
        noise = self.noise(share)
        own = [w for w, n in counts.items() if n + self._random.normal(0, noise) > 1 + 5 * noise]
        self._members.sent.append(" ".join(own))
        self._members.shares.extend([share] * self._first)
        return sorted(set().union(*self._members.gather(self._peer, own).values()))


def agreed(document, folder, members=None, given=None, **options):
    """Negotiate as nodes do, and open every peer's data."""
    topology = parse_topology(document, folder)
    members = members(topology.ids) if members else Members(topology.ids)
    given = given or [Given()] * len(topology.ids)
    tasks = [Task(topology, p, g, 0, **options) for p, g in zip(topology.ids, given, strict=True)]

    def negotiate(peer, task):
        try:
            return task.negotiate(ThreadGate(members, peer))
        except Exception:
            members.barrier.abort()
            raise

    with ThreadPoolExecutor(len(tasks)) as pool:
        futures = list(map(pool.submit, [negotiate] * len(tasks), topology.ids, tasks))
    for error in (future.exception() for future in futures):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    spec = futures[0].result()
    assert all(future.result() == spec for future in futures)
    data = [task._open(spec.preprocessing) for task in tasks]
    return Agreed(spec, data, "\n".join(members.sent), tasks, members)


def privately(document, folder, sigma=SIGMA, seed=0, secret=b"secret", **options):
    return agreed(
        document, folder, partial(Members, sigma=sigma, seed=seed), secret=secret, **options
    )
