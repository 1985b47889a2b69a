"""A node's copy of the run: the state, and the model whose buffers go with it."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from dasgd_node.data.spec import DataSpec
from dasgd_node.node.record import Record
from dasgd_node.node.row_scores import RowScores
from dasgd_node.node.state import (
    Ledger,
    State,
    from_json,
    tensors_in,
    to_json,
    without_own,
)
from dasgd_node.objective.flat import digest
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.tracing import Fingerprint
from dasgd_node.optim.method import Iterate, Problem, choose_method
from dasgd_node.optim.pace import Pace
from dasgd_node.optim.recovery import Recovery
from dasgd_node.optim.sharding import cut
from dasgd_node.optim.stopping import Halt, Progress, Stopping
from dasgd_node.scores.findings import Site
from dasgd_node.topology.schema import Topology

# No method's state has more vectors that another peer may copy.
MOST_VECTORS = 6
_RESIZED = "a layer has been added, removed, frozen or given another size"

Kinds = dict[str, dict[str, Tensor]]


class Origin(BaseModel):
    """What a record tells of the model that it belongs to, and does not hold."""

    # A digest of the frozen weights that are not in the record.
    frozen: str | None = None
    fingerprint: Fingerprint | None = None


class OtherCode(ValueError):
    """A record's model gave other outputs with the same weights."""


