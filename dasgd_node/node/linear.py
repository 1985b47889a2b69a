"""The built-in linear model on a table, as equations whose coefficients have standard errors."""

from dataclasses import dataclass
from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from dasgd_node.data.batches import Batch, in_chunks
from dasgd_node.data.card import COX
from dasgd_node.data.table_encoding import TableEncoding
from dasgd_node.node.answers import names_of
from dasgd_node.objective.learner import Learner
from dasgd_node.scores.coefficients import (
    MOST_TERMS,
    Coefficients,
    Column,
    Information,
    Ratio,
    coefficients,
)
from dasgd_node.scores.scorecard import named

# By loss, what a coefficient is the logarithm of. Each has its derivatives in `_of_batch`.
RATIOS: dict[str, Ratio | None] = {
    "cross_entropy": "odds ratio",
    "bce": "odds ratio",
    "mse": None,
    COX: "hazard ratio",
}


def is_linear(learner: Learner) -> bool:
    module, inputs = learner.model.module, learner.spec.preprocessing.get("inputs") or {}
    layers = [type(layer) for layer in module] if type(module) is nn.Sequential else []
    return (
        (layers, inputs.get("kind")) == ([nn.Flatten, nn.Linear], "table")
        and list(learner.model.module.state_dict()) == ["1.weight", "1.bias"]
        and learner.spec.loss in RATIOS
    )


@dataclass(frozen=True)
class Equations:
    """`weights` has a row for each of `names`, with the bias first."""

    learner: Learner
    names: list[str]
    weights: np.ndarray

    @classmethod
    def at(cls, learner: Learner, x: Tensor) -> "Equations":
        saved, spec = learner.state_dict(x), learner.spec
        weights = torch.cat([saved["1.bias"][:, None], saved["1.weight"]], 1).double().numpy()
        if spec.loss == "cross_entropy" or (spec.loss, len(weights)) == ("bce", 1):
            # Only differences between the classes' logits count.
            weights = weights[1:] - weights[0] if len(weights) > 1 else weights
            first, *others = named(names_of(spec), len(weights) + 1)
            return cls(learner, [f"{name} vs {first}" for name in others], weights)
        lone = [spec.preprocessing.get("event") or "target"] * (len(weights) == 1)
        return cls(learner, named(names_of(spec) or lone, len(weights)), weights)

    def information(self) -> Information | None:
        """Of the rows that this site trained on. None if there are too many terms."""
        if self.weights.size > MOST_TERMS:
            return None
        samples = self.learner.samples
        trained = np.ones(len(samples.examples), bool)
        for batch in samples.held_out():
            trained[batch.rows] = False
        batches = in_chunks(samples.examples, np.flatnonzero(trained), samples.full_batch_chunk)
        return reduce(Information.merged, map(self._of_batch, batches))

    def table(self, information: Information) -> Coefficients:
        spec = self.learner.spec
        columns = [
            Column(
                feature.name + " (a day later)" * (feature.kind == "date"),
                feature.categories,
                feature.mean,
                feature.deviation,
                feature.flags_missing,
            )
            for feature in TableEncoding.model_validate(spec.preprocessing["inputs"]).columns
        ]
        return coefficients(columns, self.names, self.weights, information, RATIOS[spec.loss])

    def _of_batch(self, batch: Batch) -> Information:
        loss, count = self.learner.spec.loss, len(self.weights)
        inputs = nn.functional.pad(batch.args[0].double(), (1, 0), value=1)
        target, values = batch.target, inputs @ torch.from_numpy(self.weights).T
        if loss == "mse":
            return Information.of(inputs.numpy(), (values - target.view_as(values)).numpy(), None)
        if loss == COX:
            return Information.of_stratum(inputs.numpy(), values[:, 0].numpy(), *target.numpy().T)
        weighted = self.learner.spec.class_weights
        by_class = torch.tensor(weighted or [[1.0] * (count + 1)], dtype=torch.float64)
        if loss == "bce":
            chances, target = values.sigmoid(), target.view_as(values).double()
            weights = by_class[:, 0].lerp(by_class[:, 1], target)
            curvatures = torch.diag_embed(chances * (1 - chances))
        else:
            assert self.learner.model.labels is not None
            target = self.learner.model.labels(target.flatten())
            inputs, values, target = (part[target >= 0] for part in (inputs, values, target))
            chances = nn.functional.pad(values, (1, 0)).softmax(1)[:, 1:]
            weights = by_class[0, target, None]
            target = (target[:, None] == torch.arange(1, count + 1)).double()
            curvatures = torch.diag_embed(chances) - chances[:, :, None] * chances[:, None]
        residuals, curvatures = weights * (chances - target), weights[..., None] * curvatures
        return Information.of(inputs.numpy(), residuals.numpy(), curvatures.numpy(), bool(weighted))
