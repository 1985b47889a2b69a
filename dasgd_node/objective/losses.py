"""Losses, the scores that are reported beside them, and the scale of a regression's target."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_flatten, tree_unflatten

from dasgd_node.data.card import COX, RECONSTRUCTION
from dasgd_node.data.factories import load_function
from dasgd_node.data.spec import OWN_LOSSES
from dasgd_node.errors import InputError
from dasgd_node.objective.cox import cox_loss

Measure = Callable[[Any, Any], Any]
Metrics = str | Measure | Mapping[str, str | Measure] | None

# PyTorch's mark for a label that does not count.
IGNORED = -100
# Where a dict holds the answer. torchvision's segmentation models use the first.
OUTPUT_KEYS = ("out", "logits", "output")
# A user's metric sees up to this many values of outputs and targets at once.
MOST_GATHERED = 2**25


@dataclass(frozen=True)
class Labels:
    """Class labels as the output answers them: `shifted` by one position, and less `ignore`."""

    ignore: int | None = None
    shifted: bool = False

    def __call__(self, target: Tensor) -> Tensor:
        if self.ignore is not None:
            target = target if target.is_floating_point() else target.long()
            target = target.masked_fill(target == self.ignore, IGNORED)
        return functional.pad(target[..., 1:], (0, 1), value=IGNORED) if self.shifted else target

    def count(self, target: Any) -> int | None:
        """How many labels count, if the target is made of labels."""
        if not isinstance(target, Tensor) or target.is_floating_point():
            return None
        return int((self(target) >= 0).sum())


def answer_in(output: Any) -> Tensor:
    """The tensor that a built-in loss reads, at 32 bits or more."""
    if not isinstance(output, Tensor):
        keys = list(output) if isinstance(output, Mapping) else []
        found = keys if len(keys) == 1 else [key for key in OUTPUT_KEYS if key in keys]
        if not found:
            raise InputError(
                f"the model returns a {type(output).__name__}, and a built-in loss needs a tensor "
                f"or a dict with one of {OUTPUT_KEYS}; give a `loss` or a `step` of your own"
            )
        output = output[found[0]]
    return output.float() if output.itemsize < 4 else output


def _like(output: Tensor, target: Tensor) -> Tensor:
    """The target in the output's shape. Broadcasting (N,) against (N, 1) is never meant."""
    if output.numel() != target.numel():
        raise ValueError(f"the output is {tuple(output.shape)}, the target {tuple(target.shape)}")
    return target.reshape(output.shape).to(output.dtype)


