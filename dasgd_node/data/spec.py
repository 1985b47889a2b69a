"""What all peers agree on about the data before the first step."""

import math
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dasgd_node.data.batches import in_chunks
from dasgd_node.data.moments import Moments
from dasgd_node.data.source import LocalData
from dasgd_node.errors import InputError
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import LOSSES

# The samples from which a regression target's scale is estimated.
TARGET_SAMPLES = 2048
BATCH_SIZES = (8, 64)
ITERATIONS_AN_EPOCH = 32


class DataSummary(BaseModel):
    """What a peer tells the others about its encoded samples."""

    model_config = ConfigDict(allow_inf_nan=False)

    samples: int
    people: int
    shape: list[int] | None
    outputs: int | None
    loss: str
    # Whether the targets are real numbers, and a regression's count a sample and scale.
    real: bool = False
    target_values: int = 0
    target: Moments = Moments()


class DataSpec(BaseModel):
    """The agreed facts. They are saved with the run."""

    model_config = ConfigDict(allow_inf_nan=False)

    preprocessing: dict[str, Any]
    samples: dict[str, int]
    shape: list[int] | None
    outputs: int | None
    loss: str
    # None stands for all of a peer's samples.
    batch_size: int | None
    target_mean: list[float]
    target_scale: float
    real_targets: bool = False
    # Empty for a run that began by counting and splitting rows.
    people: dict[str, int] = {}

    @property
    def epoch(self) -> float:
        """The iterations in which a sample is seen once, on average over the samples."""
        return float(self._epoch)

    def iterations(self, epochs: float) -> int:
        """The iterations that `epochs` take, with `epochs` read as the decimal that was typed."""
        return math.ceil(Fraction(str(epochs)) * self._epoch)

    @property
    def _epoch(self) -> Fraction:
        """Exact, since peers would stop at different iterations if their rounding differed."""
        counts = self.samples.values()
        passes = (Fraction(n * n, min(n, self.batch_size or n)) for n in counts)
        return sum(passes, Fraction()) / sum(counts)


def summarise(data: LocalData, loss: str | None, sizes_model: bool) -> DataSummary:
    """Look at a peer's data. Only a built-in model needs to know the input shape and classes."""
    count = len(data.train)
    first = next(in_chunks(data.train, np.arange(1), 1))
    target = first.target
    real = isinstance(target, Tensor) and target.is_floating_point()
    found = DataSummary(
        samples=count,
        people=len(data.linked),
        shape=None,
        outputs=None,
        loss=loss or ("mse" if real else "cross_entropy"),
        real=real,
    )
    # A loss of the user's own, on one real number a sample, is a regression's too.
    own_regression = real and target.numel() == 1 and found.loss not in LOSSES
    if own_regression or (found.loss == "mse" and isinstance(target, Tensor)):
        rows = np.unique(np.linspace(0, count - 1, TARGET_SAMPLES).astype(np.int64))
        values = []
        for batch in in_chunks(data.train, rows, 128):
            batch.require_finite()
            values.append(_by_output(batch.target))
        people = len(np.unique(data.linked.of_row[rows]))
        found.target_values = values[0].shape[1]
        found.target = Moments.of(torch.cat(values).cpu().numpy(), people, count)
    if found.loss == "bce" and (data.outputs or 0) > 2:
        raise InputError(f"training.loss: bce is for two classes, and the data has {data.outputs}")
    inputs = [*first.args, *first.kwargs.values()]
    if sizes_model and len(inputs) == 1 and isinstance(inputs[0], Tensor):
        found.shape = list(inputs[0].shape[1:])
        found.outputs = (found.loss not in ("mse", "bce") and data.outputs) or target[0].numel()
        if not data.outputs and found.loss not in ("mse", "bce") and not real:
            batches = in_chunks(data.train, np.arange(count), 1024)
            found.outputs = 1 + max(int(batch.target.max()) for batch in batches)
    return found


def _by_output(target: Tensor) -> Tensor:
    """Targets with one column a value. Sequences and maps give a few rows for each sample."""
    if target.ndim <= 2:
        return target.double().reshape(len(target), -1)
    rows = target.flatten(0, -2)
    return rows[:: max(1, len(rows) // (8 * len(target)))].double()


def agreed_spec(
    topology: Topology, preprocessing: dict[str, Any], peers: dict[str, DataSummary]
) -> DataSpec:
    """Combine all peers' descriptions."""
    (first_id, first), *_ = peers.items()
    # A peer that was handed its model tells no shape.
    shape = next((peer.shape for peer in peers.values() if peer.shape), None)
    for peer, other in peers.items():
        for what, ours, theirs in (
            ("sample shape", first.shape or shape, other.shape or shape),
            ("loss that the targets call for", first.loss, other.loss),
            ("number of target values", first.target_values, other.target_values),
        ):
            if ours != theirs:
                raise InputError(f"the {what} differs: {ours} at {first_id}, {theirs} at {peer}")
    counts = [peer.samples for peer in peers.values()]
    target = Moments.pooled(peer.target for peer in peers.values())
    return DataSpec(
        preprocessing=preprocessing,
        samples={peer: summary.samples for peer, summary in peers.items()},
        shape=shape,
        outputs=max(peer.outputs or 0 for peer in peers.values()) or None,
        loss=first.loss,
        batch_size=_batch_size(topology, sum(counts) // len(counts)),
        target_mean=target.mean,
        target_scale=math.sqrt(np.mean(target.variance or 0)) or 1.0,
        real_targets=first.real,
        people={peer: summary.people for peer, summary in peers.items()},
    )


def _batch_size(topology: Topology, samples_a_peer: int) -> int | None:
    wanted = topology.training.batch_size
    if wanted == "auto":
        power = 1 << max(samples_a_peer // ITERATIONS_AN_EPOCH, 1).bit_length() - 1
        return min(max(power, BATCH_SIZES[0]), BATCH_SIZES[1])
    return None if wanted == "full" else wanted
