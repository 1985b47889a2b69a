"""One peer's model and data, from the topology's words to a Learner."""

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dasgd_node.data.batches import Batch, Samples, held_out_rows, in_chunks, secretly_held_out_rows
from dasgd_node.data.card import CARD, CODE, COX, OWN_CLASSES, RECONSTRUCTION, Card, format_for
from dasgd_node.data.catalogue import read_source
from dasgd_node.data.earlier import EarlierRun, finished_folder
from dasgd_node.data.factories import load_function, sources_of
from dasgd_node.data.noisy_counts import as_private
from dasgd_node.data.people import People
from dasgd_node.data.seeds import derive, seed_everything
from dasgd_node.data.source import LocalData, Source
from dasgd_node.data.spec import (
    OWN_LOSSES,
    DataSpec,
    DataSummary,
    LossChoice,
    add_noisy_classes,
    add_noisy_scale,
    agreed_spec,
    by_number,
    largest_label,
    require_fit,
    shared_seat,
    summarise,
    with_known_labels,
)
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.autoencoder import AutoencoderBlueprint
from dasgd_node.models.blueprint import Blueprint
from dasgd_node.models.devices import pick_device
from dasgd_node.objective.class_weights import agree_on_weights
from dasgd_node.objective.flat import digest, is_lazy, shapes_of
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.losses import Measure, Metrics, is_distance, measures
from dasgd_node.objective.preparation import (
    AS_WRITTEN,
    FEW_ROWS,
    PRIVATE,
    TUNED,
    continuing,
    labels_of,
    made_up,
)
from dasgd_node.objective.steps import Step, StepFunction, has_one_logit, own_loss
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.schema import Seat, Topology

log = logging.getLogger("dasgd")

# A Dataset is known again by this many of its first samples.
NAMING_SAMPLES = 16
# The samples from which a peer estimates how many labels count in one.
COUNTED_SAMPLES = 64


@dataclass(frozen=True)
class Given:
    """Python objects that take the place of the topology's settings. The model is trained on."""

    model: nn.Module | None = None
    source: Source | None = None
    loss: Measure | None = None
    metric: Metrics = None
    step: StepFunction | None = None
    # A finished run, whose model this one starts from.
    start_from: Path | None = None


