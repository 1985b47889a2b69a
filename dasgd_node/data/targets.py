"""What is to be predicted: whether it is a class or a quantity, and which classes there are."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel
from torch import Tensor

from dasgd_node.data.people import People, array_keys
from dasgd_node.data.words import Categorical, vocabulary
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.data import TaskKind

MAX_CLASSES = 25_000
# Whole numbers with more different values than this are taken for a quantity.
FEW_VALUES = 20
QUANTILES = 10


@dataclass(frozen=True)
class Target:
    """One file's targets as text, as numbers, or both. `codes` says that numbers name classes."""

    where: str
    text: pa.Array | None
    numbers: np.ndarray | None
    codes: bool = False

    def __len__(self) -> int:
        return len(self.text if self.numbers is None else self.numbers)  # type: ignore[arg-type]

    @cached_property
    def labels(self) -> Categorical:
        if self.text is None:
            raise InputError(f"{self.where} has several values a sample, so it holds no classes")
        return Categorical.of(self.text)

    def columns(self) -> list[np.ndarray]:
        """The keys by which rows' targets are compared."""
        return [self.labels.keys(True)] if self.numbers is None else array_keys(self.numbers)

    def encoded(self, classes: Sequence[str] | None, match_case: bool | None) -> Tensor:
        if classes is None:
            if self.numbers is None:
                raise InputError(f"{self.where} holds words, but the run predicts a number")
            return torch.tensor(self.numbers, dtype=torch.float64)
        places = self.labels.places_in(classes, match_case)
        if (places < 0).any():
            label = self.labels.spellings[self.labels.codes[places.argmin()]]
            raise InputError(f"{self.where} has the class '{label}', which the run began without")
        return torch.from_numpy(places)


class TargetKind(BaseModel):
    """What a peer tells of its targets before any label is sent."""

    words: bool
    whole: bool
    codes: bool
    different: int
    # Each person counts once for each value that they have.
    holders: int


def strata(encoded: Tensor) -> np.ndarray:
    """The groups that an uneven partition deals out: classes, or tenths of a quantity."""
    values = encoded.reshape(len(encoded), -1)[:, 0].numpy()
    if not encoded.is_floating_point():
        return values
    return values.argsort(kind="stable").argsort() * QUANTILES // len(values)


def agree_on_classes(
    gate: Gate,
    targets: Sequence[tuple[Target, People]],
    task: TaskKind | None,
    match_case: bool | None,
) -> list[str] | None:
    """The network's classes, or None for regression. The first of `targets` is trained on."""
    kinds = gate.share(Fact.TARGETS, _kind(*targets[0]), TargetKind)
    worded = [peer for peer, kind in kinds.items() if kind.words]
    if task is None and 0 < len(worded) < len(kinds):
        other = next(peer for peer in kinds if peer not in worded)
        raise InputError(
            f"the target holds words at {worded[0]} and numbers at {other}; spell it alike, "
            "or set `task: classification` if these are different classes"
        )
    if (task or _likely_task(list(kinds.values()))) == "regression":
        return None
    own = [label for pair in targets for label in _labels(*pair, match_case, task)]
    shared = gate.share(Fact.CLASSES, own, list[str]).values()
    classes = vocabulary((label for labels in shared for label in labels), match_case)
    if len(classes) < 2:
        raise InputError(f"all peers together have one class, '{classes[0]}'; two are needed")
    return classes


def _kind(target: Target, people: People) -> TargetKind:
    numbers = target.numbers
    whole = numbers is not None and numbers.ndim == 1 and bool((numbers % 1 == 0).all())
    values, codes = np.unique(np.asarray(numbers), return_inverse=True) if whole else ((), None)
    return TargetKind(
        words=numbers is None,
        whole=whole,
        codes=target.codes,
        different=len(values),
        holders=0 if codes is None else int(people.count_by(codes, len(values)).sum()),
    )


def _likely_task(kinds: list[TargetKind]) -> TaskKind:
    if any(kind.words for kind in kinds):
        return "classification"
    most = max(kind.different for kind in kinds)
    repeat = 2 * sum(o.different for o in kinds) <= sum(o.holders for o in kinds)
    few = most <= FEW_VALUES or all(kind.codes for kind in kinds)
    whole = all(kind.whole for kind in kinds)
    return "classification" if whole and few and repeat else "regression"


def _labels(
    target: Target, people: People, match_case: bool | None, task: TaskKind | None
) -> list[str]:
    different = len(target.labels.spellings)
    if different > MAX_CLASSES:
        raise InputError(f"{target.where} has {different:,} classes; the limit is {MAX_CLASSES:,}")
    holders = target.labels.holders(people).sum()
    if task is None and different > FEW_VALUES and 2 * different > holders:
        raise InputError(
            f"{target.where} has {different:,} different values for {len(people):,} people, like "
            "an identifier or free text, so they are not sent as classes. If they are classes, "
            "set `task: classification`"
        )
    return sorted(target.labels.merged(match_case, target.where).spellings)
