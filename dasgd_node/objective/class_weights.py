"""`training.class_weights` as numbers, which are the same at every peer."""

from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from dasgd_node.data.batches import in_chunks
from dasgd_node.data.problems import TooLittle
from dasgd_node.data.source import LocalData
from dasgd_node.data.spec import DataSpec
from dasgd_node.data.words import Categorical, vocabulary
from dasgd_node.errors import InputError
from dasgd_node.objective.losses import Labels
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.fields import suggestion
from dasgd_node.topology.settings import Training

# For each label, or for the one target, how often each class comes.
Counts = list[dict[NonNegativeInt, PositiveFloat]]


def agree_on_weights(
    spec: DataSpec, data: LocalData, training: Training, gate: Gate
) -> list[list[float]]:
    """A weight for each class, or for each label's no and yes. Classes past the end weigh 1."""
    if not (wanted := training.class_weights):
        return []
    if spec.loss == "mse":
        raise InputError(
            "training.class_weights is for classes, and the target is taken for a quantity; "
            "drop the key, or set `task: classification`"
        )
    if spec.loss not in ("cross_entropy", "bce"):
        raise InputError(
            "training.class_weights is for the built-in losses; set `loss: cross_entropy` or "
            "`loss: bce`, or drop the key and put the weights in your own loss"
        )
    sites = gate.share(Fact.CLASSES, _counts(spec, data, Labels(training.ignore_index)), Counts)
    if len({len(counts) for counts in sites.values()}) > 1:
        raise InputError("training.class_weights needs the same number of labels at all peers")
    totals = [
        sum(map(Counter, parts), Counter[int]()) for parts in zip(*sites.values(), strict=True)
    ]
    if not isinstance(wanted, Mapping):
        return list(map(_balanced, totals))
    if len(totals) > 1:
        names = spec.preprocessing.get("targets") or list(map(str, range(len(totals))))
        return [[1.0, weight] for weight in _by_name(wanted, names)]
    numbered = list(map(str, range(max([1, *totals[0]]) + 1)))
    return [_by_name(wanted, spec.preprocessing.get("classes") or numbered)]


def _balanced(counts: Mapping[int, float]) -> list[float]:
    """Every class that has rows weighs as much as any other, and the mean row weighs 1."""
    each = sum(counts.values()) / max(len(counts), 1)
    return [each / counts[c] if c in counts else 1.0 for c in range(max([1, *counts]) + 1)]


def _by_name(wanted: Mapping[str, float], names: list[str]) -> list[float]:
    match_case = len(vocabulary(names, False)) < len(names)
    places = Categorical.of(pa.array(list(wanted))).places_in(names, match_case).tolist()
    weights: dict[int, float] = {}
    for (name, weight), place in zip(wanted.items(), places, strict=True):
        if place < 0:
            mend = suggestion(name, names)
            raise TooLittle(f"training.class_weights: there is no class '{name}'; {mend:.300}")
        if weights.setdefault(place, weight) != weight:
            raise InputError(f"training.class_weights gives '{names[place]}' two weights; keep one")
    return [weights.get(place, 1.0) for place in range(len(names))]


def _counts(spec: DataSpec, data: LocalData, labels: Labels) -> Counts:
    counts: list[Counter[int]] = []
    for target in _targets(data):
        found = _counted(target.cpu(), spec.loss, labels)
        counts = counts or [Counter() for _ in found]
        for total, part in zip(counts, found, strict=True):
            total.update(part)
    return [dict(+total) for total in counts]


def _counted(target: Tensor, loss: str, labels: Labels) -> list[dict[int, float]]:
    if loss == "bce":
        columns = target.double().reshape(-1, target.shape[1] if target.ndim == 2 else 1)
        return [{0: len(columns) - yes, 1: yes} for yes in columns.sum(0).tolist()]
    if target.is_floating_point() and target.ndim == 2 and target.shape[1] > 1:
        return [dict(enumerate(target.double().sum(0).tolist()))]
    target = labels(target).long()
    classes, counts = target[target >= 0].unique(return_counts=True)
    return [dict(zip(classes.tolist(), counts.tolist(), strict=True))]


def _targets(data: LocalData) -> Iterator[Tensor]:
    """A Dataset shows its targets only with its inputs, so it is read through."""
    if data.targets is not None:
        return iter([data.targets])
    return (batch.target for batch in in_chunks(data.train, np.arange(len(data.train)), 256))