def _classes_second(output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Take sequence outputs as (N, classes, T) or (N, T, classes), and labels of any type."""
    output = answer_in(output)
    if output.shape == target.shape and target.is_floating_point():
        return output, target
    if target.ndim == output.ndim:
        target = target.squeeze(1)
    if output.ndim > 2 and output.shape[2:] != target.shape[1:]:
        output = output.movedim(-1, 1)
    return output, target.long()


def cross_entropy(output: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """A mean over labels also with `weights`, so that batches and peers average to the whole."""
    output, target = _classes_second(output, target)
    if weights is not None:
        weights = functional.pad(weights[0], (0, output.shape[1] - weights.shape[1]), value=1)
    if target.is_floating_point():
        return functional.cross_entropy(output, target, weights)
    # PyTorch's own mean is NaN for a batch whose labels are all the ignored -100.
    counted = (target >= 0).sum().clamp_min(1)
    return functional.cross_entropy(output, target, weights, reduction="sum") / counted


def mse(output: Tensor, target: Tensor, scales: Tensor | float | None = None) -> Tensor:
    """With `scales`, each target's error is measured in its own."""
    output = answer_in(output)
    if scales is None:
        return functional.mse_loss(output, _like(output, target))
    return ((output - _like(output, target)) / scales).square().mean()


def bce(output: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """`weights` has those of no and of yes, for all labels or for each."""
    output = answer_in(output)
    target = _like(output, target)
    if weights is None:
        return functional.binary_cross_entropy_with_logits(output, target)
    no, yes = weights.T
    return functional.binary_cross_entropy_with_logits(output, target, no, pos_weight=yes / no)


def cox(output: Tensor, target: Tensor) -> Tensor:
    return cox_loss(answer_in(output), target)


def class_accuracy(output: Tensor, target: Tensor) -> Tensor:
    output, target = _classes_second(output, target)
    labels = target.argmax(1) if target.is_floating_point() else target
    return (output.argmax(1) == labels).sum() / (labels >= 0).sum().clamp_min(1)


def sign_accuracy(output: Tensor, target: Tensor) -> Tensor:
    output = answer_in(output)
    return ((output > 0) == (_like(output, target) > 0.5)).float().mean()


_BUILT_IN: dict[str, dict[str, Measure]] = {
    "cross_entropy": {"loss": cross_entropy, "accuracy": class_accuracy},
    "bce": {"loss": bce, "accuracy": sign_accuracy},
    "mse": {"loss": mse},
    COX: {"loss": cox},
    RECONSTRUCTION: {"loss": mse},
}


def reading_labels(
    scores: Mapping[str, Measure], labels: Labels, classes_last: bool
) -> dict[str, Measure]:
    """Fit the built-in scores to `labels`. Shapes cannot tell `classes_last` if T = classes."""

    def fitted(measure: Measure) -> Measure:
        def measured(output: Tensor, target: Tensor) -> Any:
            if classes_last:
                target = target.movedim(-1, 1) if target.shape == output.shape else target
                output = output.movedim(-1, 1)
            return measure(output, labels(target))

        return measured

    built_in = _BUILT_IN["cross_entropy"].values()
    return {
        name: fitted(f) if getattr(f, "func", f) in built_in else f for name, f in scores.items()
    }


def measures(
    loss: str | Measure, metric: Metrics, folder: Path, scored_as: str = ""
) -> dict[str, Measure]:
    """The scores by name, each of which maps (output, target) to a mean over the batch.

    `loss` is among them unless a step computes it. Its accuracy is then that of `scored_as`.
    """

    def resolved(given: str | Measure) -> Measure:
        return load_function(given, folder) if isinstance(given, str) else given

    if loss in OWN_LOSSES:
        found = {name: f for name, f in _BUILT_IN.get(scored_as, {}).items() if name != "loss"}
    elif isinstance(loss, str) and loss in _BUILT_IN:
        found = dict(_BUILT_IN[loss])
    else:
        found = {"loss": resolved(loss)}
    named = metric if isinstance(metric, Mapping) else {} if metric is None else {"metric": metric}
    if taken := sorted(named.keys() & {"loss", *found}):
        raise InputError(f"the run reports '{taken[0]}' itself; give that metric another name")
    return found | {name: resolved(given) for name, given in named.items()}


class Gathered:
    """Gives a user's metrics all rows at once, since such as AUROC are no means over batches.

    It owns the batches that it has not yet scored. Those that cannot be joined, or that pass
    MOST_GATHERED, are scored apart and averaged.
    """

    def __init__(self, metrics: Mapping[str, Measure]) -> None:
        self._metrics = metrics
        self._held: list[list[Tensor]] = []
        self._layout: Any = None
        self._count = self._values = 0
        self._found: dict[str, list[tuple[int, float]]] = {name: [] for name in metrics}

    def add(self, output: Any, target: Any, rows: int, count: int) -> None:
        if not self._metrics:
            return
        leaves, tree = tree_flatten((output, target))
        if not all(isinstance(leaf, Tensor) and leaf.shape[:1] == (rows,) for leaf in leaves):
            self._score(output, target, count)
            return
        layout, values = (tree, [t.shape[1:] for t in leaves]), sum(t.numel() for t in leaves)
        if layout != self._layout or self._values + values > MOST_GATHERED:
            self._score_held()
        self._held.append([leaf.clone() for leaf in leaves])
        self._layout, self._count, self._values = layout, self._count + count, self._values + values

    def means(self) -> dict[str, float]:
        """Without the metrics that these rows do not define."""
        self._score_held()
        return {
            name: sum(count * value for count, value in found) / sum(count for count, _ in found)
            for name, found in self._found.items()
            if found
        }

    def _score_held(self) -> None:
        if self._held:
            leaves = [torch.cat(parts) for parts in zip(*self._held, strict=True)]
            output, target = tree_unflatten(leaves, self._layout[0])
            self._score(output, target, self._count)
        self._held, self._count, self._values = [], 0, 0

    def _score(self, output: Any, target: Any, count: int) -> None:
        one_class = isinstance(target, Tensor) and bool((target == target.flatten()[:1]).all())
        for name, metric in self._metrics.items():
            # Libraries raise, or warn and give NaN, where one class leaves a metric undefined.
            with suppress(*[ValueError, ZeroDivisionError] * one_class):
                if math.isfinite(value := float(metric(output, target))):
                    self._found[name].append((count, value))


def users_metrics(scores: Mapping[str, Measure], scored_as: str) -> list[str]:
    return [name for name in scores if name not in ("loss", *_BUILT_IN.get(scored_as, ()))]


def is_distance(loss: Measure, target: Tensor) -> bool:
    """Whether a loss is least where a lone output equals the target, tried on made-up values."""
    targets = torch.full((4, *target.shape[1:]), 2.0)
    for shape in ((4, 1), (4,)):
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            below, at, above = (float(loss(torch.full(shape, v), targets)) for v in (1.9, 2.0, 2.1))
            return min(below, above) - at > 1e-5 * abs(at)
    return False


@dataclass(frozen=True)
class Rescaling:
    """Regression targets at unit scale while training, and in their own units in the saved model.

    The model's output stands for `mean + scale * output`. `layer` is the one that gives it.
    """

    layer: nn.Linear
    mean: Tensor
    # One for all outputs, or one for each.
    scale: Tensor | float

    @classmethod
    def fitting(
        cls, layer: nn.Linear | None, mean: list[float], scale: float
    ) -> "Rescaling | None":
        """A rescaling that can be folded into `layer`, if there is one."""
        if (
            layer is None
            or not mean
            or len(mean) % layer.out_features
            or not layer.weight.requires_grad
        ):
            return None
        # A layer that answers at every step of a sequence has one scale for all steps.
        steps = torch.tensor(mean, dtype=torch.float64).view(-1, layer.out_features)
        scale = math.sqrt(scale**2 + steps.var(0, correction=0).mean())
        centre = steps.mean(0).to(layer.weight)
        if layer.bias is None or not layer.bias.requires_grad:
            return cls(layer, centre * 0, float((centre.square().mean() + scale**2).sqrt()))
        return cls(layer, centre, scale)

    @classmethod
    def by_output(
        cls, layer: nn.Linear | None, means: list[float], scales: Tensor
    ) -> "Rescaling | None":
        if layer is None or layer.out_features != len(means) or not layer.weight.requires_grad:
            return None
        centre = scales.new_tensor(means)
        if layer.bias is None or not layer.bias.requires_grad:
            return cls(layer, centre * 0, centre.hypot(scales))
        return cls(layer, centre, scales)

    def restored(self, output: Tensor) -> Tensor:
        return output * self.scale + self.mean

    def folded(self) -> dict[Tensor, Tensor]:
        """The layer's parameters as they must be for it to give the target's own units."""
        weight, bias = self.layer.weight, self.layer.bias
        scaled = {weight: (weight.T * self.scale).T}
        return scaled | ({} if bias is None else {bias: self.restored(bias)})

    @torch.no_grad()
    def unfold(self) -> None:
        """Rewrite a layer that already gives the target's own units."""
        self.layer.weight.T.div_(self.scale)
        if self.layer.bias is not None:
            self.layer.bias.sub_(self.mean).div_(self.scale)
