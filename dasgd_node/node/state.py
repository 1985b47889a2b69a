"""A node's state in a run, and walks over it that know none of its parts by name."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import cache
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter
from torch import Tensor

from dasgd_node.data.spec import DataSpec
from dasgd_node.node.verdict import Verdict
from dasgd_node.optim.method import Iterate, Memory, own
from dasgd_node.optim.pace import Pace
from dasgd_node.optim.recovery import Recovery
from dasgd_node.optim.stopping import Halt, Progress
from dasgd_node.scores.findings import Findings, Site

Scores = dict[str, float]
Part = TypeVar("Part")
# The key under which JSON names a tensor that is stored beside it.
TENSOR = "$tensor"


@dataclass(frozen=True)
class Ledger:
    """The run's history, which is the same at every peer that is up to date."""

    spec: DataSpec
    run: str = ""
    # Counts the transactions. With the view of the last one, it names a state.
    commits: int = 0
    view: int = 0
    # The peers whose gradients have counted since iteration `since`.
    members: tuple[str, ...] = ()
    since: int = 0
    took_part_before: dict[str, int] = field(default_factory=dict)
    scores: Scores = field(default_factory=dict)
    finished: bool = False
    # The starting model's scores, and how the finished one compares.
    first_scores: Scores | None = None
    verdict: Verdict | None = None
    findings: Findings | None = None
    # The sites on the list of peers when the members last met, unless they are the spec's.
    listed: tuple[str, ...] = ()

    @property
    def sites(self) -> tuple[str, ...]:
        return self.listed or tuple(self.spec.samples)

    def took_part(self, iteration: int) -> dict[str, int]:
        """For each peer, the iterations in which its data counted."""
        return {
            peer: self.took_part_before.get(peer, 0)
            + (iteration - self.since) * (peer in self.members)
            for peer in self.spec.samples
        }


@dataclass(frozen=True)
class State(Generic[Memory]):
    """All that a later iteration depends on, but for the model's buffers.

    Only a transaction replaces it. `ledger`, `progress`, `pace` and `recovery` are the same at
    every member; under a synchronous method, so is all else that is not `own`.
    """

    ledger: Ledger
    progress: Progress
    pace: Pace
    recovery: Recovery
    iterate: Iterate[Memory]
    halt: Halt
    # False until the method has begun at this peer, and again when it has copied a state.
    begun: bool = own(False)
    # Whether this peer met a value that is not finite and has not yet backed off.
    troubled: bool = own(False)
    # Of a finished run: this peer's own scores, and whether a quorum is known to hold it.
    site: Site | None = own()
    confirmed: bool = own(False)

    @property
    def stepsize(self) -> float:
        """What the next iteration takes."""
        return 0.0 if self.halt.at is not None else self.iterate.stepsize * self.progress.share


def without_own(part: Part) -> Part:
    """A state as another peer may have it."""
    if not is_dataclass(part) or isinstance(part, type):
        return part
    changes = {
        f.name: f.default if f.metadata.get("own") else without_own(getattr(part, f.name))
        for f in fields(part)
    }
    return replace(part, **changes)


def tensors_in(part: Any) -> Iterator[Tensor]:
    tensors: dict[str, Tensor] = {}
    to_json(part, "", tensors)
    return iter(tensors.values())


def to_json(part: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """A state as plain data. Its tensors go into `tensors` by their paths, each only once."""
    if isinstance(part, Tensor):
        name = next((name for name, known in tensors.items() if known is part), path)
        tensors[name] = part
        return {TENSOR: name}
    if isinstance(part, BaseModel):
        return part.model_dump(mode="json")
    if is_dataclass(part):
        values = ((f, getattr(part, f.name)) for f in fields(part))
        part = {f.name: v for f, v in values if v is not None or f.default is not None}
    if isinstance(part, Mapping):
        return {key: to_json(value, f"{path}/{key}", tensors) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return [to_json(value, f"{path}/{place}", tensors) for place, value in enumerate(part)]
    return part


def from_json(kind: Any, data: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `to_json`, validated as `kind`. Raises ValueError."""

    def filled(part: Any) -> Any:
        if isinstance(part, dict) and isinstance(part.get(TENSOR), str):
            return tensors.get(part[TENSOR], part)
        if isinstance(part, dict):
            return {key: filled(value) for key, value in part.items()}
        return list(map(filled, part)) if isinstance(part, list) else part

    try:
        return _adapter(kind).validate_python([filled(data)])[0]
    except (ValueError, RecursionError):
        raise ValueError("has a header that cannot be read") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    # A dataclass takes these settings only from a type around it.
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    return TypeAdapter(list[kind], config=config)
