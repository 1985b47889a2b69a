"""A small MNIST classifier that sleeps as long as a device of a given speed would compute."""

import os
import time

import torch
from torch import Tensor, nn

# The forward pass's share of a gradient.
FORWARD_SHARE = 1 / 3


class Device(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.seconds_a_sample = float(os.environ["SECONDS_A_SAMPLE"])
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(28 * 28, 32), nn.ReLU(), nn.Linear(32, 10)
        )

    def forward(self, images: Tensor) -> Tensor:
        share = 1 if torch.is_grad_enabled() else FORWARD_SHARE
        time.sleep(self.seconds_a_sample * share * len(images))
        return self.layers(images)
