"""Anomaly scores: a row goes through a bottleneck, and its score is how badly it comes out."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dasgd_node.data.problems import TooLittle
from dasgd_node.models.blueprint import Blueprint
from dasgd_node.models.built_in import Shape

# By the built-in model that an autoencoder stands in for, whether it has hidden layers.
_DEEP = {"linear": False, "logistic": False, "mlp": True, "tabular": True}
WIDTH = 64
# The bottleneck has one value for this many columns, and no more than MOST_CODES.
COLUMNS_A_CODE, MOST_CODES = 3, 32


def autoencoder(inputs: int, columns: int, deep: bool) -> nn.Module:
    """A category's many inputs say one thing, so the bottleneck goes by the table's columns."""
    if columns < 2:
        raise TooLittle("`task: anomaly` learns how columns go together, so it needs two or more")
    codes = min(math.ceil(columns / COLUMNS_A_CODE), MOST_CODES)
    if not deep:
        return nn.Sequential(nn.Linear(inputs, codes), nn.Linear(codes, inputs))
    # Tanh is bounded, so a value far beyond those in training cannot be passed through.
    return nn.Sequential(
        nn.Linear(inputs, WIDTH),
        nn.Tanh(),
        nn.Linear(WIDTH, codes),
        nn.Linear(codes, WIDTH),
        nn.Tanh(),
        nn.Linear(WIDTH, inputs),
    )


class AutoencoderBlueprint(Blueprint):
    """A built-in model as it stands would copy its inputs, so an autoencoder takes its place."""

    def named(
        self, name: str, shape: Shape | None, outputs: int | None, preprocessing: Mapping[str, Any]
    ) -> nn.Module:
        if name not in _DEEP or not shape:
            return super().named(name, shape, outputs, preprocessing)
        return autoencoder(math.prod(shape), len(preprocessing["inputs"]["columns"]), _DEEP[name])


class AnomalyScore(nn.Module):
    """Each row's mean squared error, as `model` reconstructs it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: Tensor) -> Tensor:
        errors: Tensor = self.model(rows).flatten(1) - rows
        return errors.square().mean(1)
