"""From a model's outputs to its answers, for `predict`, `evaluate` and the ONNX graph alike."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from dasgd_node.data.card import Card
from dasgd_node.data.words import word_key
from dasgd_node.errors import InputError
from dasgd_node.topology.fields import suggestion

log = logging.getLogger("dasgd")

# The probability from which a class is predicted: the second of two, or the one that is named.
Threshold = float | Mapping[str, float]


class Answers(NamedTuple):
    """For each sample, numbers or a place among the classes, and each class's probability."""

    prediction: Tensor
    probabilities: Tensor | None = None


@dataclass(frozen=True)
class Quantities:
    """The outputs are the answer: in the target's units, or a risk or an anomaly score."""

    def __call__(self, output: Tensor) -> Answers:
        return Answers(output.flatten() if math.prod(output.shape[1:]) == 1 else output)


@dataclass(frozen=True)
class OneClass:
    """The likeliest class. With a `threshold`, the class at `place` wins from there on only."""

    classes: list[str] | list[int]
    threshold: float | None = None
    place: int = 1

    def __call__(self, output: Tensor) -> Answers:
        logits = output.flatten(1) if output.ndim > 1 else output[:, None]
        if logits.shape[1] == 1:
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        # The user's own model may have more outputs than there are classes.
        probabilities = ranks = logits[:, : len(self.classes)].softmax(1)
        if self.threshold is not None:
            named = torch.arange(len(self.classes)) == self.place
            reached = probabilities >= self.threshold
            ranks = torch.where(named, torch.where(reached, 2.0, -1.0), probabilities)
        return Answers(ranks.argmax(1), probabilities)


@dataclass(frozen=True)
class Labels:
    """Each output says whether one label applies, as 0 or 1."""

    classes: list[str] | list[int]
    threshold: float | None = None

    def __call__(self, output: Tensor) -> Answers:
        probabilities = output.sigmoid()
        chosen = output > 0 if self.threshold is None else probabilities >= self.threshold
        return Answers(chosen.long(), probabilities)


# Each must consist of torch operations that ONNX has, at any batch size.
Rule = Quantities | OneClass | Labels


def rule_for(card: Card, output: Tensor, threshold: Threshold | None = None) -> Rule:
    """How to read a run's outputs, of which `output` is a batch."""
    width = math.prod(output.shape[1:])
    # Under the user's own loss, nothing says that a lone output is a logit.
    if card.regression or (width == 1 and card.loss != "bce" and not card.classes):
        if threshold is not None:
            raise InputError("a threshold is for classes, and this model predicts numbers")
        return Quantities()
    if width > 1 and output.ndim > 2:
        raise InputError(
            f"the model's output for a sample has shape {tuple(output.shape[1:])}, which "
            "is no single class; apply the model from dasgd_node.load_model yourself"
        )
    name, least = _named_probability(threshold)
    if width > 1 and card.loss == "bce":
        if name is not None:
            raise InputError("this model has several labels; give one threshold for all of them")
        return Labels(card.targets or list(range(width)), least)
    count = max(width, 2)
    classes = card.classes[:count] if card.classes else list(range(count))
    if least is None:
        return OneClass(classes)
    place = _place_of(name, list(map(str, classes)))
    log.info("'%s' is predicted where its probability is at least %s", classes[place], least)
    return OneClass(classes, least, place)


def _named_probability(threshold: Threshold | None) -> tuple[str | None, float | None]:
    if threshold is None:
        return None, None
    pairs = list(threshold.items()) if isinstance(threshold, Mapping) else [(None, threshold)]
    if len(pairs) != 1:
        raise InputError("give a threshold for one class")
    ((name, least),) = pairs
    if not isinstance(least, Real) or not 0 <= float(least) <= 1:
        raise InputError(f"a threshold is a probability from 0 to 1, not {least!r}")
    return None if name is None else str(name), float(least)


def _place_of(name: str | None, classes: list[str]) -> int:
    if name is None:
        if len(classes) > 2:
            raise InputError(
                f"this model has {len(classes)} classes, so the threshold must name one, as in "
                f"--threshold '{classes[-1]}=0.2' or threshold={{'{classes[-1]}': 0.2}}"
            )
        return 1
    for match_case in (True, False):
        keys = [word_key(known, match_case) for known in classes]
        if (key := word_key(name, match_case)) in keys:
            return keys.index(key)
    raise InputError(f"the model has no class '{name}'; {suggestion(name, classes):.300}")
