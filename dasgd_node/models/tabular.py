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
# Of the slowest wave. Faster ones have less, so that smooth shapes are learnt first.
AMPLITUDE = 0.25
CHANNELS = 4
# Only the waves are dropped, so a straight line costs the model less than a curve.
DROPOUT = 0.5
WIDTH = 48
# Each linear layer's input is multiplied by this. `auto`'s decay bounds a hidden matrix, so the
# gain bounds how steep the network gets, and a small table's noise is not learnt.
GAIN = 0.4
# Inputs are embedded this many at a time, so that scoring a wide table takes little memory.
BLOCK = 256


class PeriodicEmbedding(nn.Module):
    """Turns each input x into `CHANNELS` values, scale * (x + a learnt sum of waves in x).

    An input of zero gives zeros, so a category that a row lacks neither acts nor is trained.
    """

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
    """The embedding and two hidden layers, under a linear head that also sees the inputs.

    Input i owns row i of the embedding's parameters, the `CHANNELS` columns of `first.weight`
    from i * CHANNELS on, and column WIDTH + i of `head.weight`. Output j owns row j of the head.
    """

    gain: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.embedding = PeriodicEmbedding(inputs)
        self.first = _hidden_layer(inputs * CHANNELS)
        self.second = _hidden_layer(WIDTH)
        self.head = nn.Linear(WIDTH + inputs, outputs)
        nn.init.zeros_(self.head.weight)
        self.register_buffer("gain", torch.tensor(GAIN))

    @torch.no_grad()
    def fold_gain(self) -> None:
        """Move the gain into the weights, which keeps the function and lets it change faster."""
        for layer in (self.first, self.second, self.head):
            layer.weight.mul_(self.gain)
        self.gain.fill_(1)

    def forward(self, rows: Tensor) -> Tensor:
        inputs = _clip_smoothly(rows.flatten(1))
        hidden = self.first(self.gain * self.embedding(inputs).flatten(1)).relu()
        hidden = self.second(self.gain * hidden).relu()
        outputs: Tensor = self.head(self.gain * torch.cat([hidden, inputs], 1))
        return outputs


def _hidden_layer(inputs: int) -> nn.Linear:
    """With the gain, it starts as a plain linear layer does."""
    layer = nn.Linear(inputs, WIDTH)
    with torch.no_grad():
        layer.weight.div_(GAIN)
    return layer


def _clip_smoothly(inputs: Tensor) -> Tensor:
    return inputs * torch.rsqrt(1 + (inputs / CLIP).square())
