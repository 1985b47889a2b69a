"""Taking in sites that were not there when the run began.

They are handed what the founders agreed, and change none of it. Only their sizes are added.
"""

from collections.abc import Collection
from dataclasses import replace

from dasgd_node.data.spec import DataSpec, DataSummary
from dasgd_node.errors import InputError
from dasgd_node.node.replica import Replica
from dasgd_node.objective.task import Task
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.transport.group import Group

_MISFIT = "its data does not fit the run that it was to join"


def with_newcomers(gate: Gate, spec: DataSpec, task: Task, listed: Collection[str]) -> DataSpec:
    """`spec` with every member in it. A newcomer whose data does not fit raises, and so leaves."""
    newcomers = [member for member in gate.members if member not in spec.samples]
    if not newcomers:
        return spec
    settings, own = (
        gate.share(Fact.SETTINGS, task.data_settings(gate.private), dict[str, str]),
        None,
    )
    if gate.me in newcomers:
        ours, theirs = (
            settings[gate.me],
            next((settings[member] for member in gate.members if member in spec.samples), {}),
        )
        if key := next((key for key in theirs if ours.get(key) != theirs[key]), None):
            mismatch = (
                f"data.{key} is {ours.get(key, 'another')} here, and {theirs[key]} in the run"
            )
            raise InputError(f"{_MISFIT}: {mismatch}")
        own = _arrival(spec, task, listed)
    summaries = gate.share(Fact.SIZES, own, DataSummary | None)
    for newcomer in newcomers:
        if (summary := summaries[newcomer]) is None:
            raise InputError(f"{newcomer} joined without telling the size of its data")
        spec = spec.with_site(newcomer, summary)
    return spec


def with_me(spec: DataSpec, task: Task, me: str) -> DataSpec:
    """A site that the run has not taken in, as after its end, still has to read its own data."""
    return spec if me in spec.samples else spec.with_site(me, _arrival(spec, task, ()))


def enrol(group: Group, replica: Replica, spec: DataSpec) -> None:
    """Commit who is on the list and in the run, once all members hold one state."""
    ledger, listed = replica.state.ledger, tuple(group.declared.rows)
    if not ledger.finished and (ledger.sites != listed or ledger.spec.joined != spec.joined):
        ledger = replace(ledger, spec=spec, listed=listed)
        replica.commit(group.view, lambda state: replace(state, ledger=ledger))


def _arrival(spec: DataSpec, task: Task, listed: Collection[str]) -> DataSummary:
    try:
        return task.arrival(spec, {site: spec.seats[site] for site in listed if site in spec.seats})
    except InputError as error:
        raise InputError(f"{_MISFIT}: {error}") from None
