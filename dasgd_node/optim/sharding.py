"""Cutting a model's vector into pieces that members own."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from dasgd_node.collectives.sum import Piece
from dasgd_node.privacy.gate import Gate

# Tensors are handled together up to this many values, or up to one peer's share of the model.
SHARD_VALUES = 2**20
LEAST_SHARD_VALUES = 2**15
# Statistics differ widely in size, so each run of this many has a scale of its own.
STATISTICS_BLOCK = 64


class Layout(Protocol):
    """How x divides into a model's tensors."""

    @property
    def matrices(self) -> Sequence[tuple[int, int]]:
        """The shapes of the hidden weight matrices, with which x begins."""
        ...

    @property
    def others(self) -> Sequence[int]:
        """The sizes of the tensors that follow."""
        ...


@dataclass(frozen=True)
class Shard:
    """A stack of hidden matrices of one `shape`, or a run of other tensors."""

    start: int
    sizes: tuple[int, ...]
    shape: tuple[int, int] | None

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def of(self, vector: Tensor) -> Tensor:
        return vector[self.start : self.start + self.size]


def cut(layout: Layout, peers: int) -> list[Shard]:
    """Shards of whole tensors that cover x."""
    tensors: list[tuple[tuple[int, int] | None, int]] = [
        *((shape, math.prod(shape)) for shape in layout.matrices),
        *((None, size) for size in layout.others),
    ]
    share = sum(size for _, size in tensors) // peers
    most = min(max(share, LEAST_SHARD_VALUES), SHARD_VALUES)
    shards: list[Shard] = []
    start = 0
    for shape, alike in itertools.groupby(tensors, key=lambda tensor: tensor[0]):
        runs: list[list[int]] = []
        for size in (size for _, size in alike if size):
            if not runs or sum(runs[-1]) + size > most:
                runs.append([])
            runs[-1].append(size)
        for run in runs:
            shards.append(Shard(start, tuple(run), shape))
            start += sum(run)
    return shards


def model_pieces(
    name: str,
    vector: Tensor,
    shards: Sequence[Shard],
    gate: Gate,
    bits: int = 32,
    finish: Callable[[Shard, Tensor], Tensor] = lambda shard, mean: mean,
    residual: Tensor | None = None,
) -> list[Piece]:
    """A vector like x, to be overwritten with the results.

    At 16 `bits` only the results are rounded. Fewer need the `residual` from `next_residual`.
    """
    owners = gate.owners(tuple(shard.size for shard in shards))
    return [
        Piece(
            name=f"{name} {shard.start}",
            owner=owner,
            values=(values := shard.of(vector)),
            sizes=shard.sizes,
            result=values,
            finish=partial(finish, shard),
            bits_up=8 * vector.element_size(),
            bits_down=bits,
            residual=None if residual is None else shard.of(residual),
        )
        for shard, owner in zip(shards, owners, strict=True)
    ]


def next_residual(last: Tensor | None, like: Tensor, bits: int) -> Tensor | None:
    """A copy of what rounding has kept back, if `bits` are so few that they need error feedback."""
    if bits >= 16:
        return None
    return torch.zeros_like(like, device="cpu") if last is None else last.to("cpu", copy=True)


def statistics_piece(name: str, values: Tensor, owner: str) -> Piece:
    """A few values of any sizes, never rounded. They are left as they are."""
    sizes = [len(block) for block in values.split(STATISTICS_BLOCK)]
    return Piece(name, owner, values, sizes, torch.empty_like(values), bits_up=64)
