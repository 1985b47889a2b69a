"""What the members of a view do before they train: compare notes and catch up.

No one is elected. Every member sees the same notes, so all agree on whose state is furthest on,
and those whose state is behind it or differs from it take it from a neighbour.
"""

import logging
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from secrets import token_hex

from pydantic import BaseModel

from dasgd_node.collectives.trees import all_gather
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import InputError
from dasgd_node.node.first_weights import Differences
from dasgd_node.node.record import Record
from dasgd_node.node.replica import OtherCode, Replica
from dasgd_node.objective.task import Task
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.transport.group import Group
from dasgd_node.transport.mesh import Regroup

log = logging.getLogger("dasgd")

# One seed gives frozen weights this close on any hardware, relative to their norm.
ROUNDING = 1e-5

# For each frozen tensor, as `Frozen.outlines` gives them.
Outlines = dict[str, tuple[str, float, float]]


class PeerProgress(BaseModel):
    """Where one peer is. A peer that has not begun has no `run`."""

    run: str = ""
    commits: int = 0
    iteration: int = 0
    # The same at two peers only if their states are.
    digest: str = ""
    # Whether its method has begun with exactly the present members.
    begun: bool = False
    # Whether it would hold the start back a little for peers or links that are still missing.
    patient: bool = True
    finished: bool = False
    confirmed: bool = False
    saved: bool = False
    # The absent peers that it knows to have saved its model.
    served: list[str] = []
    # The listed sites that its run has yet to take in. They count towards no quorum.
    awaited: list[str] = []
    # Whether it has waited out `start_timeout`, and would begin a new run with a quorum.
    overdue: bool = False

    @property
    def rank(self) -> tuple[bool, bool, int, str]:
        return self.confirmed, self.finished, self.commits, self.digest


Notes = Mapping[str, PeerProgress]


def furthest(notes: Notes) -> list[str]:
    """The members that hold the newest state of the run that most belong to, the surest first."""
    runs = Counter(note.run for note in notes.values() if note.run)
    if not runs:
        return []
    run = runs.most_common(1)[0][0]
    peers = [peer for peer, note in notes.items() if note.run == run]
    peers.sort(key=lambda peer: notes[peer].rank, reverse=True)
    return [peer for peer in peers if notes[peer].digest == notes[peers[0]].digest]


def voters(group: Group, notes: Notes) -> list[str]:
    """The listed sites of which a quorum is needed. Adding a peer cannot cost the run its own."""
    ahead, listed = furthest(notes), list(group.declared.rows)
    awaited = set(notes[ahead[0]].awaited if ahead else ())
    return [site for site in listed if site not in awaited] or listed


def lacks_witnesses(me: str, notes: Notes, voters: Collection[str]) -> bool:
    """Whether too few members vouch for a run for those that know nothing of it to join.

    A peer with an empty folder has either lost its disk or been started for a new run. If most
    peers are like that, it is a new run, and a peer that holds the old one must not take it over.
    A newcomer is no such sign, so only the `voters` count.
    """
    count = len(voters)
    fresh = [peer for peer, note in notes.items() if not note.run and peer in voters]
    if not fresh or not any(note.iteration for note in notes.values()):
        return False
    if 2 * len(fresh) > count and notes[me].run:
        raise InputError(
            f"it holds an older run that most peers ({', '.join(fresh[:5])}) know nothing of; "
            "give it a new --out, or give them their old one"
        )
    return 2 * sum(bool(note.run) for note in notes.values()) < count


def share_spec(gate: Gate, notes: Notes, task: Task, known: DataSpec | None) -> DataSpec:
    """What the data means: negotiated if the run is new, or else handed to those behind."""
    ahead = furthest(notes)
    if not ahead:
        return task.negotiate(gate)
    if notes[gate.me].run not in ("", notes[ahead[0]].run):
        raise InputError(f"it belongs to another run than {', '.join(ahead)}; use a new --out")
    specs = [known] if known else []
    gate.broadcast(
        Fact.STATE,
        ahead,
        lambda: specs[-1].model_dump_json().encode(),
        lambda data: specs.append(DataSpec.model_validate_json(data)),
    )
    return specs[-1]


