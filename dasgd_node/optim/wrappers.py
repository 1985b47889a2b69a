"""What can be put round a synchronous method: local steps, and a running average of x."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dasgd_node.collectives.sum import Bounds
from dasgd_node.optim.method import Iterate, Iteration, Method, own
from dasgd_node.optim.sharding import model_pieces, statistics_piece
from dasgd_node.privacy.gate import Fact, Gate

Inner = TypeVar("Inner")
Outer = TypeVar("Outer")

# The share of a correction that each exchange replaces. A few batches give a noisy one.
CORRECTION_RATE = 0.5
# The average weighs iteration t by about t to one less than this power.
AVERAGE_POWER = 10


class _Wrapper(Method[Outer]):
    """Keeps the inner method's memory in the field `inner` of its own."""

    def __init__(self, inner: Method[Any]) -> None:
        super().__init__(inner.problem)
        self.inner = inner
        self.weighs_samples, self.synchronous = inner.weighs_samples, inner.synchronous
        self.backs_off, self.paced = inner.backs_off, inner.paced
        self.max_stepsize = inner.max_stepsize

    @property
    def memory_type(self) -> Any:
        return super().memory_type.__origin__[self.inner.memory_type]

    def is_careful(self, memory: Any) -> bool:
        return self.inner.is_careful(memory.inner)

    def first_stepsize(self, memory: Any) -> float:
        return self.inner.first_stepsize(memory.inner)


def _unwrapped(state: Iterate[Any]) -> Iterate[Any]:
    return replace(state, memory=state.memory.inner)


def _wrapped(state: Iterate[Any], memory: Any, **changes: Any) -> Iterate[Any]:
    return replace(state, memory=replace(memory, inner=state.memory, **changes))


@dataclass(frozen=True)
class LocalMemory(Generic[Inner]):
    inner: Inner
    # The x of the last exchange, or None while the peers exchange at every iteration.
    base: Tensor | None = None
    # The steps since then, and between the last two exchanges.
    taken: int = 0
    last_taken: int = 0
    bounds: Bounds = field(default_factory=dict)
    correction: Tensor | None = own()
    # This peer's mean gradient since the last exchange.
    mean: Tensor | None = own()


