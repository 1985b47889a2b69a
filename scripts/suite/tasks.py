"""The eight tasks, and how every method's data is shared out and its result scored.

An optimiser's constants may be chosen on the development half only. A task's batch size is the
largest power of two up to a 160th of its training set, kept within 8 to 64, as by default.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import nn
from torch.utils.data import TensorDataset

from . import data, models

NODES = 5
SEEDS = (42, 1010, 2024)


@dataclass(frozen=True)
class Task:
    name: str
    half: Literal["development", "held-back"]
    build_model: Callable[[], nn.Module]
    load: Callable[[], tuple[TensorDataset, TensorDataset]]
    loss: Literal["cross_entropy", "mse"]
    epochs: int
    batch_size: int  # of one node
    adamw_rates: tuple[float, ...]
    fedavg_rates: tuple[float, ...]


def _rates_around(middle: float) -> tuple[float, ...]:
    ladder = [float(f"{digit}e{power}") for power in range(-6, 2) for digit in (1, 3)]
    index = ladder.index(middle)
    return tuple(ladder[index - 2 : index + 3])


_TASKS = (
    Task(
        name="cifar10-cnn-bn",
        half="development",
        build_model=models.batchnorm_cnn,
        load=partial(data.cifar10, 4000),
        loss="cross_entropy",
        epochs=10,
        batch_size=16,
        adamw_rates=_rates_around(0.01),
        fedavg_rates=_rates_around(0.03),
    ),
    Task(
        name="pydoc-transformer",
        half="development",
        build_model=models.CharTransformer,
        load=partial(data.pydoc_characters, 2560, 2000),
        loss="cross_entropy",
        epochs=10,
        batch_size=16,
        adamw_rates=_rates_around(0.03),
        fedavg_rates=_rates_around(0.3),
    ),
    Task(
        name="diamonds-mlp",
        half="development",
        build_model=partial(models.mlp, 26, 128, 128, 1),
        load=partial(data.diamonds, 20_000),
        loss="mse",
        epochs=15,
        batch_size=64,
        adamw_rates=_rates_around(0.01),
        fedavg_rates=_rates_around(0.03),
    ),
    Task(
        name="cifar10-resnet18",
        half="development",
        build_model=models.resnet_top,
        load=partial(data.cifar10_resnet_features, 1000, 2000),
        loss="cross_entropy",
        epochs=4,
        batch_size=8,
        adamw_rates=_rates_around(0.003),
        fedavg_rates=_rates_around(0.03),
    ),
    Task(
        name="fashion-mlp",
        half="held-back",
        build_model=partial(models.mlp, 784, 128, 64, 10),
        load=partial(data.idx_images, "fashion-mnist", 10_000),
        loss="cross_entropy",
        epochs=15,
        batch_size=32,
        adamw_rates=_rates_around(0.003),
        fedavg_rates=_rates_around(0.03),
    ),
    Task(
        name="fashion-cnn",
        half="held-back",
        build_model=models.plain_cnn,
        load=partial(data.idx_images, "fashion-mnist", 5000),
        loss="cross_entropy",
        epochs=10,
        batch_size=16,
        adamw_rates=_rates_around(0.01),
        fedavg_rates=_rates_around(0.03),
    ),
    Task(
        name="mnist-gru",
        half="held-back",
        build_model=models.RowGRU,
        load=partial(data.idx_images, "mnist", 4000),
        loss="cross_entropy",
        epochs=10,
        batch_size=16,
        adamw_rates=_rates_around(0.03),
        fedavg_rates=_rates_around(0.1),
    ),
    Task(
        name="breast-cancer-mlp",
        half="held-back",
        build_model=partial(models.mlp, 30, 64, 64, 2),
        load=partial(data.breast_cancer, 400),
        loss="cross_entropy",
        epochs=15,
        batch_size=8,
        adamw_rates=_rates_around(0.003),
        fedavg_rates=_rates_around(0.03),
    ),
)
TASKS = {task.name: task for task in _TASKS}


def shards(train: TensorDataset, seed: int) -> list[TensorDataset]:
    """One IID shard a node, disjoint and equal in size; a remainder is left out."""
    order = torch.randperm(len(train), generator=torch.Generator().manual_seed(seed))
    size = len(train) // NODES
    return [TensorDataset(*train[rows]) for rows in order[: size * NODES].view(NODES, size)]


@torch.no_grad()
def score(model: nn.Module, test: TensorDataset) -> float:
    """Accuracy in percent for class targets, RMSE for real ones, NaN if the model diverged."""
    inputs, targets = test.tensors
    was_training = model.training
    model.eval()
    outputs = torch.cat([model(batch) for batch in inputs.split(250)])
    model.train(was_training)
    if not outputs.isfinite().all():
        return math.nan
    if targets.is_floating_point():
        return (outputs - targets).double().square().mean().sqrt().item()
    return 100 * (outputs.argmax(dim=1) == targets).double().mean().item()
