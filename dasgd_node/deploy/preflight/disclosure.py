"""How a device's data is read, and all that would leave it, from a rehearsal with no network."""

import json
import logging
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter

from dasgd_node.data.problems import TooLittle
from dasgd_node.deploy.preflight.budget import dry_negotiation, dry_task, quiet
from dasgd_node.deploy.preflight.device import TRIAL_PRIVACY, alone
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.budget import Budget
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.data import FILE_KINDS
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.group import Group

Value = TypeVar("Value")
# What was told under each fact, as lines of text.
Told = dict[Fact, list[str]]

_TRAINING = (Fact.GRADIENTS, Fact.X, Fact.Y, Fact.BUFFERS, Fact.SCORES, Fact.TIMINGS, Fact.STATE)
_PRIVATE_TRAINING = {
    Fact.GRADIENTS: "sums of bounded gradients, masked and with noise",
    Fact.SCORES: "the final scores, with noise",
    Fact.STATE: "the run's state, which is made of the releases above",
}


class _RecordingGate(Gate):
    """Leads nowhere, and writes what passes into `told`."""

    def __init__(self, told: Told, group: Group) -> None:
        super().__init__(group)
        self._told = told

    def share(self, fact: Fact, value: Value, kind: Any) -> dict[str, Value]:
        _note(self._told, fact, value, kind)
        return super().share(fact, value, kind)


class _RecordingPrivateGate(PrivateGate):
    """The same under privacy. The values of a noisy sum never leave as they are."""

    def __init__(self, told: Told, group: Group, budget: Budget, identity: None) -> None:
        super().__init__(group, budget, identity)
        self._told = told

    def share(self, fact: Fact, value: Value, kind: Any) -> dict[str, Value]:
        # After the first sum, settings are worked out from the whole network's releases.
        if fact is Fact.SETTINGS and self.budget.spending.preprocessing:
            self._told.setdefault(fact, []).append("scales that follow from the noisy sums")
        else:
            _note(self._told, fact, value, kind)
        return super().share(fact, value, kind)

    def noisy_sum(self, fact: Fact, values: np.ndarray, share: float) -> np.ndarray:
        shown = ", which show the common classes' names" * (fact is Fact.CLASSES)
        self._told.setdefault(fact, []).append(f"counts and sums, masked and with noise{shown}")
        return super().noisy_sum(fact, values, share)

    def frequent(self, fact: Fact, counts: Mapping[str, float], share: float) -> list[str]:
        self._told.setdefault(fact, []).append("the names whose counts stand out from the noise")
        return super().frequent(fact, counts, share)


def data_lines(topology: Topology, me: str) -> Iterator[str]:
    """The report. Raises InputError for whatever would stop this peer's node."""
    if topology.peer(me).is_relay:
        yield f"{me} has no data. It passes on what the sites send one another, and cannot read it."
        return
    if topology.budget:
        task = dry_task(topology, me)
    else:
        from_files = topology.data_of(topology.peer(me)).name in FILE_KINDS
        task = Task(alone(topology, me) if from_files else topology, me, Given(), 0)
    if reading := task.reading():
        yield f"How {me} reads its data:"
        width = min(max(len(name) for name, _ in reading), 24)
        yield from (f"  {name:<{width}}  {use}" for name, use in reading)
    told: Told = {}
    unfinished = None
    try:
        _rehearse(topology, task, me, told)
    except TooLittle as error:
        if len(topology.sites) == 1:
            raise
        unfinished = error
    level = f"with epsilon {topology.budget.epsilon:g}" if topology.budget else "to trusted peers"
    yield f"What would leave {me} before training, {level}:"
    for fact, lines in told.items():
        yield f"  {fact.name.lower()}"
        yield from (f"    {line}" for line in dict.fromkeys(lines))
    if unfinished:
        yield f"  The rehearsal ended here, since taken alone: {unfinished}"
        rest = "as noisy sums" if topology.budget else "as they are"
        yield f"  In a run, sizes, kinds and the moments of columns and target ({rest}) follow."
    yield f"What would leave {me} in training:"
    later = _PRIVATE_TRAINING if topology.budget else {fact: fact.value for fact in _TRAINING}
    yield from (f"  {fact.name.lower():<10} {what}" for fact, what in later.items())
    if not topology.budget:
        yield "  Peers can read rows back from these; `privacy: {epsilon: 3}` prevents that."


def _rehearse(topology: Topology, task: Task, me: str, told: Told) -> None:
    if not topology.budget:
        task.negotiate(_RecordingGate(told, Group.alone(me)))
        return
    privacy = topology.budget if len(topology.sites) == 1 else TRIAL_PRIVACY
    with quiet(logging.WARNING):
        dry_negotiation({me: task}, privacy, partial(_RecordingPrivateGate, told))


def _note(told: Told, fact: Fact, value: Any, kind: Any) -> None:
    """Write down a value whole, with a line for each entry of a mapping of records."""
    plain = TypeAdapter(kind).dump_python(value, mode="json")
    show = partial(json.dumps, ensure_ascii=False)
    lines = [show(plain)] if plain not in (None, [], {}) else []
    if lines and isinstance(plain, dict) and all(isinstance(v, dict) for v in plain.values()):
        lines = [f"{key}: {show(entry)}" for key, entry in plain.items()]
    if lines:
        told.setdefault(fact, []).extend(lines)
