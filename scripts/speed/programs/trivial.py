"""Linear classifiers on made-up data, whose gradients cost next to nothing."""

from functools import partial

import torch
from torch import Tensor, nn

CLASSES = 10
SAMPLES = 512
# With the biases, these give 37,500 and 650 parameters.
WIDE, NARROW = 3749, 64


def model(shape: tuple[int]) -> nn.Module:
    return nn.Linear(shape[0], CLASSES)


def _clusters(features: int, spread: float, index: int, count: int) -> tuple[Tensor, Tensor]:
    centres = torch.randn(CLASSES, features, generator=torch.Generator().manual_seed(0))
    own = torch.Generator().manual_seed(1 + index)
    labels = torch.randint(CLASSES, (SAMPLES,), generator=own)
    noise = torch.randn(SAMPLES, features, generator=own)
    return noise + spread * centres[labels], labels


wide, narrow = partial(_clusters, WIDE, 0.05), partial(_clusters, NARROW, 1.0)
