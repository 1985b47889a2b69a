"""Vectors as bytes: integers that can be added up, and results that may be rounded."""

from collections.abc import Sequence

import numpy as np

BLOCK = 128
# The exponent of a tensor of zeros, and the bound of one that has not been seen.
NOTHING = -(2**15)
# By the integers' bits: how many bits a new bound leaves free above the largest value, and how
# many may be free before it comes down. A value over its bound costs another exchange.
_HEADROOM = {16: (2, 5), 32: (4, 8), 64: (10, 14)}
# Scales stay well inside each width's range.
_EXPONENTS = {4: 90, 8: 950}


class FixedPoint:
    """Tensors laid end to end, as integers that `members` can add up without overflow.

    Each tensor has a *bound*, an exponent that all members share: its values are under 2^bound.
    Scales are powers of two, so the integers and their sum are the same on any hardware.
    """

    def __init__(self, sizes: Sequence[int], dtype: np.dtype, bits: int, members: int) -> None:
        self.integers = np.dtype(f"<i{bits // 8}")
        self._sizes, self._bits = sizes, bits
        self._dtype = np.dtype(np.float64) if bits == 64 else dtype
        self._usable = bits - 1 - members.bit_length()
        self.limit = _EXPONENTS[dtype.itemsize]

    def exponents(self, values: np.ndarray) -> np.ndarray:
        """For each tensor, the least bound that holds it."""
        starts = np.cumsum([0, *self._sizes[:-1]])
        peaks = np.maximum(
            np.maximum.reduceat(values, starts), -np.minimum.reduceat(values, starts)
        )
        return np.where(peaks > 0, np.maximum(np.frexp(peaks)[1], -self.limit), NOTHING)

    def next_bounds(self, bounds: np.ndarray, exponents: np.ndarray) -> np.ndarray:
        """Bounds rise at once and fall by one bit at a time, since gradients come in spikes."""
        fresh, most = _HEADROOM[self._bits]
        kept = bounds - (bounds > exponents + most)
        moved = np.where(exponents >= bounds, exponents + fresh, kept)
        return np.where(exponents == NOTHING, bounds, moved)

    def encode(self, values: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        scaled = np.multiply(values, self._scales(bounds, 1), dtype=self._dtype)
        integers: np.ndarray = np.rint(scaled, out=scaled).astype(self.integers)
        return integers

    def decode(self, integers: np.ndarray, bounds: np.ndarray) -> np.ndarray:
        return np.multiply(integers, self._scales(bounds, -1), dtype=self._dtype, casting="unsafe")

    def _scales(self, bounds: np.ndarray, sign: int) -> np.ndarray:
        powers = sign * (self._usable - np.maximum(bounds, -self.limit))
        scales = np.ldexp(self._dtype.type(1), powers)
        return scales if len(scales) == 1 else np.repeat(scales, self._sizes)


class Rounding:
    """A vector raw or, at 16 or 8 `bits`, as integers with a scale for each block of values.

    The bytes are the blocks' scales, then the values of a last short block, then the integers.
    """

    def __init__(self, length: int, dtype: np.dtype, bits: int) -> None:
        self._dtype, self._integers = dtype, np.dtype(f"<i{bits // 8}")
        self._blocks = length // BLOCK if bits < 32 else 0
        self._rounded = self._blocks * BLOCK
        self._float_bytes = (self._blocks + length - self._rounded) * dtype.itemsize
        self.size = self._float_bytes + self._rounded * bits // 8

    def encode(
        self,
        values: np.ndarray,
    ) -> np.ndarray:
        scales, raw, integers = self._parts(data := np.empty(self.size, np.uint8))
        raw[:] = values[self._rounded :]
        if self._blocks:
            blocks = values[: self._rounded].reshape(-1, BLOCK)
            work = np.abs(blocks)
            peaks = work.max(axis=1, keepdims=True) / np.iinfo(self._integers).max
            np.maximum(peaks, np.finfo(self._dtype).tiny, out=scales)
            np.rint(np.divide(blocks, scales, out=work), out=work)
            np.copyto(integers, work, casting="unsafe")
        return data

    def decode(self, data: np.ndarray, out: np.ndarray) -> None:
        """Raises ValueError for values that are not finite. Any hardware gives the same bits."""
        scales, raw, integers = self._parts(data)
        most = np.finfo(self._dtype).max / 2**15
        if not (np.isfinite(raw).all() and (np.abs(scales) < most).all()):
            raise ValueError("sent values that are not finite")
        out[self._rounded :] = raw
        if self._blocks:
            np.multiply(integers, scales, out=out[: self._rounded].reshape(-1, BLOCK))

    def _parts(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        floats = data[: self._float_bytes].view(self._dtype)
        integers = data[self._float_bytes :].view(self._integers).reshape(-1, BLOCK)
        return floats[: self._blocks, None], floats[self._blocks :], integers
