"""A private run's plan and tally before it starts. Nothing is sent, spent or recorded."""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from secrets import token_bytes

from dasgd_node.data.noisy_counts import INPUTS_SHARE, TARGETS_SHARE
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import DasgdError, InputError
from dasgd_node.node.tally import other_runs
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.budget import Budget, Spending
from dasgd_node.privacy.plan import SMALL_MODEL_VALUES, Plan
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.report.wording import counted, listed
from dasgd_node.topology.data import FILE_KINDS
from dasgd_node.topology.peers import is_loopback
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import Privacy
from dasgd_node.topology.weights import Weights
from dasgd_node.transport.group import Group
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

# The people in all, for whom plans are shown if the real number is not known.
TYPICAL_PEOPLE = (1_000, 10_000, 100_000)
# Each peer that is loaded holds its data and a model.
MOST_LOADED = 16

Line = tuple[str, str]


def dry_task(topology: Topology, peer: str, emulated: bool = False) -> Task:
    """A peer's task, with a held-out split that no run will have."""
    return Task(topology, peer, Given(), 0, token_bytes(16), emulated)


def dry_negotiation(
    tasks: Mapping[str, Task],
    privacy: Privacy,
    gate: Callable[[Group, Budget, None], PrivateGate] = PrivateGate,
) -> tuple[DataSpec, Budget]:
    """What these peers would agree on among themselves, and their budget afterwards."""
    peers, board, failed = list(tasks), Switchboard(), threading.Event()
    chain = Weights.metropolis(peers, list(pairwise(peers)))
    meshes = [Mesh(peer, chain, float("inf"), failed.is_set, board.lock) for peer in peers]
    board.plug_all(meshes)
    errors: list[Exception] = []

    def negotiate(mesh: Mesh) -> tuple[DataSpec, Budget] | None:
        budget = unrecorded(privacy)
        with board.lock:
            try:
                return tasks[mesh.me].negotiate(gate(Group(mesh), budget, None)), budget
            except Exception as error:
                # The first is the cause, and the others only see their neighbour go.
                errors.append(error)
                failed.set()
                board.unplug(mesh)
                return None

    with ThreadPoolExecutor(len(peers)) as pool:
        try:
            agreed, *_ = pool.map(negotiate, meshes)
        finally:
            failed.set()
    if errors or agreed is None:
        raise errors[0]
    return agreed


def tally_of(task: Task, privacy: Privacy) -> str | None:
    """What this device's private runs have spent on the task's data, if there were any."""
    if not (runs := other_runs(task.data_names())):
        return None
    # As in a run's summary, where one run alone shows its own epsilon.
    last, *others = sorted(runs, key=lambda run: -run.held_out_scores)
    spent = last.epsilon(privacy.delta, others)
    return f"epsilon {spent:.3g} spent on this data in {counted(len(runs), 'run')} so far"


def plan_lines(topology: Topology, privacy: Privacy) -> Iterator[Line]:
    """Facts by heading, from whichever peers' data is on this machine."""
    with quiet(logging.WARNING):
        tasks, absent = _load(topology)
    try:
        # Too few people for a class or a column, at some peers, says nothing of the whole run.
        with quiet(logging.ERROR if absent else logging.WARNING):
            lines = list(_planned(topology, privacy, tasks) if tasks else [])
    except DasgdError as error:
        lines = []
        yield "no plan", f"from the data of {listed(list(tasks))}: {error}"
    yield from lines or _typical(topology, privacy)
    for cause in list(dict.fromkeys(absent.values()))[:3]:
        yield "not loaded", f"{listed([p for p in absent if absent[p] == cause])}: {cause}"
    tallies = {peer: tally_of(task, privacy) for peer, task in tasks.items()}
    for tally in filter(None, dict.fromkeys(tallies.values())):
        yield "tally", f"{listed([p for p in tallies if tallies[p] == tally])}: {tally}"


