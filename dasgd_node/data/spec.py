"""What all peers agree on about the data before the first step."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import Tensor

from dasgd_node.data.batches import held_out_share, in_chunks
from dasgd_node.data.datasets import MapDataset
from dasgd_node.data.moments import Moments, noisy_scales
from dasgd_node.data.noisy_counts import TARGETS_SHARE, NoisyCounter, noisy_class_count
from dasgd_node.data.source import Examples, LocalData
from dasgd_node.data.workers import Workers
from dasgd_node.errors import InputError
from dasgd_node.privacy.budget import Allocation
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.schema import Seat, Topology

# The samples from which a regression target's scale is estimated.
TARGET_SAMPLES = 2048
MAX_NUMBERED_CLASS = 1000
BATCH_SIZES = (8, 64)
ITERATIONS_AN_EPOCH = 32

# The losses that the user's code computes from a whole batch.
OWN_LOSSES = ("model", "step")

# What the output behind such a loss is to the labels: logits with the classes on the second axis,
# on the last, or on the last for the following position; or one logit a label.
Reading = Literal["classes", "tokens", "next tokens", "signs"]


class LossChoice(BaseModel):
    """The loss that a peer's model calls for. The rest is as in `DataSpec`."""

    loss: str
    reading: Reading | None = None
    in_training: bool = False


class DataSummary(BaseModel):
    """What a peer tells the others about its encoded samples."""

    model_config = ConfigDict(allow_inf_nan=False)

    samples: PositiveInt
    people: PositiveInt
    shape: list[int] | None
    outputs: int | None
    loss: str
    # Whether the targets are real numbers, and a regression's count a sample and scale.
    real: bool = False
    # Whether a model is sized by classes that privacy has withheld.
    uncounted: bool = False
    target_values: int = 0
    target: Moments = Moments()
    # Only under privacy, where nothing here depends on a sample's values.
    held_out_share: float | None = None
    seat: Seat = (0, 1)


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
    # Only under privacy: the chance that each of a peer's people is held out.
    held_out_share: dict[str, float] = {}
    allocation: Allocation | None = None
    # Of a loss in OWN_LOSSES. Some models have one only in training mode.
    reading: Reading | None = None
    in_training: bool = False
    # The labels that count in an average sample. Zero where batches are weighted by their rows.
    labels_a_sample: float = 0
    # Of targets that have names, and so units of their own. Their loss is at unit scale.
    target_scales: list[float] = []
    # For each class, or for each label's no and yes.
    class_weights: list[list[float]] = []
    # The seat with which each site read its data, and the sites that came after the run began.
    seats: dict[str, Seat] = {}
    joined: list[str] = []

    @property
    def founders(self) -> list[str]:
        """The sites that agreed on the rest. The length of an epoch stays as they made it."""
        return [site for site in self.samples if site not in self.joined]

    def with_site(self, site: str, summary: DataSummary) -> "DataSpec":
        """This with the sizes of a site that has come late."""
        changes: dict[str, Any] = {
            "joined": [*self.joined, site],
            "samples": self.samples | {site: summary.samples},
            "seats": self.seats | {site: summary.seat},
            "people": self.people and self.people | {site: summary.people},
        }
        if self.allocation:
            most = max(self.allocation.most_people, summary.people)
            changes["allocation"] = self.allocation.model_copy(update={"most_people": most})
            changes["held_out_share"] = self.held_out_share | {site: summary.held_out_share or 0.0}
        return self.model_copy(update=changes)

    def as_founded(self) -> dict[str, Any]:
        """All that `with_site` leaves alone."""
        grown = dict.fromkeys(("joined", "samples", "seats", "people", "held_out_share"), True)
        rest = self.model_dump(exclude={**grown, "allocation": {"most_people"}})
        return rest | {"samples": {site: self.samples[site] for site in self.founders}}

    @property
    def scored_as(self) -> str:
        """The built-in loss that reads the output alike, or else the loss itself."""
        if self.reading:
            return "bce" if self.reading == "signs" else "cross_entropy"
        return self.loss

    @property
    def private(self) -> bool:
        return bool(self.held_out_share)

    @property
    def epoch(self) -> float:
        """The iterations in which a sample is seen once, on average over the samples."""
        return float(self._epoch)

    def iterations(self, epochs: float) -> int:
        """The iterations that `epochs` take, with `epochs` read as the decimal that was typed."""
        return math.ceil(Fraction(str(epochs)) * self._epoch)

    def most_iterations(self, iterations: int | None, epochs: float | None) -> int | None:
        """The lower of the two budgets, if either is set."""
        return min(filter(None, [iterations, self.iterations(epochs or 0)]), default=None)

    @property
    def _epoch(self) -> Fraction:
        """Exact, since peers would stop at different iterations if their rounding differed."""
        if self.allocation:
            return 1 / Fraction(self.allocation.training.rate)
        counts = [self.samples[site] for site in self.founders]
        passes = (Fraction(n * n, min(n, self.batch_size or n)) for n in counts)
        return sum(passes, Fraction()) / sum(counts)


