"""What all peers agree on about the data before the first step."""

import math
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dasgd_node.errors import InputError
from dasgd_node.tasks.batches import in_chunks
from dasgd_node.tasks.data.source import LocalData
from dasgd_node.topology.schema import Topology

# The samples from which a regression target's scale is estimated.
TARGET_SAMPLES = 2048
BATCH_SIZES = (8, 128)
ITERATIONS_AN_EPOCH = 32


class Description(BaseModel):
    """What a peer tells the others about its encoded samples."""

    model_config = ConfigDict(allow_inf_nan=False)

    samples: int
    shape: list[int] | None
    outputs: int | None
    loss: str
    target_mean: list[float] = []
    target_variance: list[float] = []


class Terms(BaseModel):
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

    @property
    def epoch(self) -> float:
        """The iterations in which the network sees as many samples as it has."""
        counts = self.samples.values()
        return sum(counts) / sum(min(count, self.batch_size or count) for count in counts)


def describe(data: LocalData, loss: str | None, sizes_model: bool) -> Description:
    """Look at a peer's data. Only a built-in model needs to know the input shape and classes."""
    count = len(data.train)
    first = next(in_chunks(data.train, np.arange(1), 1))
    target = first.target
    real = isinstance(target, Tensor) and target.is_floating_point()
    found = Description(
        samples=count, shape=None, outputs=None, loss=loss or ("mse" if real else "cross_entropy")
    )
    if found.loss == "mse" and isinstance(target, Tensor) and target.ndim <= 2:
        rows = np.unique(np.linspace(0, count - 1, TARGET_SAMPLES).astype(np.int64))
        values = []
        for batch in in_chunks(data.train, rows, 128):
            batch.require_finite()
            values.append(batch.target.double().reshape(len(batch.rows), -1))
        variance, mean = torch.var_mean(torch.cat(values), dim=0, correction=0)
        found.target_mean, found.target_variance = mean.tolist(), variance.tolist()
    if sizes_model and len(first.args) == 1 and isinstance(first.args[0], Tensor):
        found.shape = list(first.args[0].shape[1:])
        found.outputs = data.outputs or target[0].numel()
        if not data.outputs and found.loss not in ("mse", "bce") and not real:
            batches = in_chunks(data.train, np.arange(count), 1024)
            found.outputs = 1 + max(int(batch.target.max()) for batch in batches)
    return found


def settle_terms(
    topology: Topology, preprocessing: dict[str, Any], peers: dict[str, Description]
) -> Terms:
    """Combine all peers' descriptions."""
    (first_id, first), *_ = peers.items()
    for peer, other in peers.items():
        for what, ours, theirs in (
            ("sample shape", first.shape, other.shape),
            ("loss that the targets call for", first.loss, other.loss),
            ("number of target values", len(first.target_mean), len(other.target_mean)),
        ):
            if ours != theirs:
                raise InputError(f"the {what} differs: {ours} at {first_id}, {theirs} at {peer}")
    counts = np.array([peer.samples for peer in peers.values()])
    shares = counts / counts.sum()
    means = np.array([peer.target_mean for peer in peers.values()])
    mean = shares @ means
    spread = shares @ (np.array([p.target_variance for p in peers.values()]) + (means - mean) ** 2)
    return Terms(
        preprocessing=preprocessing,
        samples={peer: told.samples for peer, told in peers.items()},
        shape=first.shape,
        outputs=max(peer.outputs or 0 for peer in peers.values()) or None,
        loss=first.loss,
        batch_size=_batch_size(topology, float(counts.mean())),
        target_mean=mean.tolist(),
        target_scale=(math.sqrt(spread.mean()) if spread.size else 0) or 1.0,
    )


def _batch_size(topology: Topology, samples_a_peer: float) -> int | None:
    wanted = topology.training.batch_size
    if wanted == "auto":
        power = 2 ** math.floor(math.log2(samples_a_peer / ITERATIONS_AN_EPOCH))
        return int(min(max(power, BATCH_SIZES[0]), BATCH_SIZES[1]))
    return None if wanted == "full" else wanted
