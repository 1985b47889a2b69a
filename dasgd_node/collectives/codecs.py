"""Vectors as bytes: integers that can be added up, rounded results, and a few bits a value."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

BLOCK = 128
# No longer vector is sent. It is so far under the root of float32's range that no norm overflows.
LARGEST_NORM = 1e15
# The exponent of a tensor of zeros, and the bound of one that has not been seen.
NOTHING = -(2**15)
# By the integers' bits: how many bits a new bound leaves free above the largest value, and how
# many may be free before it comes down. A value over its bound costs another exchange.
_HEADROOM = {32: (4, 8), 64: (10, 14)}
# Scales stay well inside each width's range.
_EXPONENTS = {4: 90, 8: 950}
# A quantiser's step is a float32 with this many of its last bits cut off, which leaves four steps
# to an octave. Its values are clipped where their squares would overflow.
_STEP_SHIFT = 21
_LARGEST = 1e17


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
    """A vector raw or, at 16 `bits`, as integers with a scale for each block of values.

    The bytes are the blocks' scales, then the values of a last short block, then the integers.
    """

    def __init__(self, length: int, dtype: np.dtype, bits: int) -> None:
        self._dtype, self._integers = dtype, np.dtype(f"<i{bits // 8}")
        self._blocks = length // BLOCK if bits < 32 else 0
        self._rounded = self._blocks * BLOCK
        self._float_bytes = (self._blocks + length - self._rounded) * dtype.itemsize
        self.size = self._float_bytes + self._rounded * bits // 8

    def encode(self, values: np.ndarray) -> np.ndarray:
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


class Quantiser:
    """float32 values in about `bits` each, which may be up to 5.

    A block's values become multiples of a step that follows their root mean square, and Huffman
    coding then spends few bits on the common multiples. A block of zeros costs only its step.
    """

    def __init__(self, length: int, bits: int) -> None:
        self._length, self._blocks = length, -(-length // BLOCK)
        # Gaussian values that are rounded to this share of their deviation hold `bits` each.
        self._share = math.sqrt(2 * math.pi * math.e) / 2**bits

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bytes, and the values that they stand for."""
        blocks = np.zeros((self._blocks, BLOCK), np.float32)
        np.clip(values, -_LARGEST, _LARGEST, out=blocks.reshape(-1)[: self._length])
        steps = np.sqrt(np.einsum("ij,ij->i", blocks, blocks) / BLOCK) * np.float32(self._share)
        codes = (steps.view(np.uint32) >> _STEP_SHIFT).astype("<u2")
        used = codes > 0
        multiples = np.rint(blocks[used] / _steps(codes[used])).clip(-127, 127).astype(np.int8)
        packer = zlib.compressobj(strategy=zlib.Z_HUFFMAN_ONLY)
        # Each part gets a Huffman table of its own.
        head = packer.compress(codes.tobytes()) + packer.flush(zlib.Z_BLOCK)
        data = head + packer.compress(multiples.tobytes()) + packer.flush()
        return np.frombuffer(data, np.uint8), self._values(codes, multiples)

    def decode(self, data: np.ndarray) -> np.ndarray:
        """Raises ValueError for bytes that `encode` cannot give. All hardware decodes alike."""
        head, unpacker = 2 * self._blocks, zlib.decompressobj()
        try:
            raw = unpacker.decompress(data.data, head + self._blocks * BLOCK + 1)
        except zlib.error:
            raw = b""
        codes = np.frombuffer(raw[:head].ljust(head, b"\0"), "<u2")
        if not unpacker.eof or len(raw) != head + np.count_nonzero(codes) * BLOCK:
            raise ValueError("sent rounded values that cannot be read")
        if (codes > np.float32(2 * _LARGEST).view(np.uint32) >> _STEP_SHIFT).any():
            raise ValueError("sent values that are not finite")
        return self._values(codes, np.frombuffer(raw, np.int8, offset=head).reshape(-1, BLOCK))

    def _values(self, codes: np.ndarray, multiples: np.ndarray) -> np.ndarray:
        blocks, used = np.zeros((self._blocks, BLOCK), np.float32), codes > 0
        blocks[used] = multiples * _steps(codes[used])
        return blocks.reshape(-1)[: self._length]


def _steps(codes: np.ndarray) -> np.ndarray:
    return (codes.astype(np.uint32) << _STEP_SHIFT).view(np.float32)[:, None]
