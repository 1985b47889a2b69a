"""Images and other arrays as model inputs."""

from typing import Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor
from torch.nn import functional

from dasgd_node.topology.data import Augmentation

# A random crop shifts an image by up to this share of its side: 4 pixels of 32.
SHIFT = 1 / 8


class ArrayEncoding(BaseModel):
    """Stored samples of `shape` become (value - mean) / deviation, with the channel first.

    Without a mean, values reach the model as they are. `white` is set where samples are pictures,
    so that an image file can stand in for one: it is stretched with Pillow's filter `resize`. Grey
    pictures of over 8 bits use `bits` of them, and without that are cut to the top 8 of 16.
    Standardised values are clipped at `limit`.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    kind: Literal["array"] = "array"
    shape: list[int]
    channel: Literal["first", "last", "absent"] = "first"
    mean: list[float] = []
    deviation: list[float] = []
    white: float | None = None
    limit: float | None = None
    resize: Literal["bilinear", "bicubic"] = "bilinear"
    bits: int | None = Field(default=None, ge=8, le=32)

    @property
    def layout(self) -> object:
        """Equal for two encodings that can read the same data."""
        return self.shape, self.channel, self.white

    def arranged(self, stored: Tensor) -> Tensor:
        if self.channel == "absent":
            return stored[:, None]
        return stored.movedim(-1, 1) if self.channel == "last" else stored

    def standardised(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        batch = self.arranged(stored)
        if self.mean:
            mean, deviation = (
                torch.tensor(values, dtype=dtype).view(-1, *[1] * (batch.ndim - 2))
                for values in (self.mean, self.deviation)
            )
            batch = (batch.to(dtype) - mean).div_(deviation)
        return batch.clamp(-self.limit, self.limit) if self.limit else batch

    def inputs(self, stored: Tensor, training: bool, augment: Augmentation | None = None) -> Tensor:
        dtype = torch.float64 if stored.element_size() > 1 else torch.float32
        batch = self.standardised(stored, dtype)
        if training and augment in ("crop", "standard"):
            batch = _shifted(batch)
        if training and augment in ("flip", "standard"):
            batch = torch.where(torch.rand(len(batch), 1, 1, 1) < 0.5, batch.flip(3), batch)
        return batch


def _shifted(images: Tensor) -> Tensor:
    count, _, height, width = images.shape
    down, across = round(height * SHIFT), round(width * SHIFT)
    padded = functional.pad(images, (across, across, down, down), "replicate")
    tops, lefts = (torch.randint(2 * most + 1, (count,)).tolist() for most in (down, across))
    corners = zip(padded, tops, lefts, strict=True)
    return torch.stack([image[:, y : y + height, x : x + width] for image, y, x in corners])
