"""What a model would score that ignores its input: the classes' shares, or the targets' mean."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from dasgd_node.data.batches import Batch
from dasgd_node.data.spec import DataSpec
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
        if spec.scored_as in ("mse", "bce"):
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
            shares = [part / count for part in self.classes.values()]
            return Guess.of_classes(_entropy(shares), max(shares), count)
        if not any(self.variances):
            return None
        width = len(self.means)
        if spec.loss == "mse":
            return Guess.of_quantity(sum(self.variances) / width, self.rows)
        loss = sum(_entropy([share, 1 - share]) for share in self.means) / width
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


def _entropy(shares: Iterable[float]) -> float:
    return -sum(share * math.log(share) for share in shares if share > 0)
