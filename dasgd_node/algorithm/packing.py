"""Vectors on the wire: raw, or rounded to 16 or 8 bits with a scale for each block of values."""

import torch
from torch import Tensor

BLOCK = 128
_INTEGERS = {8: torch.int8, 16: torch.int16}


class Packing:
    """Rounds the first `coarse` values of a float32 vector, in whole blocks.

    The bytes are the blocks' scales, then the values that stay raw, then the integers.
    """

    def __init__(self, like: Tensor, bits: int, coarse: int) -> None:
        self._dtype, self._integers = like.dtype, _INTEGERS.get(bits)
        self._blocks = max(coarse, 0) // BLOCK if self._integers else 0
        self._rounded = self._blocks * BLOCK
        self._length = len(like)
        self._float_bytes = (self._blocks + len(like) - self._rounded) * like.element_size()
        self.size = self._float_bytes + self._rounded * bits // 8

    def pack(self, vector: Tensor) -> Tensor:
        if not self._blocks or self._integers is None:
            return vector.view(torch.uint8)
        data = torch.empty(self.size, dtype=torch.uint8)
        scales, raw, integers = self._parts(data)
        blocks = vector[: self._rounded].view(-1, BLOCK)
        work = blocks.abs()
        torch.div(work.amax(1, keepdim=True), torch.iinfo(self._integers).max, out=scales)
        scales.clamp_min_(torch.finfo(self._dtype).tiny)
        integers.copy_(torch.div(blocks, scales, out=work).round_())
        raw.copy_(vector[self._rounded :])
        return data

    def unpack(self, data: Tensor) -> Tensor:
        """May share memory with `data`."""
        if not self._blocks:
            return data.view(self._dtype)
        vector = torch.empty(self._length, dtype=self._dtype)
        scales, raw, integers = self._parts(data)
        vector[: self._rounded].view(-1, BLOCK).copy_(integers).mul_(scales)
        vector[self._rounded :] = raw
        return vector

    def _parts(self, data: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        assert self._integers is not None
        floats = data[: self._float_bytes].view(self._dtype)
        integers = data[self._float_bytes :].view(self._integers).view(-1, BLOCK)
        return floats[: self._blocks, None], floats[self._blocks :], integers
