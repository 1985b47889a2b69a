"""A model's outputs for some rows, as the counts from which their scores follow."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from dasgd_node.data.batches import Batch
from dasgd_node.data.card import COX
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import InputError
from dasgd_node.objective.losses import Labels, answer_in
from dasgd_node.scores.classes import ClassCounts
from dasgd_node.scores.quantities import QuantityCounts
from dasgd_node.scores.scorecard import MOST_PARTS
from dasgd_node.scores.survival import SurvivalCounts, SurvivalGrid

Counts = Annotated[ClassCounts | QuantityCounts | SurvivalCounts, Field(discriminator="task")]
Task = Literal["classes", "labels", "quantities", "survival"]
# By `DataSpec.scored_as`. One label is two classes. For survival a target is (time, event), and
# an output is a risk.
TASKS: dict[str, Task] = {
    "cross_entropy": "classes",
    "bce": "labels",
    "mse": "quantities",
    COX: "survival",
}
# Answers are counted whenever this many values have come.
MOST_HELD = 2**22


def task_of(spec: DataSpec) -> Task | None:
    """A user's own loss says what the outputs mean only if it is a distance from the target."""
    return TASKS.get(spec.scored_as, "quantities" if spec.target_mean else None)


def names_of(spec: DataSpec) -> list[str] | None:
    """Of the classes, or of several labels or targets."""
    return spec.preprocessing.get("classes") or spec.preprocessing.get("targets")


def by_row(task: Task, output: Any, batch: Batch) -> tuple[Tensor, Tensor] | None:
    """The targets and the outputs, each with a row a sample. None for sequences, maps and such."""
    try:
        output, target, rows = answer_in(output), batch.target, len(batch.rows)
    except (InputError, AttributeError):
        return None
    if not isinstance(target, Tensor) or max(output.ndim, target.ndim) > 2:
        return None
    if any(part.shape[:1] != (rows,) and part.numel() != rows for part in (output, target)):
        return None
    output, target = output.reshape(rows, -1), target.reshape(rows, -1)
    width = output.shape[1]
    fits = {"classes": target.shape[1] == 1 < width, "survival": (target.shape[1], width) == (2, 1)}
    return (
        (target, output)
        if fits.get(task, target.shape[1] == width) and width <= MOST_PARTS
        else None
    )


class Answers:
    """Takes in one site's outputs, a batch at a time. It owns those that it has not yet counted.

    `task` turns None if any of them cannot be scored.
    """

    def __init__(self, spec: DataSpec, labels: Labels | None) -> None:
        self.task, self.rows = task_of(spec), 0
        self._labels = labels or Labels()
        self._held: list[tuple[np.ndarray, np.ndarray]] = []
        self._values = 0
        self._counts: Any = None

    def add(self, output: Any, batch: Batch) -> None:
        self.rows += len(batch.rows)
        if not (self.task and (found := by_row(self.task, output, batch))):
            self.task = None
            return
        truth, answers = (part.to("cpu", copy=True).double() for part in found)
        if self.task == "classes":
            truth = self._labels(truth[:, 0])
            truth, answers = truth[truth >= 0], answers[truth >= 0].softmax(1)
        elif self.task == "labels":
            answers = answers.sigmoid()
            if answers.shape[1] == 1:
                truth, answers = truth[:, 0] > 0.5, torch.cat([1 - answers, answers], 1)
        self._held.append((truth.numpy(), answers.numpy()))
        self._values += answers.numel()
        if self._values >= MOST_HELD and self.task != "survival":
            self.counts()

    def grid(self) -> SurvivalGrid:
        """For survival: how this site's times and risks are spread."""
        none = np.empty((0, 2)), np.empty((0, 1))
        truth, risks = map(np.concatenate, zip(none, *self._held, strict=True))
        finite = np.isfinite(risks[:, 0])
        return SurvivalGrid.of(truth[finite, 0], truth[finite, 1], risks[finite])

    def counts(self, grid: SurvivalGrid | None = None) -> Counts | None:
        """Of all rows so far. Survival's can be merged only if they are on one `grid`."""
        if self.task and self._held:
            try:
                truth, answers = map(np.concatenate, zip(*self._held, strict=True))
                if self.task == "survival":
                    return SurvivalCounts.of(truth[:, 0], truth[:, 1], answers, grid)
                count: Any = ClassCounts.of if truth.ndim == 1 else ClassCounts.of_labels
                found = (QuantityCounts.of if self.task == "quantities" else count)(truth, answers)
                self._counts = self._counts.merged(found) if self._counts else found
            except ValueError:
                # The outputs are not finite, or their width changes from batch to batch.
                self.task = None
            self._held, self._values = [], 0
        return self._counts if self.task else None