class Replica:
    """Owns `state`, which only `commit`, `restore` and `confirm` replace.

    It starts at the model's initial weights, in no run.
    """

    def __init__(self, topology: Topology, spec: DataSpec, learner: Learner) -> None:
        self.learner, self.training = learner, topology.training
        self.low_traffic = topology.network.traffic == "low"
        if spec.batch_size:
            learner.samples.resize(spec.batch_size)
        settings, full_batch = topology.algorithm, spec.batch_size is None
        shards = cut(learner.flat, len(spec.founders))
        plan = spec.allocation and spec.allocation.training
        self.private_gradients = RowScores(learner) if plan else None
        self.method = method = choose_method(
            Problem(
                settings,
                full_batch,
                shards,
                spec.epoch,
                learner.precision,
                plan.stepsize if plan else None,
                plan.steps if plan else 0,
                [parameter.shape for parameter in learner.flat.parameters],
                learner.flat.frozen.tensors.values(),
            )
        )
        budget = spec.most_iterations(self.training.iterations, self.training.epochs)
        budget = plan.steps if plan else budget
        self.stopping = Stopping(settings.tau, topology.settles, full_batch, budget, spec.epoch)
        x = learner.flat.read()
        recovery = Recovery(x if method.backs_off else None, method.max_stepsize)
        memory = method.initial(x)
        iterate = Iterate(x, x, recovery.capped(method.first_stepsize(memory)), memory)
        self.state: State[Any] = State(Ledger(spec), Progress(), Pace(), recovery, iterate, Halt())

    def gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float | None, Tensor]:
        """The objective. A private one ignores the iteration, so a retry takes a new batch."""
        allocation, samples = self.state.ledger.spec.allocation, self.learner.samples
        if not (allocation and self.private_gradients):
            return self.learner.sound_gradient(x, iteration)
        people = samples.secret_sample(allocation.training.rate)
        return *self.private_gradients.sum(x, people, samples.fetch), x[:0]

    def commit(self, view: int, change: Callable[[State[Any]], State[Any]]) -> None:
        """One transaction: take the state that `change` returns. If it raises, nothing changes."""
        # An expanded buffer cannot be written to, by the model or here.
        kept = {
            kind: {name: t.clone() for name, t in named.items() if 0 not in t.stride()}
            for kind, named in self._model_tensors(own=True).items()
        }
        try:
            state = change(self.state)
        except BaseException:
            self._fill(kept)
            raise
        ledger = replace(state.ledger, commits=state.ledger.commits + 1, view=view)
        self.state = replace(state, ledger=ledger)

    def confirm(self, site: Site) -> None:
        """Note that this peer is about to save the finished state as the run's model."""
        self.state = replace(self.state, confirmed=True, site=site)

    def in_step(self, state: State[Any]) -> bool:
        """Whether all members hold the same x."""
        return self.method.synchronous and state.pace.local_steps == 1

    def digest(self) -> str:
        """Of all that must be the same at the members that are up to date."""
        state, tensors = without_own(self.state), dict[str, Tensor]()
        common: Any = [state.ledger, state.progress, state.pace, state.recovery]
        if state.ledger.finished:
            common = [state.ledger, state.iterate.x, self.learner.flat.buffers()]
        elif self.in_step(state):
            common = state
        text = json.dumps(to_json(common, "", tensors), sort_keys=True)
        return hashlib.sha256(f"{text} {digest(tensors.values())}".encode()).hexdigest()[:16]

    def record(self, own: bool, frozen: Collection[str] = ()) -> Record:
        """The state, with or without this peer's own part, and with some more frozen weights."""
        tensors: dict[str, Tensor] = {}
        header = to_json(self.state if own else without_own(self.state), "state", tensors)
        learner, carried = self.learner, self.learner.flat.frozen.carried().union(frozen)
        x = self.state.iterate.x
        header["origin"] = Origin(
            frozen=learner.flat.frozen.digest(but=carried) if own else None,
            fingerprint=(learner.fingerprint if own else learner.fingerprint_to_tell)(x),
        ).model_dump()
        return Record(header, tensors | _prefixed(self._model_tensors(own, carried)))

    def restore(self, record: Record, own: bool) -> None:
        """Take over a record. If it does not fit, raise ValueError and change nothing."""
        like, kinds = self.state.iterate.x, self._stored(record, own)
        finished = from_json(Ledger, record.header.get("ledger"), {}).finished
        vectors = {
            name: tensor.to(like.device, copy=True)
            for name, tensor in record.tensors.items()
            if name.partition("/")[0] not in kinds
        }
        memory = None if finished else self.method.memory_type
        state = from_json(State[memory], record.header, vectors)  # type: ignore[valid-type]
        for vector in tensors_in(without_own(state)):
            if (vector.shape, vector.dtype) != (like.shape, like.dtype):
                raise ValueError(
                    f"is of another model, with {vector.numel():,} trained values of "
                    f"{vector.dtype} where this one has {len(like):,} of {like.dtype}: {_RESIZED}"
                )
            if not vector.isfinite().all():
                raise ValueError("holds values that are not finite")
        self._require_same_model(record, state.iterate.x, kinds)
        self.state = state if own else without_own(state)
        if not own:
            self.learner.norms.forget()
        self._fill(kinds)

    def buffer_record(self) -> Record:
        return Record({}, _prefixed(self._model_tensors(own=False)))

    def restore_buffers(self, record: Record) -> None:
        self._fill(self._stored(record, own=False))

    def largest_parcel(self) -> int:
        """A bound on the bytes of tensors that a neighbour has reason to send at once."""
        tensors = _prefixed(self._model_tensors(True, self.learner.flat.frozen.tensors)).values()
        return MOST_VECTORS * self.state.iterate.x.nbytes + sum(t.nbytes for t in tensors)

    def _require_same_model(self, record: Record, x: Tensor, kinds: Kinds) -> None:
        origin, learner = from_json(Origin, record.header.get("origin", {}), {}), self.learner
        if origin.frozen not in (None, learner.flat.frozen.digest(but=kinds.get("frozen", ()))):
            raise ValueError(
                "was trained on other frozen weights than this start has; load the same ones, "
                "or build them from the same seed"
            )
        if origin.fingerprint:
            with learner.buffers_kept():
                self._fill({kind: named for kind, named in kinds.items() if kind != "norms"})
                if learner.contradicts(x, origin.fingerprint):
                    raise OtherCode(
                        "is of a model that gave other outputs with the same weights, so the "
                        "code has changed"
                    )

    def _model_tensors(self, own: bool, frozen: Collection[str] = ()) -> Kinds:
        flat, norms = self.learner.flat, self.learner.norms
        kinds = {"buffer": flat.buffers()}
        if frozen:
            kinds["frozen"] = {n: t for n, t in flat.frozen.tensors.items() if n in frozen}
        if own:
            kinds["norms"] = {"averages": norms.averages, "updates": norms.updates}
        return kinds

    def _stored(self, record: Record, own: bool) -> Kinds:
        """The record's tensors for the model. Raises ValueError unless they fit it."""
        kinds = self._model_tensors(own, record.of_kind("frozen"))
        for kind, expected in kinds.items():
            _require_like(record.of_kind(kind), expected)
        return {kind: record.of_kind(kind) for kind in kinds}

    @torch.no_grad()
    def _fill(self, kinds: Kinds) -> None:
        for kind, targets in self._model_tensors(own=True).items():
            for name, tensor in kinds.get(kind, {}).items():
                if targets[name].shape == tensor.shape:
                    targets[name].copy_(tensor)
        self.learner.flat.frozen.take(kinds.get("frozen", {}))
        self.learner.norms.refresh()


def _prefixed(kinds: Kinds) -> dict[str, Tensor]:
    return {f"{kind}/{name}": t for kind, named in kinds.items() for name, t in named.items()}


def _require_like(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    for name in sorted({*found, *expected}):
        # A frozen 16-bit layer may have been widened at one end only.
        layouts = [
            (t.shape, torch.float32 if t.is_floating_point() and t.itemsize < 4 else t.dtype)
            for t in (found.get(name), expected.get(name))
            if t is not None
        ]
        if len(layouts) < 2 or layouts[0] != layouts[1]:
            then, now = (
                "absent" if t is None else f"{list(t.shape)} of {t.dtype}"
                for t in (found.get(name), expected.get(name))
            )
            raise ValueError(
                f"is of another model, whose '{name}' is {then} where this one's is {now}: "
                f"{_RESIZED}"
            )
