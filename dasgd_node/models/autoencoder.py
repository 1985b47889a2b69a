"""Anomaly scores: a row goes through a bottleneck, and its score is how badly it comes out."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dasgd_node.data.problems import TooLittle
from dasgd_node.data.seeds import seed_everything
from dasgd_node.models.blueprint import Blueprint
from dasgd_node.models.built_in import Shape
from dasgd_node.topology.model import Model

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


class _AutoencoderBlueprint(Blueprint):
    def build(
        self,
        seed: int,
        shape: Shape | None = None,
        outputs: int | None = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> nn.Module:
        assert outputs and preprocessing
        seed_everything(seed)
        columns = len(preprocessing["inputs"]["columns"])
        self._given = autoencoder(outputs, columns, _DEEP[str(self._spec.name)])
        return super().build(seed)


def blueprint_for(
    spec: Model, folder: Path, given: nn.Module | None, reconstructs: bool
) -> Blueprint:
    """A built-in model as it stands would copy its inputs, so an autoencoder takes its place."""
    replaced = reconstructs and given is None and spec.name in _DEEP
    return (_AutoencoderBlueprint if replaced else Blueprint)(spec, folder, given)


class AnomalyScore(nn.Module):
    """Each row's mean squared error, as `model` reconstructs it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, rows: Tensor) -> Tensor:
        errors: Tensor = self.model(rows).flatten(1) - rows
        return errors.square().mean(1)
