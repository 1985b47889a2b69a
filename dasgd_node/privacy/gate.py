"""The one way by which a fact about a device's data reaches another device."""

from collections.abc import Callable, Collection, Sequence
from enum import Enum
from typing import Any, TypeVar

from torch import Tensor

from dasgd_node.collectives.gossip import gossip
from dasgd_node.collectives.sum import Bounds, Piece, assign_owners, tree_mean
from dasgd_node.collectives.trees import all_gather, all_reduce, broadcast, conclude
from dasgd_node.topology.rounds import Plan
from dasgd_node.transport.group import Group

Value = TypeVar("Value")
Result = TypeVar("Result")


class Fact(Enum):
    """What a release tells. Its name is the tag on the wire, and docs/privacy.md lists the same."""

    SETTINGS = "the keys of `data`, the loss, and preprocessing from an earlier run or releases"
    SIZES = "the numbers of people, samples, labels a sample and outputs, and the samples' shape"
    DIGESTS = "a SHA-256 digest of each data file"
    TARGETS = "the kind of each target, how many different values it has, and if any is an event"
    CLASSES = "the names of the classes, and with class weights their counts"
    COLUMNS = "the name and kind of each column"
    CATEGORIES = "the common categories of each column, and whether it has gaps"
    MOMENTS = "means and variances of inputs and targets, and of their logarithms"
    GRADIENTS = "gradients, or what local steps made of them, with BatchNorm's moments and drift"
    X = "this peer's weights"
    Y = "this peer's gradient, or its trackers y1 and y2"
    BUFFERS = "BatchNorm's running statistics, and the model's other buffers"
    SCORES = "losses, scores and the counts behind them, a linear model's Hessian, and failed steps"
    TIMINGS = "how long this device's gradients and links take"
    STATE = "the run's state, for a peer that is behind, and the verdict"


class Gate:
    """Collective calls, each naming the fact that it releases. It lasts for one view.

    The code that holds data is handed a gate and cannot import the collectives' calls.
    """

    # Whether facts about people may leave only with noise, as through a `PrivateGate`.
    private = False

    def __init__(self, group: Group) -> None:
        self.me, self.members = group.me, group.members
        self._group = group
        self._owners: dict[tuple[int, ...], list[str]] = {}

    @classmethod
    def alone(cls, me: str) -> "Gate":
        """A gate that leads nowhere."""
        return cls(Group.alone(me))

    def share(self, fact: Fact, value: Value, kind: Any) -> dict[str, Value]:
        """Tell every member this one's value and return all of theirs, validated as `kind`."""
        return all_gather(self._group, self._admit(fact), value, kind)

    def pool(
        self, fact: Fact, value: Value, kind: Any, merge: Callable[[Value, Value], Value]
    ) -> Value:
        """All members' values, merged two at a time."""
        return all_reduce(self._group, self._admit(fact), value, kind, merge)

    def conclude(
        self,
        fact: Fact,
        value: Value,
        kind: Any,
        merge: Callable[[Value, Value], Value],
        work_out: Callable[[Value], Result],
        result_kind: type[Result],
    ) -> Result:
        """Like `pool`, but only what one member works out from the merged value comes back."""
        return conclude(self._group, self._admit(fact), value, kind, merge, work_out, result_kind)

    def broadcast(
        self,
        fact: Fact,
        holders: Collection[str],
        pack: Callable[[], bytes],
        take: Callable[[bytes], None],
    ) -> None:
        broadcast(self._group, self._admit(fact), holders, pack, take)

    def mean(self, fact: Fact, pieces: Sequence[Piece], bounds: Bounds) -> Bounds:
        """Fill each piece's result from the exact mean, and return the next call's bounds."""
        return tree_mean(self._group, self._admit(fact), pieces, bounds)

    def gossip(self, fact: Fact, plan: Plan, vector: Tensor) -> Tensor:
        return gossip(self._group, self._admit(fact), plan, vector)

    def owners(self, sizes: tuple[int, ...]) -> list[str]:
        """The member that owns each of the pieces of a vector."""
        if sizes not in self._owners:
            self._owners[sizes] = assign_owners(sizes, self._group.declared, set(self.members))
        return self._owners[sizes]

    def _admit(self, fact: Fact) -> str:
        """The tag under which a fact may leave as it is."""
        return fact.name.lower()