@contextmanager
def quiet(level: int) -> Iterator[None]:
    """Log nothing below `level`."""
    before = log.level
    log.setLevel(level)
    try:
        yield
    finally:
        log.setLevel(before)


def _load(topology: Topology) -> tuple[dict[str, Task], dict[str, str]]:
    """The tasks that this machine can load, and why not each of the others."""
    on_cpu = [peer.model_copy(update={"device": "cpu"}) for peer in topology.peers]
    topology = topology.model_copy(update={"peers": on_cpu})
    emulated = all(peer.listen and is_loopback(peer.address or "localhost:1") for peer in on_cpu)
    tasks: dict[str, Task] = {}
    absent: dict[str, str] = {}
    read: set[Path] = set()
    for peer in map(topology.peer, topology.sites):
        data = topology.data_of(peer)
        path = topology.resolve(data.path or f"data/{data.name}")
        if len(tasks) >= MOST_LOADED:
            absent[peer.id] = f"a check loads at most {MOST_LOADED} peers"
        elif data.is_public and data.name != "digits" and not path.exists():
            absent[peer.id] = f"{data.name} is not downloaded yet"
        elif data.name in FILE_KINDS and path in read and not (emulated or data.partition):
            absent[peer.id] = f"each device has its own {data.path}"
        else:
            try:
                tasks[peer.id] = dry_task(topology, peer.id, emulated)
                read.add(path)
            except InputError as error:
                absent[peer.id] = str(error)
    return tasks, absent


def _planned(topology: Topology, privacy: Privacy, tasks: Mapping[str, Task]) -> Iterator[Line]:
    spec, budget = dry_negotiation(tasks, privacy)
    learners = [task.learner(spec) for task in tasks.values()]
    values, people = learners[0].flat.size, list(spec.people.values())
    allocation, training = spec.allocation, topology.training
    # Peers that are not here count as the mean of those that are.
    scale, mean = len(topology.sites) / len(tasks), round(sum(people) / len(people))
    if absent := [peer for peer in topology.sites if peer not in tasks]:
        tested = sum(len(one.samples.scored_people()) for one in learners if one.samples.has_test)
        people += [mean] * len(absent)
        limits = training.iterations, training.epochs
        allocation = budget.allocate(people, round(scale * tested), values, *limits)
    assert allocation is not None
    trained = scale * sum(n * (1 - spec.held_out_share[peer]) for peer, n in spec.people.items())
    yield "plan", _described(allocation.training, trained)
    yield "", f"for {sum(people):,} people and {values:,} trained values"
    if absent:
        yield "assumed", f"{listed(absent)}: {mean:,} people a peer, the mean of the peers here"
    share = budget.spending.preprocessing * budget.whole_sigma**2
    yield "assumed", f"preprocessing takes {share:.1%} of the budget, as in a dry run here"


def _typical(topology: Topology, privacy: Privacy) -> Iterator[Line]:
    public = all(data.is_public for data in topology.site_data)
    share, budget = 0 if public else INPUTS_SHARE + TARGETS_SHARE, unrecorded(privacy)
    budget.spending = Spending(preprocessing=share / budget.whole_sigma**2)
    limits = topology.training.iterations, topology.training.epochs
    for people in TYPICAL_PEOPLE:
        plan = budget.allocate([people], 0, SMALL_MODEL_VALUES, *limits).training
        yield "plan", f"for {people:,} people in all: {_described(plan, people)}"
    preprocessing = f"{share:.0%} of the budget, its most" if share else "none of the budget"
    yield "assumed", f"up to {SMALL_MODEL_VALUES:,} trained values, and no test set"
    yield "assumed", f"preprocessing takes {preprocessing}"


def _described(plan: Plan, trained: float) -> str:
    return (
        f"{counted(plan.steps, 'step')}, expected batch {max(plan.rate * trained, 1):,.0f} over "
        f"all peers, noise multiplier {plan.sigma:.3g}, stepsize {plan.stepsize:.2g}"
    )


def unrecorded(privacy: Privacy) -> Budget:
    return Budget(privacy, Spending(), lambda _: None)