class LocalSteps(_Wrapper[LocalMemory[Any]]):
    """Several iterations between exchanges, when the pace asks for that.

    A peer steps on its own gradient plus a correction. At each exchange the peers average x, and
    the correction moves towards how far the peer's mean gradient has been from the network's, as
    in SCAFFOLD (Karimireddy et al. 2020).
    """

    def __init__(self, inner: Method[Any]) -> None:
        super().__init__(inner)
        self._alone = Gate.alone("this peer")

    def initial(self, x: Tensor) -> LocalMemory[Any]:
        return LocalMemory(self.inner.initial(x))

    def restarted(self, memory: LocalMemory[Any], x: Tensor) -> LocalMemory[Any]:
        return LocalMemory(self.inner.restarted(memory.inner, x))

    def begin(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        state = _unwrapped(self._averaged(state, it))
        if it.pace.local_steps == 1:
            return _wrapped(self.inner.begin(state, it), LocalMemory(None))
        begun = self.inner.begin(state, self._on_its_own(it, None, []))
        return _wrapped(begun, LocalMemory(None, base=state.x))

    def step(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        memory = state.memory
        if memory.base is None:
            return _wrapped(self.inner.step(_unwrapped(state), it), memory)
        gradients: list[Tensor] = []
        state = self.inner.step(
            _unwrapped(state), self._on_its_own(it, memory.correction, gradients)
        )
        taken = memory.taken + 1
        mean = gradients[-1] if memory.mean is None else memory.mean.lerp(gradients[-1], 1 / taken)
        state = _wrapped(state, memory, taken=taken, mean=mean)
        # The corrections start from nothing, so the first exchanges come sooner.
        due = min(it.pace.local_steps, max(2, 2 * memory.last_taken))
        return self._exchanged(state, it) if taken >= due else state

    def final(self, state: Iterate[Any], it: Iteration) -> Tensor:
        return self._averaged(state, it).x

    def common_point(self, state: Iterate[Any]) -> Tensor:
        return state.x if state.memory.base is None else state.memory.base

    def _on_its_own(
        self, it: Iteration, correction: Tensor | None, seen: list[Tensor]
    ) -> Iteration:
        """The iteration with no neighbours. `seen` collects the gradients before correction."""

        def corrected(x: Tensor, _: int) -> tuple[Tensor, float, Tensor]:
            seen[:] = [it.gradient(x)]
            return seen[0] + (0 if correction is None else correction), 0, x[:0]

        return Iteration(it.number, corrected, self._alone, adapts=it.adapts, watch=it.watch)

    def _averaged(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        """The state with the members' mean x and stepsize. Only moves travel, which round well."""
        if (base := state.memory.base) is None:
            return state
        move = state.x - base
        pieces = model_pieces("move", move, self.problem.shards, it.gate, it.pace.bits)
        stepsize = statistics_piece("stepsize", _scalars(state.stepsize), pieces[0].owner)
        bounds = it.gate.mean(Fact.GRADIENTS, [stepsize, *pieces], state.memory.bounds)
        memory = replace(state.memory, base=move.add_(base), bounds=bounds)
        return Iterate(move, state.y1, max(stepsize.result.item(), 0.0), memory)

    def _exchanged(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        loss_before, state = it.loss, self._averaged(state, it)
        # Only at one and the same x do the peers' statistics show how their data differ.
        it.gradient(state.x)
        memory, mean = state.memory, state.memory.mean.clone()
        pieces = model_pieces("g", mean, self.problem.shards, it.gate, it.pace.bits)
        statistics = statistics_piece("statistics", it.statistics, pieces[0].owner)
        losses = statistics_piece("losses", _scalars(loss_before, it.loss), pieces[0].owner)
        bounds = it.gate.mean(Fact.GRADIENTS, [statistics, losses, *pieces], memory.bounds)
        before, after = losses.result.tolist()
        it.pooled, it.losses = statistics.result, (before, after)
        correction = mean.sub_(memory.mean).mul_(CORRECTION_RATE)
        if memory.correction is not None:
            correction.add_(memory.correction, alpha=1 - CORRECTION_RATE)
        fresh = LocalMemory(memory.inner, memory.base, 0, memory.taken, bounds, correction)
        return replace(state, memory=fresh)


def _scalars(*values: float | None) -> Tensor:
    return torch.tensor([value or 0 for value in values], dtype=torch.float64).clamp_(-1e100, 1e100)


@dataclass(frozen=True)
class AverageMemory(Generic[Inner]):
    inner: Inner
    average: Tensor
    # The iterations in the average, and those since that the peers have not yet exchanged.
    age: int = 0
    pending: int = 0


class Averaged(_Wrapper[AverageMemory[Any]]):
    """A running average of x. It lacks the steps' noise, so it shows where settling would end."""

    def initial(self, x: Tensor) -> AverageMemory[Any]:
        return AverageMemory(self.inner.initial(x), x)

    def restarted(self, memory: AverageMemory[Any], x: Tensor) -> AverageMemory[Any]:
        return AverageMemory(self.inner.restarted(memory.inner, x), x)

    def begin(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        return _wrapped(self.inner.begin(_unwrapped(state), it), state.memory)

    def step(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        memory, stepped = state.memory, self.inner.step(_unwrapped(state), it)
        pending = memory.pending + 1
        if (x := self.inner.common_point(stepped)) is self.common_point(state):
            return _wrapped(stepped, memory, pending=pending)
        age = memory.age + pending
        kept = float(Fraction(memory.age + 1, age + 1) ** AVERAGE_POWER)
        # In three operations, which any hardware rounds alike.
        average = torch.sub(memory.average, x).mul_(kept).add_(x)
        return _wrapped(stepped, memory, average=average, age=age, pending=0)

    def final(self, state: Iterate[Any], it: Iteration) -> Tensor:
        return self.inner.final(_unwrapped(state), it)

    def common_point(self, state: Iterate[Any]) -> Tensor:
        return self.inner.common_point(_unwrapped(state))

    def average(self, state: Iterate[Any]) -> Tensor:
        average: Tensor = state.memory.average
        return average
