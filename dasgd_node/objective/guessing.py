"""What a model would score that ignores its input: the classes' shares, or the targets' mean."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from dasgd_node.data.batches import Batch
from dasgd_node.data.card import COX
from dasgd_node.data.spec import DataSpec
from dasgd_node.objective.cox import EQUAL_RISKS
from dasgd_node.objective.losses import Labels

# A target with more values than this is guessed by one mean for all of them.
MOST_COLUMNS = 1024
# What luck may gain: this many standard errors of an accuracy, or in log-likelihood over all
# samples, which is about as rare.
LUCKY_ERRORS = 2.0
LUCKY_LIKELIHOOD = 2.0
# Bounds on that gain as a share of the loss: for rounding, and for a handful of samples.
LUCKY_SHARES = (1e-3, 0.5)


@dataclass(frozen=True)
class Guess:
    """The best constant answer's scores, and by how much a model must beat each."""

    loss: float
    loss_margin: float
    accuracy: float | None = None
    accuracy_margin: float = 0

    @classmethod
    def of_classes(cls, loss: float, accuracy: float, count: float) -> "Guess":
        error = math.sqrt(accuracy * (1 - accuracy) / count)
        return cls(loss, _margin(loss, LUCKY_LIKELIHOOD / count), accuracy, LUCKY_ERRORS * error)

    @classmethod
    def of_quantity(cls, variance: float, count: float) -> "Guess":
        return cls(variance, _margin(variance, 2 * LUCKY_LIKELIHOOD * variance / count))


def _margin(loss: float, lucky: float) -> float:
    least, most = LUCKY_SHARES
    return min(max(lucky, least * loss), most * loss)


class TargetCounts(BaseModel):
    """Some members' test targets: how often each class comes, or else each column's moments."""

    model_config = ConfigDict(allow_inf_nan=False)

    classes: dict[int, PositiveInt] = {}
    rows: NonNegativeInt = 0
    means: list[float] = []
    variances: list[NonNegativeFloat] = []
    # Whether all targets were of a form that can be guessed.
    whole: bool = True

    @classmethod
    def of(cls, target: object, spec: DataSpec, read: Labels | None) -> "TargetCounts":
        if not isinstance(target, Tensor) or not target.numel() or not target.isfinite().all():
            return cls(whole=False)
        if spec.scored_as in ("mse", "bce", COX):
            narrow = target.ndim == 2 and target.shape[1] <= MOST_COLUMNS
            columns = (target if narrow else target.reshape(-1, 1)).cpu().double()
            variances, means = torch.var_mean(columns, 0, correction=0)
            if not variances.isfinite().all():
                return cls(whole=False)
            return cls(rows=len(columns), means=means.tolist(), variances=variances.tolist())
        soft = target.is_floating_point() and (target.numel() > len(target) or target.frac().any())
        if spec.scored_as != "cross_entropy" or soft:
            return cls(whole=False)
        target = read(target) if read else target
        labels, counts = target[target >= 0].long().unique(return_counts=True)
        return cls(classes=dict(zip(labels.tolist(), counts.tolist(), strict=True)))

    def merged(self, other: "TargetCounts") -> "TargetCounts":
        alike = len(self.means) == len(other.means) or not (self.rows and other.rows)
        if not (self.whole and other.whole and alike):
            return TargetCounts(whole=False)
        if not (self.rows and other.rows):
            classes = dict(Counter(self.classes) + Counter(other.classes))
            return (self if self.rows else other).model_copy(update={"classes": classes})
        rows = self.rows + other.rows
        a, b = self.rows / rows, other.rows / rows
        columns = list(zip(self.means, other.means, self.variances, other.variances, strict=True))
        return TargetCounts(
            rows=rows,
            means=[a * m + b * n for m, n, _, _ in columns],
            variances=[a * v + b * w + a * b * (m - n) * (m - n) for m, n, v, w in columns],
        )

    def guess(self, spec: DataSpec) -> Guess | None:
        """None where the targets do not differ, so that no model could do better."""
        if len(self.classes) > 1:
            count = sum(self.classes.values())
            shares = {label: part / count for label, part in self.classes.items()}
            loss = _entropy(shares, spec.class_weights[0] if spec.class_weights else [])
            return Guess.of_classes(loss, max(shares.values()), count)
        if not any(self.variances):
            return None
        width = len(self.means)
        if spec.loss == COX:
            any_event = self.means[1] > 0
            return Guess(EQUAL_RISKS, LUCKY_LIKELIHOOD / self.rows) if any_event else None
        if spec.loss == "mse":
            pairs = zip(self.variances, spec.target_scales or [1.0] * width, strict=True)
            return Guess.of_quantity(sum(v / (s * s) for v, s in pairs) / width, self.rows)
        labels = zip(self.means, itertools.cycle(spec.class_weights or [[]]))
        loss = sum(_entropy({0: 1 - share, 1: share}, weights) for share, weights in labels) / width
        accuracy = sum(min(max(share, 1 - share), 1) for share in self.means) / width
        return Guess.of_classes(loss, accuracy, self.rows * width)


class TargetCounter:
    """Adds the targets of the batches that pass through it to `counts`."""

    def __init__(self, spec: DataSpec, labels: Labels | None) -> None:
        self._spec, self._labels, self.counts = spec, labels, TargetCounts()

    def passing(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        for batch in batches:
            counts = TargetCounts.of(batch.target, self._spec, self._labels)
            self.counts = self.counts.merged(counts)
            yield batch


def _entropy(shares: Mapping[int, float], weights: list[float]) -> float:
    """The loss of the best constant answer. Classes past the end of `weights` weigh 1."""
    masses = [share * (weights[c] if c < len(weights) else 1) for c, share in shares.items()]
    whole = sum(masses)
    return -sum(mass * math.log(mass / whole) for mass in masses if mass > 0)