def summarise(
    data: LocalData,
    loss: str | None,
    sizes_model: bool,
    private: bool,
    is_distance: Callable[[Tensor], bool] = lambda target: False,
    ignore: int | None = None,
) -> DataSummary:
    """Look at a peer's data. Only a built-in model needs to know the input shape and classes.

    `is_distance` tells whether the user's loss wants outputs that equal targets like this one.
    """
    count = len(data.train)
    first = next(in_chunks(data.train, np.arange(1), 1))
    target = first.target
    real = isinstance(target, Tensor) and target.is_floating_point()
    found = DataSummary(
        samples=count,
        people=len(data.people if private else data.linked),
        shape=None,
        outputs=None,
        loss=loss or data.loss or ("mse" if real else "cross_entropy"),
        real=real,
        held_out_share=held_out_share(data) if private else None,
    )
    own_regression = real and target.numel() == 1 and is_distance(target)
    if own_regression or (found.loss == "mse" and isinstance(target, Tensor)):
        found.target_values = _by_output(target).shape[1]
        found.target = Moments() if private else _target_moments(data)
    if found.loss == "bce" and (data.outputs or 0) > 2:
        raise InputError(f"training.loss: bce is for two classes, and the data has {data.outputs}")
    inputs = [*first.args, *first.kwargs.values()]
    if sizes_model and len(inputs) == 1 and isinstance(inputs[0], Tensor):
        found.shape = list(inputs[0].shape[1:])
    if sizes_model and isinstance(target, Tensor):
        classifies = found.loss not in ("mse", "bce")
        found.outputs = (classifies and data.outputs) or target[0].numel()
        if not data.outputs and classifies and not real:
            found.outputs = None if private else 1 + largest_label(data, ignore)
            found.uncounted = private
    elif sizes_model:
        found.outputs = data.outputs
    return found


def largest_label(data: LocalData, ignore: int | None) -> int:
    return int(_largest_labels(data.train, 1024, ignore).max())


def _target_moments(data: LocalData) -> Moments:
    count = len(data.train)
    rows = np.unique(np.linspace(0, count - 1, TARGET_SAMPLES).astype(np.int64))
    values = []
    for batch in in_chunks(data.train, rows, 128):
        batch.require_finite()
        values.append(_by_output(batch.target))
    people = len(np.unique(data.linked.of_row[rows]))
    return Moments.of(torch.cat(values).cpu().numpy(), people, count)


def add_noisy_scale(spec: DataSpec, data: LocalData, gate: PrivateGate, values: int) -> None:
    """Complete `spec` with the scale of a regression's targets, of `values` a sample."""
    targets = np.concatenate(list(_targets_by_sample(data.train, values)))
    columns = list(np.moveaxis(targets, 2, 0))
    names: list[str] = spec.preprocessing.get("targets") or [spec.preprocessing.get("target", "")]
    wanted = spec.preprocessing.get("compare_targets", [])
    compared = {place: names[place] for place, compare in enumerate(wanted) if compare}
    # Telling a quantity from classes may have taken the rest.
    scales = noisy_scales(_counter(spec, data, gate), columns, 0.64 * TARGETS_SHARE, compared)
    spec.target_mean = [scale.mean for scale in scales]
    if spec.preprocessing.get("targets"):
        spec.target_scales = [scale.deviation for scale in scales]
    else:
        variance = math.fsum(scale.deviation * scale.deviation for scale in scales) / values
        spec.target_scale = math.sqrt(variance)


def add_noisy_classes(
    spec: DataSpec, data: LocalData, gate: PrivateGate, ignore: int | None
) -> None:
    """Complete `spec` with the number of classes, which `summarise` has withheld."""
    labels = _largest_labels(data.train, _unmixed_size(data.train), ignore)
    spec.outputs = noisy_class_count(_counter(spec, data, gate), labels)
    spec.preprocessing = spec.preprocessing | {"labels_below": spec.outputs}


def _counter(spec: DataSpec, data: LocalData, gate: PrivateGate) -> NoisyCounter:
    return NoisyCounter(gate, np.arange(len(data.train)), data.people, sum(spec.people.values()))