def catch_up(group: Group, gate: Gate, notes: Notes, replica: Replica, continues: bool) -> bool:
    """Bring every member to one state. True if all had it already, and had begun on it.

    A new run is one member's state, since seeds draw differently on other hardware. That is the
    first whose model `continues` an earlier run's, or else the first of all.
    """
    flat, ahead = replica.learner.flat, furthest(notes)
    own = flat.layout_digest, flat.frozen.digest(), continues
    models = all_gather(group, "model", own, tuple[str, str, bool])
    heirs = [peer for peer, model in models.items() if model[2]]
    first = (ahead or heirs or group.members)[0]
    if flat.layout_digest != models[first][0]:
        raise InputError(f"its model's shapes differ from those of {first}")
    rounded: set[str] = set()
    if len({model[:2] for model in models.values()}) > 1:
        lacking = [peer for peer in notes if heirs and peer not in heirs and not notes[peer].run]
        rounded = _compare_frozen(group, flat.frozen.outlines(), ahead, heirs, lacking)
    if not ahead and first == group.me:
        _name_run(group, replica, token_hex(8))
    if len(holders := ahead or [first]) == len(notes):
        return all(note.begun for note in notes.values())
    received: list[bytes] = []
    refused = False
    # A private run sends whole vectors anyway, and tells no digest of a member's own weights.
    known = None if ahead or gate.private else Differences.among(gate, replica)

    def take(data: bytes) -> None:
        nonlocal refused
        received.append(data)
        try:
            record = Record.unpack(data)
            replica.restore(known.filled(record) if known else record, own=False)
        except OtherCode:
            refused = True

    def pack() -> bytes:
        if received:
            return received.pop()
        record = replica.record(own=False, frozen=rounded)
        return (known.thinned(record) if known else record).pack()

    gate.broadcast(Fact.STATE, holders, pack, take)
    verdicts = all_gather(group, "code", refused, bool)
    if odd := [peer for peer, differs in verdicts.items() if differs]:
        if not ahead:
            # So that no folder belongs to a run that never began.
            _name_run(group, replica, "")
        _refuse(
            group,
            odd if ahead else group.members,
            f"the model's code differs: with the same weights and input, it gives other outputs "
            f"at {', '.join(odd)} than at {', '.join(p for p in verdicts if p not in odd)}",
        )
    return False


def _compare_frozen(
    group: Group, own: Outlines, ahead: list[str], heirs: list[str], lacking: list[str]
) -> set[str]:
    """Refuse other frozen weights, and return the names of those to be sent.

    Those differ only by rounding, or are an earlier run's that the peers `lacking` do not hold.
    """
    peers = all_gather(group, "frozen", own, Outlines)
    kinds = Counter(repr(outlines) for outlines in peers.values())
    usual = (ahead or heirs or [max(peers, key=lambda peer: kinds[repr(peers[peer])])])[0]
    rounded, odd = set(), {}
    for name, (built, norm, signed) in peers[usual].items():
        for peer, outlines in peers.items():
            theirs = outlines.get(name, (built, norm, signed))
            apart = max(abs(theirs[1] - norm), abs(theirs[2] - signed)) > ROUNDING * norm
            if apart and peer not in lacking:
                odd[peer] = name
            elif apart or theirs[0] != built:
                rounded.add(name)
    if odd:
        _refuse(
            group,
            list(odd) if ahead else group.members,
            f"the frozen weights at {', '.join(odd)} differ from those at {usual}, such as "
            f"'{next(iter(odd.values()))}'; they are not sent, so every peer must load the same "
            "file, or build them from the same seed with the same release of PyTorch",
        )
    return rounded


def _refuse(group: Group, leaving: list[str], cause: str) -> None:
    """A run that has begun goes on without the odd peers. One that has not does not begin."""
    # Nobody leaves before all know why.
    with suppress(Regroup):
        all_gather(group, "refused", True, bool)
    if group.me in leaving:
        raise InputError(cause)
    log.warning(cause, extra={"peer": group.me})


def _name_run(group: Group, replica: Replica, name: str) -> None:
    replica.commit(group.view, lambda s: replace(s, ledger=replace(s.ledger, run=name)))
