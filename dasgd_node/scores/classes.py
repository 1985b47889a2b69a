"""Counts and scores where each row has one of several classes, or any of several labels."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import CountArray, Message, added, require_shape
from dasgd_node.scores.estimates import Estimates, averaged, defined, proportion
from dasgd_node.scores.ranking import RANKING_SCORES, Ranking
from dasgd_node.scores.scorecard import (
    CURVE_POINTS,
    MOST_CONFUSED,
    MOST_CURVES,
    MOST_PARTS,
    Part,
    Rows,
    Scorecard,
    named,
)


class ClassCounts(Message):
    """Each class or label against the rest. They may be of no rows at all."""

    task: Literal["classes", "labels"]
    rows: Rows
    # For each class: the rows that have it, that were given it, and both.
    tallies: CountArray
    confusion: CountArray | None = None
    rankings: list[Ranking] = Field(default=[], max_length=MOST_CURVES)

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        require_shape(self.tallies, 3, count := min(self.tallies.size // 3, MOST_PARTS) or 1)
        if self.confusion is not None:
            require_shape(self.confusion, count, count)
        if len(self.rankings) not in (0, count):
            raise ValueError("has curves that do not fit its classes")
        return self

    @classmethod
    def of(cls, labels: ArrayLike, probabilities: ArrayLike) -> "ClassCounts":
        """`labels` are class numbers, and `probabilities` has a column for each class."""
        labels, chances = np.asarray(labels, np.intp), _probabilities(probabilities)
        count = chances.shape[1]
        if labels.shape != chances.shape[:1] or ((labels < 0) | (labels >= count)).any():
            raise ValueError(f"each row needs one label from 0 to {count - 1}")
        answers, confusion = chances.argmax(1), None
        if count <= MOST_CONFUSED:
            confusion = np.bincount(labels * count + answers, None, count**2).reshape(count, count)
        tallied = labels, answers, labels[labels == answers]
        ranked = range(count if count <= MOST_CURVES else 0)
        return cls(
            task="classes",
            rows=len(labels),
            tallies=np.array([np.bincount(part, None, count) for part in tallied]),
            confusion=confusion,
            rankings=[Ranking.of(labels == place, chances[:, place]) for place in ranked],
        )

    @classmethod
    def of_labels(cls, labels: ArrayLike, probabilities: ArrayLike) -> "ClassCounts":
        """Both have a column for each label. A label is given where its probability is over 0.5."""
        has, chances = np.asarray(labels) > 0.5, _probabilities(probabilities)
        require_shape(has, *chances.shape)
        given, count = chances > 0.5, chances.shape[1]
        ranked = range(count if count <= MOST_CURVES else 0)
        return cls(
            task="labels",
            rows=len(has),
            tallies=np.array([part.sum(0) for part in (has, given, has & given)]),
            rankings=[Ranking.of(has[:, place], chances[:, place]) for place in ranked],
        )

    @classmethod
    def of_confusion(cls, confusion: np.ndarray, rankings: list[Ranking]) -> "ClassCounts":
        return cls(
            task="classes",
            rows=round(confusion.sum()),
            tallies=np.array([confusion.sum(1), confusion.sum(0), confusion.diagonal()]),
            confusion=confusion,
            rankings=rankings,
        )

    def merged(self, other: "ClassCounts") -> "ClassCounts":
        if self.task != other.task:
            raise ValueError("has counts of another task")
        confusion = None
        if self.confusion is not None and other.confusion is not None:
            confusion = added(self.confusion, other.confusion)
        return ClassCounts(
            task=self.task,
            rows=self.rows + other.rows,
            tallies=added(self.tallies, other.tallies),
            confusion=confusion,
            rankings=[a.merged(b) for a, b in zip(self.rankings, other.rankings, strict=True)],
        )

    def scorecard(self, names: list[str] | None = None, curves: bool = True) -> Scorecard:
        """Of two classes the second is the positive one. More are averaged with equal weights."""
        count, parts, notes = self.tallies.shape[1], [], []
        points = CURVE_POINTS if count <= 2 else CURVE_POINTS // 4
        for place, name in enumerate(named(names, count)):
            actual, given, right = self.tallies[:, place].tolist()
            scores = defined(
                {"recall": proportion(right, actual), "precision": proportion(right, given)}
            )
            ranking = self.rankings[place] if self.rankings else None
            parts.append(
                Part(
                    name=name,
                    samples=round(actual),
                    scores=scores | (ranking.scores() if ranking else {}),
                    curves=ranking.curves(points) if ranking and curves else None,
                )
            )
        if count > MOST_CURVES:
            notes.append(f"AUROC and the curves are left out past {MOST_CURVES} {self.task}.")
        leading = parts[1:] if (self.task, count) == ("classes", 2) else parts
        confusion = None if self.confusion is None else self.confusion.round().astype(int).tolist()
        return Scorecard(
            task=self.task,
            samples=self.rows,
            scores=self._accuracies(parts) | averaged((p.scores for p in leading), RANKING_SCORES),
            parts=parts,
            confusion=confusion,
            notes=notes,
        )

    def _accuracies(self, parts: list[Part]) -> Estimates:
        actual, given, right = self.tallies
        if self.task == "labels":
            # A row's labels are not independent, so it counts as one trial.
            correct = max((self.rows - actual - given + 2 * right).mean(), 0)
            guessed, rows = np.maximum(actual, self.rows - actual).mean(), self.rows
            balanced = {}
        else:
            correct, guessed, rows = right.sum(), actual.max(), actual.sum()
            balanced = averaged((part.scores for part in parts), ["recall"])
        return defined(
            {
                "accuracy": proportion(correct, rows),
                "baseline_accuracy": proportion(guessed, rows),
                "balanced_accuracy": balanced.get("recall"),
            }
        )


def _probabilities(given: ArrayLike) -> np.ndarray:
    chances = np.asarray(given, np.float64)
    if chances.ndim != 2 or not 0 < chances.shape[1] <= MOST_PARTS:
        raise ValueError(f"probabilities need rows of 1 to {MOST_PARTS} columns")
    if chances.size and not 0 <= chances.min() <= chances.max() <= 1:
        raise ValueError("probabilities must lie between 0 and 1")
    return chances
