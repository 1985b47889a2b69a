"""One peer's model and data, from the topology's words to a Learner."""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import nn

from dasgd_node.errors import InputError
from dasgd_node.tasks.blueprint import Blueprint
from dasgd_node.tasks.card import CARD, CODE, Card
from dasgd_node.tasks.data.catalogue import read_source
from dasgd_node.tasks.data.source import Gather, LocalData, Source
from dasgd_node.tasks.devices import pick_device
from dasgd_node.tasks.factories import sources_of
from dasgd_node.tasks.flat import shapes_of
from dasgd_node.tasks.learner import Learner
from dasgd_node.tasks.losses import Measure, measures
from dasgd_node.tasks.samples import Samples
from dasgd_node.tasks.seeds import derive
from dasgd_node.tasks.terms import Description, Terms, describe, settle_terms
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.schema import Topology


@dataclass(frozen=True)
class Given:
    """Python objects that take the place of the topology's settings. The model is trained on."""

    model: nn.Module | None = None
    source: Source | None = None
    loss: Measure | None = None
    metric: Measure | None = None


class Task:
    """Does at once all that needs no other peer, so that bad input fails before any waiting."""

    def __init__(self, topology: Topology, peer_id: str, given: Given, local_index: int) -> None:
        self._topology, self._peer_id, self._given = topology, peer_id, given
        dtype = getattr(torch, topology.training.dtype)
        self.device = pick_device(topology.peer(peer_id).device, dtype, local_index)
        self._source = given.source or read_source(topology, peer_id)
        self._opened: tuple[dict[str, object], LocalData] | None = None
        self._learner: tuple[Terms, Learner] | None = None
        self._blueprint = Blueprint(topology.model, topology.folder, given.model)
        early = not self._blueprint.needs_sizes
        self._model = self._blueprint.build(topology.training.seed) if early else None
        # Copied now, since the files may be edited while the run goes on.
        self._factory = None if given.model is not None else topology.model.factory
        self._code = sources_of(self._factory, topology.folder) if self._factory else {}
        self.shapes = {} if self._model is None else shapes_of(self._model)

    def negotiate(self, gather: Gather) -> Terms:
        """Agree with all peers on what the data means."""
        own = self._source.manner()
        for peer, theirs in gather(own, dict[str, str]).items():
            if key := next((key for key in own | theirs if own.get(key) != theirs.get(key)), None):
                raise InputError(
                    f"data.{key} must be the same everywhere, but is {own.get(key, 'another')} "
                    f"at {self._peer_id} and {theirs.get(key, 'another')} at {peer}"
                )
        preprocessing = self._source.agree(gather)
        loss = "given" if self._given.loss else self._topology.training.loss
        told = describe(self._open(preprocessing), loss, sizes_model=self._model is None)
        terms = settle_terms(self._topology, preprocessing, gather(told, Description))
        if self._topology.training.batch_size == "auto":
            # Only the model shows whether it is heavy enough to want a smaller one.
            wanted = self.learner(terms).samples.batch_size
            terms.batch_size = min(terms.batch_size or 0, max(gather(wanted, PositiveInt).values()))
        return terms

    def learner(self, terms: Terms) -> Learner:
        """Built once, since that changes the model. Only the batch size may differ afterwards."""
        basis = terms.model_copy(update={"batch_size": None})
        if self._learner is None or self._learner[0] != basis:
            self._learner = basis, self._new_learner(terms)
        return self._learner[1]

    def exports(self, terms: Terms) -> dict[str, bytes]:
        """The files, by path in the run folder, that predictions need beside the weights."""
        classes = terms.preprocessing.get("classes")
        card = Card(
            name=self._topology.model.name if self._given.model is None else GIVEN,
            factory=self._factory,
            shape=terms.shape,
            outputs=terms.outputs,
            loss=terms.loss,
            regression=terms.loss == "mse"
            or (terms.real_targets and terms.loss not in ("bce", "cross_entropy")),
            classes=classes,
            inputs=terms.preprocessing.get("inputs"),
        )
        code = {f"{CODE}/{name}": source for name, source in self._code.items()}
        return code | {CARD: card.model_dump_json(indent=2).encode() + b"\n"}

    def _new_learner(self, terms: Terms) -> Learner:
        topology, training = self._topology, self._topology.training
        model = self._model
        if model is None:
            model = self._blueprint.build(training.seed, terms.shape, terms.outputs)
        seed = derive(training.seed, topology.ids.index(self._peer_id))
        noisy = terms.batch_size is not None
        auto = topology.algorithm.name == "auto"
        holds_out = noisy and (auto or topology.settles)
        samples = Samples(self._open(terms.preprocessing), terms.batch_size, holds_out, seed)
        loss, metric = self._given.loss or terms.loss, self._given.metric or training.metric
        scores = measures(loss, metric, topology.folder)
        plain = not (auto and noisy)
        return Learner(model, samples, scores, terms, training, self.device, plain, seed)

    def _open(self, preprocessing: dict[str, object]) -> LocalData:
        if self._opened is None or self._opened[0] != preprocessing:
            self._opened = preprocessing, self._source.open(preprocessing)
        if not len(self._opened[1].train):
            raise InputError("its data has no samples; give it some, or take it out of the peers")
        return self._opened[1]
