"""What the members of a view do before they train: compare notes and catch up.

No one is elected. Every member sees the same standings, so all agree on whose state is furthest
on, and those behind take it from a neighbour.
"""

from collections import Counter
from collections.abc import Mapping
from secrets import token_hex

from pydantic import BaseModel

from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import InputError
from dasgd_node.node.record import Record
from dasgd_node.node.replica import Replica
from dasgd_node.objective.flat import digest
from dasgd_node.objective.task import Task
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.group import Group


class Standing(BaseModel):
    """Where one peer is. A peer that has not begun has no `run`."""

    run: str = ""
    finished: bool = False
    commits: int = 0
    view: int = 0
    iteration: int = 0
    # Whether its trackers are its own, and sum over exactly the present members.
    tracking: bool = False
    # Whether it would hold the start back a little for peers or links that are still missing.
    patient: bool = True
    saved: bool = False

    @property
    def rank(self) -> tuple[bool, int, int]:
        return self.finished, self.commits, self.view


class Fit(BaseModel):
    """Digests of a peer's model."""

    layout: str
    frozen: str
    # For a new run: the starting weights, and the name that this peer proposes.
    start: str = ""
    run: str = ""

    def matches(self, other: "Fit") -> bool:
        return (self.layout, self.frozen, self.start) == (other.layout, other.frozen, other.start)


def furthest(standings: Mapping[str, Standing]) -> list[str]:
    """The members that hold the newest state of the run that most of them belong to."""
    runs = Counter(standing.run for standing in standings.values() if standing.run)
    if not runs:
        return []
    run = runs.most_common(1)[0][0]
    best = max(standing.rank for standing in standings.values() if standing.run == run)
    return [peer for peer, s in standings.items() if s.run == run and s.rank == best]


def lacks_witnesses(group: Group, standings: Mapping[str, Standing], topology: Topology) -> bool:
    """Whether too few members vouch for a run for those that know nothing of it to join.

    A peer with an empty folder has either lost its disk or been started for a new run. If most
    peers are like that, it is a new run, and a peer that holds the old one must not take it over.
    """
    count = len(topology.ids)
    fresh = [peer for peer, standing in standings.items() if not standing.run]
    if not fresh or not any(standing.iteration for standing in standings.values()):
        return False
    if 2 * len(fresh) > count and group.me not in fresh:
        raise InputError(
            f"it holds an older run that most peers ({', '.join(fresh[:5])}) know nothing of; "
            "give it a new --out, or give them their old one"
        )
    return 2 * (len(standings) - len(fresh)) < count


def share_terms(
    group: Group, standings: Mapping[str, Standing], task: Task, known: DataSpec | None
) -> DataSpec:
    """The run's terms: negotiated if it is new, or else handed to those who lack them."""
    ahead = furthest(standings)
    if not ahead:
        return task.negotiate(group)
    if standings[group.me].run not in ("", standings[ahead[0]].run):
        raise InputError(f"it belongs to another run than {', '.join(ahead)}; use a new --out")
    terms = [known] if known else []
    group.spread(
        [peer for peer, standing in standings.items() if standing.run],
        lambda: terms[-1].model_dump_json().encode(),
        lambda data: terms.append(DataSpec.model_validate_json(data)),
    )
    return terms[-1]


def catch_up(group: Group, standings: Mapping[str, Standing], replica: Replica) -> bool:
    """Bring every member to one state. True if all had it already, trackers included."""
    flat, ahead = replica.learner.flat, furthest(standings)
    own = Fit(layout=flat.layout_digest, frozen=flat.frozen_digest)
    if not ahead:
        own.start, own.run = digest([replica.state.x, *flat.buffers().values()]), token_hex(8)
    fits = group.gather(own, Fit)
    first = (ahead or group.members)[0]
    if own.layout != fits[first].layout:
        raise InputError(f"its model's shapes differ from those of {first}")
    frozen = any(fit.frozen != fits[first].frozen for fit in fits.values())
    holders = [peer for peer in ahead or group.members if fits[peer].matches(fits[first])]
    if ahead:
        group.spread(
            holders,
            lambda: replica.record(own=False, frozen=frozen).pack(),
            lambda data: replica.restore(Record.unpack(data), own=False),
        )
        return holders == group.members and all(s.tracking for s in standings.values())
    # A new run takes the first member's weights, since seeds draw differently on other hardware.
    group.spread(
        holders,
        lambda: replica.model_record(frozen).pack(),
        lambda data: replica.restore_model(Record.unpack(data)),
    )
    replica.state = replica.method.initial(replica.state.x)
    replica.ledger.run = fits[first].run
    replica.commit(group.view)
    return False
