"""A node's copy of the run: its learner, the algorithm's state and the ledger."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dasgd_node.algorithm.catalogue import choose_method
from dasgd_node.algorithm.method import Problem
from dasgd_node.algorithm.pace import Pace
from dasgd_node.algorithm.settling import Stopping
from dasgd_node.data.spec import DataSpec
from dasgd_node.node.record import Header, Ledger, Own, Record
from dasgd_node.objective.learner import Learner
from dasgd_node.topology.schema import Topology

# Iterations between evaluations: an epoch within these bounds, or a fixed number at full batch.
REVIEW_BOUNDS = (10, 250)
FULL_BATCH_REVIEW = 50
# Settling gets ten, so that it shows in the metrics, unless they would be this much denser.
MOST_DENSER = 3
# The model changes fastest at first, so the first few intervals are halved, if they are long.
HALVED, HALVED_FROM = 3, 128

Kinds = dict[str, dict[str, Tensor]]


class Replica:
    """Starts at the model's initial weights, and can be turned into a record and back."""

    def __init__(self, topology: Topology, terms: DataSpec, learner: Learner, own: Own) -> None:
        self.learner, self.own = learner, own
        if terms.batch_size:
            learner.samples.resize(terms.batch_size)
        self.ledger, self.pace = Ledger(terms=terms), Pace()
        training, exact = topology.training, terms.batch_size is None
        problem = Problem(topology.algorithm, exact, learner.flat, terms.epoch, learner.precision)
        self.method, self.training = choose_method(problem), training
        self.state = self.method.initial(learner.flat.read())
        budgets = [
            training.iterations,
            training.epochs and math.ceil(training.epochs * terms.epoch),
        ]
        budget = min((int(budget) for budget in budgets if budget), default=None)
        self.stopping = Stopping(
            topology.algorithm.tau, topology.settles, exact, budget, terms.epoch
        )
        each_epoch = min(max(round(terms.epoch), REVIEW_BOUNDS[0]), REVIEW_BOUNDS[1])
        self._usual_review = FULL_BATCH_REVIEW if exact else each_epoch
        self._chosen_review = training.evaluate_every

    def review_is_due(self) -> bool:
        progress, every = self.state.progress, self._chosen_review or self._usual_review
        if not self._chosen_review and every >= HALVED_FROM and progress.iteration < HALVED * every:
            every //= 2
        if self._chosen_review or progress.settle_from is None or progress.settle_until is None:
            return progress.iteration % every == 0
        tenth = (progress.settle_until - progress.settle_from) // 10
        every = max(min(every, tenth), every // MOST_DENSER, REVIEW_BOUNDS[0])
        # Counted back from the end, so that the last one sees where the model came to rest.
        return (progress.settle_until - progress.iteration) % every == 0

    def commit(self, view: int) -> None:
        """Note a change that every member of the view makes."""
        self.ledger.commits += 1
        self.ledger.view = view

    def record(self, own: bool, frozen: bool) -> Record:
        """The state, with or without this peer's own part and the frozen weights."""
        kinds = self._model_tensors(own, frozen)
        if not self.ledger.finished:
            kinds["shared"] = {name: _compact(v) for name, v in self.state.shared.items()}
            kinds["correction"] = self.state.corrections if own else {}
        return self._record(kinds, self.own if own else None)

    def model_record(self, frozen: bool) -> Record:
        """x and the buffers, and the frozen weights if asked."""
        return self._record(self._model_tensors(own=False, frozen=frozen), None)

    def buffer_record(self) -> Record:
        return self._record({"buffer": self.learner.flat.buffers()}, None)

    def restore(self, record: Record, own: bool = True) -> None:
        """Take over a record. If it does not fit, raise ValueError and change nothing."""
        header, state, norms = record.header, self.state, self.learner.norms
        kinds = self._model_tensors(own, bool(record.of_kind("frozen")))
        self._load(record, kinds if header.ledger.finished else kinds | {"shared": state.shared})
        corrections = record.of_kind("correction").items()
        state.corrections = {name: part.to(state.x, copy=True) for name, part in corrections}
        state.progress, self.ledger = header.progress, header.ledger
        if not own:
            self.own.tracking = False
            norms.forget()
        norms.refresh()

    def restore_model(self, record: Record) -> None:
        self._load(record, self._model_tensors(own=False, frozen=bool(record.of_kind("frozen"))))

    def restore_buffers(self, record: Record) -> None:
        self._load(record, {"buffer": self.learner.flat.buffers()})

    def largest_parcel(self) -> int:
        """A bound on the bytes of tensors that a neighbour has reason to send in one round."""
        kinds = self._model_tensors(own=True, frozen=True) | {"shared": self.state.shared}
        return sum(tensor.nbytes for named in kinds.values() for tensor in named.values())

    def _model_tensors(self, own: bool, frozen: bool) -> Kinds:
        flat, norms = self.learner.flat, self.learner.norms
        kinds = {"shared": {"x": self.state.x}, "buffer": flat.buffers()}
        if frozen:
            kinds["frozen"] = flat.frozen
        if own:
            kinds["norms"] = {"averages": norms.averages, "updates": norms.updates}
        return kinds

    def _record(self, kinds: Kinds, own: Own | None) -> Record:
        tensors = {f"{kind}/{n}": t for kind, named in kinds.items() for n, t in named.items()}
        return Record(Header(ledger=self.ledger, progress=self.state.progress, own=own), tensors)

    @torch.no_grad()
    def _load(self, record: Record, kinds: Kinds) -> None:
        vectors = record.of_kind("shared") if "shared" in kinds else {}
        if "origin" in vectors.keys() & self.state.shared and vectors["origin"].shape == (1,):
            vectors["origin"] = vectors["origin"].expand_as(self.state.shared["origin"])
        for kind, expected in kinds.items():
            _require_like(vectors if kind == "shared" else record.of_kind(kind), expected)
        if not all(vector.isfinite().all() for vector in vectors.values()):
            raise ValueError("holds values that are not finite")
        # The state's vectors may share memory, so they are replaced. The model's are filled.
        for name, vector in vectors.items():
            own = _compact(vector).to(self.state.x, copy=True)
            self.state.shared[name] = own.expand_as(vector)
        for kind in kinds.keys() - {"shared"}:
            for name, tensor in record.of_kind(kind).items():
                kinds[kind][name].copy_(tensor)
        if "frozen" in kinds:
            self.learner.flat.forget_digest()


def _compact(vector: Tensor) -> Tensor:
    """An origin of zeros is one value, repeated."""
    return vector if vector.stride(0) else vector[:1]


def _require_like(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name in sorted({*found, *expected}):
        layouts = [
            (t.shape, t.dtype) for t in (found.get(name), expected.get(name)) if t is not None
        ]
        if len(layouts) < 2 or layouts[0] != layouts[1]:
            raise ValueError(f"is of another model: '{name}' does not match")
