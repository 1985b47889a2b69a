"""One peer's model and data, from the topology's words to a Learner."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dasgd_node.data.batches import Samples, held_out_rows, in_chunks, secretly_held_out_rows
from dasgd_node.data.card import CARD, CODE, OWN_CLASSES, Card, format_for
from dasgd_node.data.catalogue import read_source
from dasgd_node.data.factories import sources_of
from dasgd_node.data.noisy_counts import as_private
from dasgd_node.data.people import People
from dasgd_node.data.seeds import derive
from dasgd_node.data.source import LocalData, Source
from dasgd_node.data.spec import (
    DataSpec,
    DataSummary,
    add_noisy_targets,
    agreed_spec,
    by_number,
    summarise,
    with_known_labels,
)
from dasgd_node.errors import InputError
from dasgd_node.models.blueprint import Blueprint
from dasgd_node.models.devices import pick_device
from dasgd_node.objective.flat import digest, shapes_of
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.losses import Measure, measures
from dasgd_node.objective.preparation import AS_WRITTEN, PRIVATE, TUNED
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.schema import Topology

# A Dataset is known again by this many of its first samples.
NAMING_SAMPLES = 16


@dataclass(frozen=True)
class Given:
    """Python objects that take the place of the topology's settings. The model is trained on."""

    model: nn.Module | None = None
    source: Source | None = None
    loss: Measure | None = None
    metric: Measure | None = None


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
        self._blueprint = Blueprint(topology.model, topology.folder, given.model)
        early = not self._blueprint.needs_sizes
        self._model = self._blueprint.build(topology.training.seed) if early else None
        # Copied now, since the files may be edited while the run goes on.
        self._factory = None if given.model is not None else topology.model.factory
        self._code = sources_of(self._factory, topology.folder) if self._factory else {}
        self.shapes = {} if self._model is None else shapes_of(self._model)

    def negotiate(self, gate: Gate) -> DataSpec:
        """Agree with all peers on what the data means."""
        private = as_private(gate)
        if private and self._data.limit and (self._given.source or not self._data.is_public):
            raise InputError(
                "data.limit cannot be private, as whether a row is used would depend on other "
                "people's rows; drop the key, and shorten the data itself if need be"
            )
        own = self._source.shared_settings() | {"classes": str(self._data.classes)}
        for peer, theirs in gate.share(Fact.SETTINGS, own, dict[str, str]).items():
            if key := next((key for key in own | theirs if own.get(key) != theirs.get(key)), None):
                raise InputError(
                    f"data.{key} must be the same everywhere, but is {own.get(key, 'another')} "
                    f"at {self._peer_id} and {theirs.get(key, 'another')} at {peer}"
                )
        preprocessing = self._preprocessing(gate)
        loss = "given" if self._given.loss else self._topology.training.loss
        data = self._open(preprocessing)
        summary = summarise(data, loss, sizes_model=self._model is None, private=bool(private))
        summaries = gate.share(Fact.SIZES, summary, DataSummary)
        spec = agreed_spec(self._topology, preprocessing, summaries)
        if private:
            add_noisy_targets(spec, data, private, summary.target_values)
            self._allocate(spec, private)
        elif self._topology.training.batch_size == "auto":
            # Only the model shows whether it is heavy enough to want a smaller one.
            wanted = self.learner(spec).samples.batch_size
            spec.batch_size = min(
                spec.batch_size or 0, max(gate.share(Fact.SIZES, wanted, PositiveInt).values())
            )
        return spec

    def learner(self, spec: DataSpec) -> Learner:
        """Built once, since that changes the model. Only the batch and plan may differ later."""
        basis = spec.model_copy(update={"batch_size": None, "allocation": None})
        if self._learner is None or self._learner[0] != basis:
            self._learner = basis, self._new_learner(spec)
        return self._learner[1]

    def exports(self, spec: DataSpec) -> dict[str, bytes]:
        """The files, by path in the run folder, that predictions need beside the weights."""
        classes = spec.preprocessing.get("classes")
        card = Card(
            format=format_for(spec.preprocessing.get("inputs"), self._topology.model.name),
            name=self._topology.model.name if self._given.model is None else GIVEN,
            factory=self._factory,
            shape=spec.shape,
            outputs=spec.outputs,
            loss=spec.loss,
            regression=spec.loss == "mse"
            or (spec.real_targets and spec.loss not in ("bce", "cross_entropy")),
            classes=classes,
            inputs=spec.preprocessing.get("inputs"),
        )
        files = {f"{CODE}/{name}": source for name, source in self._code.items()}
        if own := self._source.own_class_names(classes or []):
            files[OWN_CLASSES] = json.dumps(own, indent=2).encode() + b"\n"
        return (
            files | self._blueprint.files | {CARD: card.model_dump_json(indent=2).encode() + b"\n"}
        )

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
        preprocessing = self._source.agree(gate, self._emulated)
        if self._data.classes and "classes" not in preprocessing:
            return preprocessing | {"classes": by_number(self._data.classes)}
        return preprocessing

    def _held_out(self, spec: DataSpec, data: LocalData, seed: int) -> np.ndarray:
        if spec.private:
            if self._secret is None:
                raise ValueError("a private run's task needs a secret")
            return secretly_held_out_rows(data, spec.held_out_share[self._peer_id], self._secret)
        tunes = self._topology.algorithm.spec.self_tuning
        if spec.batch_size is None or not (tunes or self._topology.settles):
            return np.zeros(len(data.train), bool)
        return held_out_rows(
            data.linked if spec.people else People.one_a_row(len(data.train)), seed
        )

    def _new_learner(self, spec: DataSpec) -> Learner:
        topology, training = self._topology, self._topology.training
        model = self._model
        if model is None:
            model = self._blueprint.build(
                training.seed, spec.shape, spec.outputs, spec.preprocessing
            )
        seed = derive(training.seed, topology.ids.index(self._peer_id))
        noisy = spec.batch_size is not None
        tunes = topology.algorithm.spec.self_tuning
        data = self._open(spec.preprocessing)
        samples = Samples(data, spec.batch_size, self._held_out(spec, data, seed), seed)
        loss, metric = self._given.loss or spec.loss, self._given.metric or training.metric
        scores = measures(loss, metric, topology.folder)
        passes = PRIVATE if spec.private else TUNED if tunes and noisy else AS_WRITTEN
        return Learner(model, samples, scores, spec, training, self.device, passes, seed)

    def _open(self, preprocessing: dict[str, object]) -> LocalData:
        if self._opened is None or self._opened[0] != preprocessing:
            data = with_known_labels(self._source.open(preprocessing), preprocessing)
            self._opened = preprocessing, data
        if not len(self._opened[1].train):
            raise InputError("its data has no samples; give it some, or take it out of the peers")
        return self._opened[1]