def with_known_labels(
    data: LocalData, preprocessing: dict[str, Any], ignore: int | None = None
) -> LocalData:
    """A Dataset, with the classes that were declared for it or released from it."""
    if data.outputs is None and preprocessing.get("classes"):
        return replace(data, outputs=len(preprocessing["classes"]))
    if not (count := preprocessing.get("labels_below")):
        return data
    unknown, test_unknown = (
        _largest_labels(part, _unmixed_size(part), ignore) >= count if part else None
        for part in (data.train, data.test)
    )
    return replace(data, outputs=count, unknown=unknown, test_unknown=test_unknown)


def by_number(classes: list[str]) -> list[str]:
    """Numbered classes keep their numbers, which the user's own model may rely on."""
    if not all(name.isascii() and name.isdigit() for name in classes):
        return classes
    spelt = {int(name): name for name in classes}
    if max(spelt) >= MAX_NUMBERED_CLASS:
        return classes
    return [spelt.get(number, str(number)) for number in range(max(spelt) + 1)]


def _unmixed_size(examples: Examples) -> int:
    """A batch size at which no sample affects another, as the user's own collating may let it."""
    return 1 if isinstance(examples, MapDataset | Workers) else 1024


def _largest_labels(examples: Examples, size: int, ignore: int | None) -> np.ndarray:
    largest = []
    for batch in in_chunks(examples, np.arange(len(examples)), size):
        labels = batch.target.reshape(len(batch.rows), -1).long()
        largest.append((labels if ignore is None else labels * (labels != ignore)).amax(1))
    return torch.cat(largest).cpu().numpy()


def _targets_by_sample(examples: Examples, values: int) -> Iterator[np.ndarray]:
    """Targets as (samples, places, values). Sequences and maps are read at eight places."""
    for batch in in_chunks(examples, np.arange(len(examples)), _unmixed_size(examples)):
        batch.require_finite()
        if _by_output(batch.target).shape[1] != values:
            raise InputError("under privacy, all targets must have the same number of values")
        target = batch.target.reshape(len(batch.rows), -1, values)
        places = np.linspace(0, target.shape[1] - 1, 8 if batch.target.ndim > 2 else 1)
        yield target[:, places.astype(np.int64)].double().cpu().numpy()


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
    scales = target.deviation if preprocessing.get("targets") else []
    return DataSpec(
        preprocessing=preprocessing,
        samples={peer: summary.samples for peer, summary in peers.items()},
        shape=shape,
        outputs=max(peer.outputs or 0 for peer in peers.values()) or None,
        loss=first.loss,
        batch_size=_batch_size(topology, sum(counts) // len(counts)),
        target_mean=target.mean,
        target_scale=1.0 if scales else math.sqrt(np.mean(target.variance or 0)) or 1.0,
        target_scales=scales,
        real_targets=first.real,
        held_out_share={
            peer: summary.held_out_share
            for peer, summary in peers.items()
            if summary.held_out_share is not None
        },
        people={peer: summary.people for peer, summary in peers.items()},
        seats={peer: summary.seat for peer, summary in peers.items()},
    )


def require_fit(spec: DataSpec, own: DataSummary) -> None:
    """Refuse a late site's samples unless the run's model takes them."""
    fewer_classes = own.loss != "mse" and (own.outputs or 0) < (spec.outputs or 0)
    # The model, and not the targets, may have called for the run's loss.
    loss = None if spec.loss in (*OWN_LOSSES, "bce") else spec.loss
    for what, here, there in (
        ("sample shape", own.shape, spec.shape),
        ("loss that the targets call for", own.loss, loss),
        ("number of target values", own.target_values, len(spec.target_mean)),
        ("number of classes or outputs", None if fewer_classes else own.outputs, spec.outputs),
    ):
        if here and there and here != there:
            raise InputError(f"the {what} is {here} here, and {there} in the run")


def shared_seat(seat: Seat, others: Mapping[str, Seat], by_factory: bool) -> str | None:
    """Why a late site's share of the data may overlap another's, if its seat shows that.

    A factory may read each device's own files, so only the same index counts against it.
    """
    if twin := next((site for site, other in others.items() if other[0] == seat[0]), None):
        return (
            f"it has the index {seat[0]} among the sites, as {twin} has, so both may load the same "
            "samples; list it at a place in `peers` that no other site began in"
        )
    if not by_factory and any(other[1] != seat[1] for other in others.values()):
        return "the data set was shared out among another number of sites, so the shares overlap"
    return None


def _batch_size(topology: Topology, samples_a_peer: int) -> int | None:
    wanted = topology.training.batch_size
    if wanted == "auto":
        power = 1 << max(samples_a_peer // ITERATIONS_AN_EPOCH, 1).bit_length() - 1
        return min(max(power, BATCH_SIZES[0]), BATCH_SIZES[1])
    return None if wanted == "full" else wanted
