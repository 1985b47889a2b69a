"""What an update rule provides, and all that it sees of the world."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Generic, Literal, TypeVar, get_type_hints

import torch
from torch import Tensor

from dasgd_node.optim.pace import Pace
from dasgd_node.optim.sharding import Shard, model_pieces
from dasgd_node.optim.vectors import is_sound, norm
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.rounds import MIX_X_EVERY, Plan
from dasgd_node.topology.settings import Algorithm

Memory = TypeVar("Memory")
# This peer's gradient at x on an iteration's batch, its loss if any, and BatchNorm's moments.
# The loss is NaN if x or any of these is not finite.
Objective = Callable[[Tensor, int], tuple[Tensor, float | None, Tensor]]
# Around a gradient, it fills a list with the last layer's input, if it can see that.
Watch = Callable[[], AbstractContextManager[list[Tensor]]]


def own(default: Any = None) -> Any:
    """A field of a state that is this peer's alone. A peer that copies the state gets `default`."""
    return field(default=default, metadata={"own": True})


@dataclass(frozen=True)
class Iterate(Generic[Memory]):
    """A method's state. It is replaced and never written to, so a void iteration leaves no trace.

    `memory` is None or a frozen dataclass. Its tensors have x's shape, unless they are `own`.
    """

    x: Tensor
    # The estimate of the network's gradient, or the direction that was made from it.
    y1: Tensor
    stepsize: float
    memory: Memory


@dataclass(frozen=True)
class Problem:
    """What a method may know before it starts. `epoch` is in iterations."""

    settings: Algorithm
    full_batch: bool
    shards: Sequence[Shard]
    epoch: float
    # What this peer's gradients are computed in.
    precision: torch.dtype
    # Under differential privacy, the stepsize and the steps that the run's plan sets.
    planned_stepsize: float | None = None
    planned_steps: int = 0
    # The shapes of the tensors in x, and the weights that are not trained.
    shapes: Sequence[torch.Size] = ()
    frozen: Iterable[Tensor] = ()


@dataclass
class Iteration:
    """One iteration's batch and network. It notes what the node must know afterwards."""

    number: int
    objective: Objective
    gate: Gate
    plan: Plan = field(default_factory=lambda: Plan(()))
    pace: Pace = field(default_factory=Pace)
    # False while the node holds the stepsize, which makes it useless to work out another.
    adapts: bool = True
    watch: Watch = lambda: nullcontext([])

    # Of the latest gradient. The loss is None if it was not finite.
    loss: float | None = None
    statistics: Tensor = field(default_factory=lambda: torch.empty(0))
    # The members' mean of `statistics`, if the method has taken it.
    pooled: Tensor = field(default_factory=lambda: torch.empty(0))
    # After local steps, the members' mean loss before and after x was averaged.
    losses: tuple[float, float] | None = None
    # Whether a value was not finite. Zeros stand in for it, so that it reaches no neighbour.
    troubled: bool = False

    def gradient(self, x: Tensor) -> Tensor:
        """This peer's gradient, as a new tensor."""
        g, loss, self.statistics = self.objective(x, self.number)
        if math.isfinite(loss or 0):
            self.loss = loss
            return g
        self.loss, self.troubled, self.statistics = None, True, torch.zeros_like(self.statistics)
        return g.zero_()

    def mix(self, symbol: Literal["x", "y"], vector: Tensor) -> Tensor:
        """`mixing_rounds` rounds of averaging by W, or the exact average without that key."""
        if not is_sound(vector):
            self.troubled, vector = True, torch.zeros_like(vector)
        return self.gate.gossip(Fact[symbol.upper()], self.plan, vector)

    def realigned(self, x: Tensor) -> Tensor:
        """x, mixed now and then, for a method whose peers differ only by rounding."""
        return self.mix("x", x) if self.number % MIX_X_EVERY == MIX_X_EVERY - 1 else x


class Method(ABC, Generic[Memory]):
    """An update rule, from one peer's side. Every member must make the same exchanges."""

    # Whether peers count by their samples, which makes the objective that of the pooled data.
    weighs_samples = False
    # Whether all members hold the same state bit for bit after each exchange.
    synchronous = False
    # Whether a failure is backed off from. If not, it ends the run.
    backs_off = False
    # Whether it can do with rounded vectors, local steps and smaller batches at slow devices.
    paced = False

    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings = problem, problem.settings
        self.initial_stepsize = problem.planned_stepsize or self.settings.initial_stepsize
        self.max_stepsize = self.settings.max_stepsize

    @property
    def memory_type(self) -> Any:
        return get_type_hints(self.initial).get("return")

    @abstractmethod
    def initial(self, x: Tensor) -> Memory:
        """The memory of a run that starts at x."""

    def is_careful(self, memory: Memory) -> bool:
        """Whether it is fine-tuning a pretrained model, at stepsizes far under its ceiling."""
        return False

    def first_stepsize(self, memory: Memory) -> float:
        """At the start, and after backing off."""
        return self.initial_stepsize

    def begin(self, state: Iterate[Memory], it: Iteration) -> Iterate[Memory]:
        """Get ready to iterate. It runs again whenever the members change."""
        return replace(state, y1=it.gradient(state.x))

    @abstractmethod
    def step(self, state: Iterate[Memory], it: Iteration) -> Iterate[Memory]:
        """One iteration."""

    def final(self, state: Iterate[Memory], it: Iteration) -> Tensor:
        """The x that all members save."""
        if self.synchronous:
            return state.x
        x = state.x.clone()
        it.gate.mean(Fact.X, model_pieces("x", x, self.problem.shards, it.gate), {})
        return x

    def restarted(self, memory: Memory, x: Tensor) -> Memory:
        """The memory after backing off to x."""
        return self.initial(x)

    def common_point(self, state: Iterate[Memory]) -> Tensor:
        """For a synchronous method, the latest x that all members held."""
        return state.x

    def average(self, state: Iterate[Memory]) -> Tensor | None:
        """A running average of x, if the method keeps one."""
        return None

    def gradient_norms(self, state: Iterate[Memory]) -> tuple[float, float]:
        """For the full-batch stopping rule: |y1|, and the size of a gradient that it is made of."""
        return (size := norm(state.y1)), size

    def decayed(self, it: Iteration) -> float:
        """The next stepsize of a method that has a `decay`."""
        return float(self.settings.initial_stepsize / (it.number + 2) ** (self.settings.decay or 0))


def choose_method(problem: Problem) -> Method[Any]:
    """The method that `algorithm.name` names in `topology.methods.METHODS`."""
    module, _, name = problem.settings.spec.rule.partition(":")
    method: Method[Any] = getattr(import_module(f"{__package__}.{module}"), name)(problem)
    return method
