"""A small network for tables, whose inputs are standardised numbers and one-hot categories.

Smooth clipping and a learnt scale for each input are RealMLP's (Holzmueller et al. 2024), and
periodic embeddings are from Gorishniy et al. (2022). All inputs are treated alike, so a
parameter's shape follows from the numbers of inputs and outputs alone.
"""

import torch
from torch import Tensor, nn

# Inputs are squeezed into this many standard deviations.
CLIP = 3.0
# The waves have frequencies of 1, 2, 4, ... radians a standard deviation.
OCTAVES = 6
AMPLITUDE = 0.5
CHANNELS = 4
DROPOUT = 0.3
WIDTH = 64
HEAD_GAIN = 0.3
# Inputs are embedded this many at a time, so that scoring a wide table takes little memory.
BLOCK = 256


class PeriodicEmbedding(nn.Module):
    """Turns each input x into `CHANNELS` values, scale * (x + a learnt sum of waves in x)."""

    frequencies: Tensor
    amplitudes: Tensor

    def __init__(self, inputs: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.ones(inputs))
        self.weight = nn.Parameter(torch.zeros(inputs, 2 * OCTAVES, CHANNELS))
        self.dropout = nn.Dropout(DROPOUT)
        frequencies = 2.0 ** torch.arange(OCTAVES)
        amplitudes = AMPLITUDE * frequencies.rsqrt().repeat(2)
        self.register_buffer("frequencies", frequencies, persistent=False)
        self.register_buffer("amplitudes", amplitudes[:, None], persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        blocks = inputs.split(BLOCK, 1), (self.weight * self.amplitudes).split(BLOCK)
        waves = torch.cat(list(map(self._waves, *blocks)), 1)
        embedded: Tensor = (inputs[..., None] + self.dropout(waves)) * self.scale[:, None]
        return embedded

    def _waves(self, inputs: Tensor, weight: Tensor) -> Tensor:
        angles = inputs.T[..., None] * self.frequencies
        return (torch.cat([angles.sin(), angles.cos() - 1], 2) @ weight).transpose(0, 1)


class Tabular(nn.Module):
    """The embedding, two hidden layers and a linear head."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.embedding = PeriodicEmbedding(inputs)
        self.first = nn.Linear(inputs * CHANNELS, WIDTH)
        self.second = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, rows: Tensor) -> Tensor:
        embedded = self.embedding(_clip_smoothly(rows.flatten(1)))
        hidden = self.second(self.first(embedded.flatten(1)).relu()).relu()
        outputs: Tensor = self.head(HEAD_GAIN * hidden)
        return outputs


def _clip_smoothly(inputs: Tensor) -> Tensor:
    return inputs * torch.rsqrt(1 + (inputs / CLIP).square())
