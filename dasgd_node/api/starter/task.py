"""Your model and your data. This example tells whether a point lies inside a circle."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def build_model() -> nn.Module:
    """Any module. For classification it returns one logit a class."""
    return nn.Sequential(
        nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 2)
    )


def load(index: int, count: int) -> tuple[TensorDataset, TensorDataset]:
    """The data of peer number `index` among `count`: a Dataset, a DataLoader or (train, test)."""
    generator = torch.Generator().manual_seed(index)
    points = torch.randn(1500, 2, generator=generator)
    # Each peer sees its own side of the plane.
    points[:, 0] += index - (count - 1) / 2
    inside = (points.norm(dim=1) < 1.3).long()
    train = TensorDataset(points[:1000], inside[:1000])
    return train, TensorDataset(points[1000:], inside[1000:])