class Task:
    """Does at once all that needs no other peer, so that bad input fails before any waiting.

    Under privacy, `secret` decides who is held out. It must stay on this device, and be the same
    when the run resumes. `emulated` says that all peers run on this machine.
    """

    def __init__(
        self,
        topology: Topology,
        peer_id: str,
        given: Given,
        local_index: int,
        secret: bytes | None = None,
        emulated: bool = False,
    ) -> None:
        self._topology, self._peer_id, self._given = topology, peer_id, given
        self._secret, self._emulated = secret, emulated
        self._data = topology.data_of(topology.peer(peer_id))
        dtype = getattr(torch, topology.training.dtype)
        self.device = pick_device(topology.peer(peer_id).device, dtype, local_index)
        self._source = given.source or read_source(topology, peer_id)
        self._opened: tuple[dict[str, object], LocalData] | None = None
        self._learner: tuple[DataSpec, Learner] | None = None
        # A model that was built for the data's sizes, until a Learner takes it.
        self._sized: nn.Module | None = None
        self._loss, self._step = _loss_and_step(topology, given)
        if (key := self._data.own_loss_key) and (self._loss or self._step):
            raise InputError(f"{key} brings its own loss; drop `loss` or `step`")
        start = given.start_from and finished_folder(given.start_from, peer_id, bool(secret))
        blueprint = AutoencoderBlueprint if self._data.task == "anomaly" else Blueprint
        self._blueprint = blueprint(topology.model, topology.folder, given.model, start)
        # Whether this peer's model is an earlier run's, which the others then take.
        self.continues = self._blueprint.earlier is not None
        early = not self._blueprint.needs_sizes
        self._model = self._blueprint.build(topology.training.seed) if early else None
        # Copied now, since the files may be edited while the run goes on.
        self._factory = None if given.model is not None else topology.model.factory
        self._code = sources_of(self._factory, topology.folder) if self._factory else {}
        self.shapes = {} if self._model is None or is_lazy(self._model) else shapes_of(self._model)

    def negotiate(self, gate: Gate) -> DataSpec:
        """Agree with all peers on what the data means."""
        private, own = as_private(gate), self.data_settings(gate.private)
        for peer, theirs in gate.share(Fact.SETTINGS, own, dict[str, str]).items():
            if key := next((key for key in own | theirs if own.get(key) != theirs.get(key)), None):
                raise InputError(
                    f"data.{key} must be the same everywhere, but is {own.get(key, 'another')} "
                    f"at {self._peer_id} and {theirs.get(key, 'another')} at {peer}"
                )
        preprocessing = self._preprocessing(gate)
        data, ignore = self._open(preprocessing), self._topology.training.ignore_index
        summary = self._summary(data, bool(private))
        summaries = gate.share(Fact.SIZES, summary, DataSummary)
        spec = agreed_spec(self._topology, preprocessing, summaries)
        if private and not spec.outputs and any(peer.uncounted for peer in summaries.values()):
            add_noisy_classes(spec, data, private, ignore)
        self._agree_on_loss(spec, data, gate)
        spec.class_weights = agree_on_weights(spec, data, self._topology.training, gate)
        if private and summary.target_values and spec.loss not in OWN_LOSSES:
            add_noisy_scale(spec, data, private, summary.target_values)
        if private:
            self._allocate(spec, private)
        elif self._topology.training.batch_size == "auto":
            # Only the model shows whether it is heavy enough to want a smaller one.
            wanted = self.learner(spec).samples.batch_size
            spec.batch_size = min(
                spec.batch_size or 0, max(gate.share(Fact.SIZES, wanted, PositiveInt).values())
            )
        return spec

    def data_settings(self, private: bool) -> dict[str, str]:
        """The keys of `data` that all sites must have alike."""
        if private and self._data.limit and (self._given.source or not self._data.is_public):
            raise InputError(
                "data.limit cannot be private, as whether a row is used would depend on other "
                "people's rows; drop the key, and shorten the data itself if need be"
            )
        return self._source.shared_settings() | {"classes": str(self._data.classes)}

    def arrival(self, spec: DataSpec, seats: Mapping[str, Seat]) -> DataSummary:
        """What this site tells a run that has begun without it. `seats` are the other sites'."""
        if not self._given.source and (self._data.factory or self._data.is_public):
            seat = self._topology.seat(self._peer_id)
            if overlap := shared_seat(seat, seats, bool(self._data.factory)):
                if spec.private:
                    raise InputError(f"{overlap}; a person who counts twice loses privacy")
                log.warning("%s", overlap, extra={"peer": self._peer_id})
        self._source.admit(spec.preprocessing)
        summary = self._summary(self._open(spec.preprocessing), spec.private)
        require_fit(spec, summary)
        return summary

    def learner(self, spec: DataSpec) -> Learner:
        """Built once, since that changes the model. Only the batch and plan may differ later."""
        basis = spec.model_copy(update={"batch_size": None, "allocation": None})
        if self._learner is None or self._learner[0] != basis:
            self._learner = basis, self._new_learner(spec)
        return self._learner[1]

    def exports(self, spec: DataSpec) -> dict[str, bytes]:
        """The files, by path in the run folder, that predictions need beside the weights."""
        classes, targets = spec.preprocessing.get("classes"), spec.preprocessing.get("targets")
        plain = not targets and spec.loss not in (COX, RECONSTRUCTION)
        card = Card(
            format=format_for(spec.preprocessing.get("inputs"), self._topology.model.name, plain),
            name=self._topology.model.name if self._given.model is None else GIVEN,
            factory=self._factory,
            shape=spec.shape,
            outputs=spec.outputs,
            loss=spec.scored_as,
            regression=spec.loss == "mse"
            or (spec.real_targets and spec.scored_as not in ("bce", "cross_entropy")),
            classes=classes,
            inputs=spec.preprocessing.get("inputs"),
            target=None if targets else spec.preprocessing.get("target"),
            targets=targets,
            event=spec.preprocessing.get("event"),
        )
        files = {f"{CODE}/{name}": source for name, source in self._code.items()}
        if own := self._source.own_class_names(classes or []):
            files[OWN_CLASSES] = json.dumps(own, indent=2).encode() + b"\n"
        return (
            files | self._blueprint.files | {CARD: card.model_dump_json(indent=2).encode() + b"\n"}
        )

    def reading(self) -> list[tuple[str, str]]:
        """How this device's files and columns are read. None of it leaves the device."""
        return self._source.reading()

    def data_names(self) -> list[str]:
        """What this device's data is known by from run to run. None of it leaves the device."""
        if names := self._source.names():
            return names
        train = self._source.open({}).train
        batches = in_chunks(train, np.arange(min(len(train), NAMING_SAMPLES)), NAMING_SAMPLES)
        parts = tree_leaves([(batch.args, batch.kwargs) for batch in batches])
        content = digest(part for part in parts if isinstance(part, Tensor))
        if self._given.source:
            return [content]
        return [content, self._data.name or f"{self._data.factory} in {self._topology.folder}"]

    def _summary(self, data: LocalData, private: bool) -> DataSummary:
        training, sizes_model = self._topology.training, self._model is None
        # Which of the built-in losses the targets suggest also sizes a model that has its own.
        name = "given" if self._given.loss else None if training.loss == "model" else training.loss
        distance = partial(is_distance, self._loss) if callable(self._loss) else lambda _: False
        summary = summarise(data, name, sizes_model, private, distance, training.ignore_index)
        return summary.model_copy(update={"seat": self._topology.seat(self._peer_id)})

    def _agree_on_loss(self, spec: DataSpec, data: LocalData, gate: Gate) -> None:
        """Replace the loss that the targets suggest, where the models call for another."""
        own = self._loss_choice(spec, data)
        choices = gate.share(Fact.SETTINGS, own, LossChoice)
        for peer, choice in choices.items():
            if choice.loss != own.loss:
                raise InputError(
                    f"the loss that the model calls for differs: {own.loss} at {gate.me}, "
                    f"{choice.loss} at {peer}"
                )
        spec.loss = own.loss
        spec.in_training = any(choice.in_training for choice in choices.values())
        spec.reading = next((choice.reading for choice in choices.values() if choice.reading), None)
        if spec.loss in OWN_LOSSES:
            spec.target_mean, spec.target_scale, spec.target_scales = [], 1.0, []
        elif self._topology.training.ignore_index is not None and spec.loss != "cross_entropy":
            raise InputError(
                "training.ignore_index is for cross_entropy, the model's own loss or a step; "
                "drop it, or leave those labels out in a loss of your own"
            )
        if spec.scored_as == "cross_entropy" and not spec.private:
            counts = gate.share(Fact.SIZES, self._labels_a_sample(spec, data), NonNegativeFloat)
            total = math.fsum(count * spec.samples[peer] for peer, count in counts.items())
            spec.labels_a_sample = total / sum(spec.samples.values())

    def _loss_choice(self, spec: DataSpec, data: LocalData) -> LossChoice:
        model = self._model
        if model is None:
            seed = self._topology.training.seed
            model = self._blueprint.build(seed, spec.shape, spec.outputs, spec.preprocessing)
            self._sized = model
            weighted = self._topology.training.class_weights and spec.preprocessing.get("classes")
            adjusted = spec.loss == "mse" or weighted
            if self._topology.model.from_hub and adjusted and not self._step:
                # Its own loss is the same, but would leave targets unscaled and classes unweighted.
                return LossChoice(loss=spec.loss)
        self._complete(model, data, spec.private)
        batch = _few_rows(model, data, spec.private)
        if self._loss not in (None, "model") or self._data.own_loss_key:
            if batch.target is None:
                raise InputError(
                    "the samples have no target for the loss; make each (input, ..., target) or "
                    "a dict with `labels`, or give a `step` in place of the loss"
                )
            return LossChoice(loss=spec.loss)
        if choice := own_loss(model, self._step, batch, required=self._loss == "model"):
            if spec.private and not batch.is_plain:
                # Only tensors are made up, and nothing that is told may rest on the rest.
                choice.reading = None
            return choice
        if spec.loss == "cross_entropy" and model is self._model and has_one_logit(model, batch):
            self._require_two_classes(model, data, spec.private)
            return LossChoice(loss="bce")
        return LossChoice(loss=spec.loss)

    @torch.no_grad()
    def _complete(self, model: nn.Module, data: LocalData, private: bool) -> None:
        """Give lazy layers their shapes, and refuse tensors that cannot be exchanged."""
        if is_lazy(model):
            batch, step = _few_rows(model.eval(), data, private), Step(model, self._step)
            seed_everything(self._topology.training.seed)
            with blaming("the model cannot take a batch"):
                step.attempt(batch, False) if step.function else batch.through(model)
        shapes_of(model)

    def _require_two_classes(self, model: nn.Module, data: LocalData, private: bool) -> None:
        classes = data.outputs or (2 if private else 1 + largest_label(data, None))
        if classes > 2:
            raise InputError(
                f"the model gives one value a label, and the labels go up to {classes - 1}; "
                f"give it {classes} outputs, or set `loss: mse` if they are quantities"
            )
        if isinstance(list(model.modules())[-1], nn.Sigmoid):
            raise InputError(
                "the model ends in a Sigmoid, and the built-in loss takes logits; "
                "remove that layer, or give a loss of your own"
            )

    def _labels_a_sample(self, spec: DataSpec, data: LocalData) -> float:
        """An estimate, or zero where the labels need no counting."""
        training, count = self._topology.training, len(data.train)
        target = next(in_chunks(data.train, np.arange(1), 1)).target
        if not isinstance(target, Tensor) or target.is_floating_point():
            return 0.0
        if target.ndim < 2 and not spec.reading and training.ignore_index is None:
            return 0.0
        rows = np.unique(np.linspace(0, count - 1, COUNTED_SAMPLES).astype(np.int64))
        labels, batches = labels_of(spec, training), in_chunks(data.train, rows, 8)
        return max(sum(labels.count(batch.target) or 0 for batch in batches), 1) / len(rows)

    def _allocate(self, spec: DataSpec, gate: PrivateGate) -> None:
        """Plan a private run, which also decides its batch."""
        learner, training = self.learner(spec), self._topology.training
        own = learner.samples.test_people
        tested = sum(gate.share(Fact.SIZES, own, NonNegativeInt).values())
        people = list(spec.people.values())
        spec.allocation = gate.allocate(
            people, tested, learner.flat.size, training.iterations, training.epochs
        )
        spec.batch_size = max(round(spec.allocation.training.rate * sum(people) / len(people)), 1)

    def _preprocessing(self, gate: Gate) -> dict[str, Any]:
        card, grows = self._blueprint.earlier, self._blueprint.grows
        own = EarlierRun(inputs=card.inputs, classes=card.classes, grows=grows) if card else None
        held = gate.share(Fact.SETTINGS, own, EarlierRun | None).values()
        preprocessing = self._source.agree(gate, self._emulated, next(filter(None, held), None))
        if self._data.classes and "classes" not in preprocessing:
            return preprocessing | {"classes": by_number(self._data.classes)}
        return preprocessing

    def _held_out(self, spec: DataSpec, data: LocalData, seed: int) -> np.ndarray:
        if spec.private:
            if self._secret is None:
                raise ValueError("a private run's task needs a secret")
            return secretly_held_out_rows(data, spec.held_out_share[self._peer_id], self._secret)
        tunes = self._topology.algorithm.spec.self_tuning
        decides_the_end = spec.batch_size is not None and (tunes or self._topology.settles)
        asked_for = data.times is not None and data.test is None
        if not (decides_the_end or asked_for):
            return np.zeros(len(data.train), bool)
        people = data.linked if spec.people else People.one_a_row(len(data.train))
        return held_out_rows(people, seed, data.times)

    def _new_learner(self, spec: DataSpec) -> Learner:
        topology, training = self._topology, self._topology.training
        model, self._sized = self._sized if self._model is None else self._model, None
        if model is None:
            model = self._blueprint.build(
                training.seed, spec.shape, spec.outputs, spec.preprocessing
            )
        seed = derive(training.seed, topology.seat(self._peer_id)[0])
        noisy = spec.batch_size is not None
        tunes = topology.algorithm.spec.self_tuning
        data = self._open(spec.preprocessing)
        self._require_about_as_many(spec.samples[self._peer_id], len(data.train))
        self._complete(model, data, spec.private)
        samples = Samples(data, spec.batch_size, self._held_out(spec, data, seed), seed)
        loss, metric = self._given.loss or spec.loss, self._given.metric or training.metric
        scores = measures(loss, metric, topology.folder, spec.scored_as)
        if (spec.loss == "step") != (self._step is not None):
            raise InputError(f"the run began {'without' if self._step else 'with'} a `step`")
        step = Step(model, self._step, spec.in_training) if spec.loss in OWN_LOSSES else None
        passes = PRIVATE if spec.private else TUNED if tunes and noisy else AS_WRITTEN
        if (card := self._blueprint.earlier) and card.regression and _same_target(card, spec):
            passes = continuing(passes)
        learner = Learner(model, samples, scores, spec, training, self.device, passes, seed, step)
        level = logging.INFO if learner.model.device == self.device else logging.WARNING
        log.log(
            level, "computing on %s", learner.model.description(), extra={"peer": self._peer_id}
        )
        return learner

    def _require_about_as_many(self, then: int, now: int) -> None:
        """The run weighs this peer by the samples that it began with."""
        change = f"its data has changed since the run began, from {then:,} samples to {now:,}"
        if not then <= 2 * now <= 4 * then:
            raise InputError(f"{change}; restore it, or start a new run with another --out")
        if now != then:
            log.warning("%s", change, extra={"peer": self._peer_id})

    def _open(self, preprocessing: dict[str, object]) -> LocalData:
        if self._opened is None or self._opened[0] != preprocessing:
            ignore = self._topology.training.ignore_index
            data = with_known_labels(self._source.open(preprocessing), preprocessing, ignore)
            self._opened = preprocessing, data
        if not len(self._opened[1].train):
            raise InputError("its data has no samples; give it some, or take it out of the peers")
        return self._opened[1]


def _loss_and_step(
    topology: Topology, given: Given
) -> tuple[str | Measure | None, StepFunction | None]:
    """What the user has asked for, with their functions loaded."""
    training = topology.training
    loss: str | Measure | None = given.loss or training.loss
    if (given.step or training.step) and loss is not None:
        raise InputError("give a `loss` or a `step`, not both")
    if isinstance(loss, str) and ":" in loss:
        loss = load_function(loss, topology.folder)
    step = given.step or (load_function(training.step, topology.folder) if training.step else None)
    return loss, step


def _same_target(card: Card, spec: DataSpec) -> bool:
    """An older card names no target."""
    earlier = ", ".join(card.targets) if card.targets else card.target
    return not earlier or earlier.lower() == str(spec.preprocessing.get("target")).lower()


def _few_rows(model: nn.Module, data: LocalData, private: bool) -> Batch:
    """A batch for a model that is not yet prepared. Under privacy its values are made up."""
    batch = next(in_chunks(data.train, np.arange(min(len(data.train), FEW_ROWS)), FEW_ROWS))
    like = next((p for p in model.parameters() if p.dtype.is_floating_point), torch.empty(0))
    return (made_up(batch) if private else batch).to(like.device, like.dtype)
