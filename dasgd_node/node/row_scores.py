"""Under privacy, what the model makes of each row, from passes that see no other person."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from dasgd_node.data.batches import Batch, Samples
from dasgd_node.node.answers import by_row, task_of
from dasgd_node.objective.batchnorm import enter_training
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.losses import Labels, answer_in
from dasgd_node.objective.preparation import made_up
from dasgd_node.objective.private import PrivateGradients
from dasgd_node.scores.scorecard import MOST_CURVES

_READINGS = ("counted", "truth", "answer", "log_odds")


class RowScores(PrivateGradients):
    """`width` is the outputs of a row that has one target, and zero for all other tasks."""

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._task, self.width = task_of(learner.spec), _width(learner)
        # The user's metrics are not released, and their names may be any.
        self._measures = {n: f for n, f in self._measures.items() if n not in learner.metrics}
        self._names = list(dict.fromkeys(["loss", *self._measures]))
        if self.width:
            self._names += _READINGS

    def of_scored(self, x: Tensor, samples: Samples) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Values for the scored rows or people, and weights that give no person more than 1."""
        people = samples.scored_people()
        if not (self.width and people):
            return self.scores(x, people, samples.fetch_scored), np.ones(len(people))
        sizes = np.fromiter(map(len, people), np.intp)
        found = self.scores(x, np.concatenate(people)[:, None], samples.fetch_scored)
        return found, (found["counted"] == 1) / sizes.repeat(sizes)

    def _scores(self, batch: Batch) -> Tensor:
        if not self.width:
            return super()._scores(batch)
        output, found = self._model.scores(batch)
        found |= {name: measure(output, batch.target) for name, measure in self._measures.items()}
        found |= self._readings(answer_in(output).flatten(), batch.target.reshape(()))
        values = (torch.as_tensor(found[name]).reshape(()) for name in self._names)
        return torch.stack([value.to(self._model.device, self._model.dtype) for value in values])

    def _readings(self, output: Tensor, target: Tensor) -> dict[str, Any]:
        if self._task == "classes":
            target = (self._model.labels or Labels())(target)
            values = target >= 0, target, output.argmax(), output[1] - output[0]
        else:
            truth = target > 0.5 if self._task == "labels" else target
            values = torch.ones_like(target), truth, output[0] > 0, output[0]
        return dict(zip(_READINGS, values, strict=True))


@torch.no_grad()
def _width(learner: Learner) -> int:
    """Found on made-up rows."""
    model, task = learner.model, task_of(learner.spec)
    if task not in ("classes", "labels", "quantities"):
        return 0
    batch = model.placed(made_up(learner.samples.trial(2)))
    model.enter_scoring()
    try:
        found = by_row(task, model.scores(batch)[0], batch)
    except Exception:
        # Not every model takes made-up values.
        return 0
    finally:
        enter_training(model.module)
    fits = found and found[0].shape[1] == 1 and found[1].shape[1] <= MOST_CURVES
    return found[1].shape[1] if found and fits else 0
