"""What can be put round a synchronous method: local steps, and a running average of x."""

from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from dasgd_node.collectives.sum import Bounds
from dasgd_node.optim.method import Iterate, Iteration, Method, own
from dasgd_node.optim.sharding import model_pieces, next_residual, statistics_piece
from dasgd_node.privacy.gate import Fact, Gate

Inner = TypeVar("Inner")
Outer = TypeVar("Outer")

# The noise in the peers' moves cancels in their mean, which can therefore be taken further.
OUTER_STEPSIZE = 1.4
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
    # What rounding has kept back of this peer's last message.
    residual: Tensor | None = own()


class LocalSteps(_Wrapper[LocalMemory[Any]]):
    """Several iterations between exchanges, when the pace asks for that.

    A peer steps on its own gradients. At each exchange all go from the last common x along the
    mean of their moves.
    """

    def __init__(self, inner: Method[Any]) -> None:
        super().__init__(inner)
        self._alone = Gate.alone("this peer")

    def initial(self, x: Tensor) -> LocalMemory[Any]:
        return LocalMemory(self.inner.initial(x))

    def restarted(self, memory: LocalMemory[Any], x: Tensor) -> LocalMemory[Any]:
        return LocalMemory(self.inner.restarted(memory.inner, x))

    def begin(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        # The owners may have changed, and with them what this peer's residual is of.
        state = replace(state, memory=replace(state.memory, residual=None))
        state = _unwrapped(self._averaged(state, it))
        if it.pace.local_steps == 1:
            return _wrapped(self.inner.begin(state, it), LocalMemory(None))
        begun = self.inner.begin(state, self._on_its_own(it))
        return _wrapped(begun, LocalMemory(None, base=state.x))

    def step(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        memory = state.memory
        if memory.base is None:
            return _wrapped(self.inner.step(_unwrapped(state), it), memory)
        stepped = self.inner.step(_unwrapped(state), self._on_its_own(it))
        state = _wrapped(stepped, memory, taken=memory.taken + 1)
        # The model changes fastest at the start, so the first exchanges come sooner.
        due = min(it.pace.local_steps, max(2, 2 * memory.last_taken))
        return self._exchanged(state, it) if state.memory.taken >= due else state

    def final(self, state: Iterate[Any], it: Iteration) -> Tensor:
        return self._averaged(state, it).x

    def common_point(self, state: Iterate[Any]) -> Tensor:
        return state.x if state.memory.base is None else state.memory.base

    def _on_its_own(self, it: Iteration) -> Iteration:
        """The iteration with no neighbours."""

        def objective(x: Tensor, _: int) -> tuple[Tensor, float, Tensor]:
            return it.gradient(x), 0, x[:0]

        return Iteration(it.number, objective, self._alone, adapts=it.adapts, watch=it.watch)

    def _averaged(self, state: Iterate[Any], it: Iteration, reach: float = 1) -> Iterate[Any]:
        """The state after `reach` times the members' mean move, with their mean stepsize."""
        if (base := state.memory.base) is None:
            return state
        move, bits = state.x - base, it.pace.bits
        residual = next_residual(state.memory.residual, move, bits)
        pieces = model_pieces("move", move, self.problem.shards, it.gate, bits, residual=residual)
        stepsize = statistics_piece("stepsize", _scalars(state.stepsize), pieces[0].owner)
        bounds = it.gate.mean(Fact.GRADIENTS, [stepsize, *pieces], state.memory.bounds)
        x = move.mul_(reach).add_(base)
        memory = replace(state.memory, base=x, bounds=bounds, residual=residual)
        return Iterate(x, state.y1, max(stepsize.result.item(), 0.0), memory)

    def _exchanged(self, state: Iterate[Any], it: Iteration) -> Iterate[Any]:
        reach = OUTER_STEPSIZE if len(it.gate.members) > 1 else 1
        loss_before, state = it.loss, self._averaged(state, it, reach)
        # Only at one and the same x do the peers' statistics show how their data differ.
        it.gradient(state.x)
        memory, (owner,) = state.memory, it.gate.owners((1,))
        statistics = statistics_piece("statistics", it.statistics, owner)
        losses = statistics_piece("losses", _scalars(loss_before, it.loss), owner)
        bounds = it.gate.mean(Fact.GRADIENTS, [statistics, losses], memory.bounds)
        before, after = losses.result.tolist()
        it.pooled, it.losses = statistics.result, (before, after)
        fresh = replace(memory, taken=0, last_taken=memory.taken, bounds=bounds)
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
