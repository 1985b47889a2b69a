"""`auto`: every member takes the same step, which the shards' owners make from the exact sum."""

import itertools
import math
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dasgd_node.collectives.sum import Bounds, Piece
from dasgd_node.optim import direction, pretrained
from dasgd_node.optim.direction import Moments
from dasgd_node.optim.method import Iterate, Iteration, Method, Problem, Watch, own
from dasgd_node.optim.paper import next_stepsize
from dasgd_node.optim.sharding import Shard, model_pieces, next_residual, statistics_piece
from dasgd_node.optim.vectors import norm, portable_norm, sketch
from dasgd_node.optim.wrappers import Averaged, LocalSteps
from dasgd_node.privacy.gate import Fact
from dasgd_node.privacy.private_gate import PrivateGate

CEILING = 0.01
# Line 16 runs on this many first iterations and then on every eighth. A stepsize at its ceiling
# can only fall, and is checked on every sixteenth.
PROBE_FIRST, PROBE_EVERY, PROBE_AT_CEILING = 40, 8, 16
# Line 15 needs only two lengths, so y2 travels as a sketch of a sixteenth of x, within these.
SKETCH_WIDTHS = (64, 1020)
# A private run has few steps, so a layer that starts with larger weights than this takes longer
# ones. A first layer on a few columns would else hardly move.
PRIVATE_RMS = 0.07


def auto(problem: Problem) -> Method[Any]:
    if problem.planned_stepsize:
        return PrivateAuto(problem)
    return FullBatchAuto(problem) if problem.full_batch else Averaged(LocalSteps(Auto(problem)))


def probes(iteration: int, age: int, at_ceiling: bool) -> bool:
    """Whether an iteration takes Line 9's second gradient, while the stepsize adapts."""
    if at_ceiling:
        return iteration % PROBE_AT_CEILING == 0
    return age <= PROBE_FIRST or iteration % PROBE_EVERY == 0


def descend(state: Iterate[Any]) -> Tensor:
    """Line 3. A fused multiply-add would round differently on some hardware."""
    return state.y1.mul(-state.stepsize).add_(state.x)


@dataclass(frozen=True)
class AutoMemory:
    # The starting weights of a pretrained model, to which its matrices decay, or of a private run.
    origin: Tensor | None
    # The gradients since the start, or since backing off.
    age: int = 0
    bounds: Bounds = field(default_factory=dict)
    # Of the shards that this peer owns. A shard that changes owner starts from empty ones.
    moments: tuple[Moments, ...] = own(())
    # Whether the model began pretrained, so that its drift limits the stepsize.
    careful: bool = False
    # What rounding has kept back of this peer's last message.
    residual: Tensor | None = own()


class Auto(Method[AutoMemory]):
    """With minibatches. `y1` holds the direction."""

    weighs_samples = synchronous = backs_off = paced = True
    max_stepsize: float

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.max_stepsize = self.settings.max_stepsize or CEILING

    def initial(self, x: Tensor) -> AutoMemory:
        stacks = [s.of(x).view(-1, *s.shape) for s in self.problem.shards if s.shape]
        if any(direction.looks_trained(stack).any() for stack in stacks):
            return AutoMemory(x, careful=True)
        # Adapters are fresh themselves, and can still undo the frozen model around them.
        return AutoMemory(
            None, careful=bool(stacks) and pretrained.any_trained(self.problem.frozen)
        )

    def is_careful(self, memory: AutoMemory) -> bool:
        return memory.careful

    def first_stepsize(self, memory: AutoMemory) -> float:
        """One long step can undo trained matrices. Adapters start at zero, and need long ones."""
        trained = memory.careful and memory.origin is not None
        return self.initial_stepsize * (pretrained.FIRST_SHARE if trained else 1)

    def restarted(self, memory: AutoMemory, x: Tensor) -> AutoMemory:
        return AutoMemory(memory.origin, careful=memory.careful)

    def begin(self, state: Iterate[AutoMemory], it: Iteration) -> Iterate[AutoMemory]:
        # The owners may have changed, and with them what this peer's residual is of.
        state = replace(state, memory=replace(state.memory, residual=None))
        return self._directed(state, it, it.gradient(state.x), probe=None)

    def step(self, state: Iterate[AutoMemory], it: Iteration) -> Iterate[AutoMemory]:
        at_ceiling = state.stepsize >= self.max_stepsize and not state.memory.careful
        due = probes(it.number, state.memory.age, at_ceiling)
        moved = replace(state, x=descend(state))
        if not (it.adapts and due):
            return self._directed(moved, it, it.gradient(moved.x), probe=None)
        width = min(max(len(state.x) // 16, SKETCH_WIDTHS[0]), SKETCH_WIDTHS[1]) | 1
        watch: Watch = it.watch if state.memory.careful else lambda: nullcontext([])
        with watch() as before:
            y2 = sketch(it.gradient(state.x), width)
        with watch() as after:
            g = it.gradient(moved.x)
        drift = pretrained.drift_squares(before, after) if state.memory.careful else None
        return self._directed(moved, it, g, torch.cat([sketch(g, width) - y2, y2]), drift)

    def _directed(
        self,
        state: Iterate[AutoMemory],
        it: Iteration,
        g: Tensor,
        probe: Tensor | None,
        drift: Tensor | None = None,
    ) -> Iterate[AutoMemory]:
        """The state with the direction for the members' gradients at x, which takes g's place."""
        memory, moments = state.memory, []

        def finish(shard: Shard, mean: Tensor) -> Tensor:
            moments.append(direction.track(direction.moments_of(shard, memory.moments, g), mean))
            return self._direction(
                shard, direction.look_ahead(mean, moments[-1]), moments[-1], state
            )

        residual = next_residual(memory.residual, g, it.pace.bits)
        pieces = model_pieces("g", g, self.problem.shards, it.gate, it.pace.bits, finish, residual)
        lengths = g.new_zeros(2, device="cpu")
        statistics = statistics_piece("statistics", it.statistics, pieces[0].owner)
        beside = [statistics]
        if probe is not None:
            halves, bits = [len(probe) // 2] * 2, 8 * g.element_size()
            beside.append(Piece("y2", statistics.owner, probe, halves, lengths, _lengths, bits))
        if drift is not None:
            beside.append(Piece("drift", statistics.owner, drift, [1, 1], drift, bits_up=64))
        bounds = self._exchange(state, it, [*beside, *pieces])
        it.pooled, stepsize = statistics.result, state.stepsize
        if probe is not None:
            change, before = lengths.tolist()
            stepsize = _adapted(stepsize, change, before, self)
        if drift is not None:
            stepsize = min(stepsize, pretrained.stepsize_limit(state.stepsize, *drift.tolist()))
        aged = replace(memory, age=memory.age + 1, bounds=bounds, moments=tuple(moments))
        return Iterate(state.x, g, stepsize, replace(aged, residual=residual))

    def _exchange(self, state: Iterate[AutoMemory], it: Iteration, pieces: list[Piece]) -> Bounds:
        return it.gate.mean(Fact.GRADIENTS, pieces, state.memory.bounds)

    def _direction(
        self, shard: Shard, u: Tensor, moments: Moments, state: Iterate[AutoMemory]
    ) -> Tensor:
        x, origin = shard.of(state.x), state.memory.origin
        if shard.shape:
            step = direction.scale_by_orthogonalising(u, shard.shape, self.problem.precision)
            rate = direction.matrix_decay(shard.shape, self.max_stepsize, self.problem.epoch)
            return direction.add_decay(step, u, x if origin is None else x - shard.of(origin), rate)
        step = direction.scale_by_rms(u, moments, state.memory.age + 1)
        step = direction.scale_by_tensor_size(step, x, shard.sizes, direction.USUAL_RMS)
        return direction.add_decay(step, u, x, direction.OTHER_DECAY)


class PrivateAuto(Auto):
    """Adam's direction from one noisy sum an iteration, at the plan's stepsize.

    Line 16's second gradient would measure only noise, and orthogonalising gains nothing on it.
    """

    backs_off = paced = False

    def __init__(self, problem: Problem) -> None:
        super().__init__(replace(problem, shards=[replace(s, shape=None) for s in problem.shards]))
        self.max_stepsize = min(self.initial_stepsize, self.settings.max_stepsize or math.inf)
        self._hidden = sum(len(shard.sizes) for shard in problem.shards if shard.shape)
        # The origin for which the brakes were last worked out, and those by each shard's start.
        self._braked: tuple[Tensor | None, dict[int, list[float]]] = None, {}

    def initial(self, x: Tensor) -> AutoMemory:
        return AutoMemory(origin=x)

    def begin(self, state: Iterate[AutoMemory], it: Iteration) -> Iterate[AutoMemory]:
        """A gradient here would cost a step of the budget, so the last direction stands."""
        return state if state.memory.age else replace(state, y1=torch.zeros_like(state.x))

    def step(self, state: Iterate[AutoMemory], it: Iteration) -> Iterate[AutoMemory]:
        moved = replace(state, x=descend(state))
        return self._directed(moved, it, it.gradient(moved.x), probe=None)

    def _exchange(self, state: Iterate[AutoMemory], it: Iteration, pieces: list[Piece]) -> Bounds:
        assert isinstance(it.gate, PrivateGate)
        it.gate.noisy_gradients(pieces, state.x)
        return {}

    def _direction(
        self, shard: Shard, u: Tensor, moments: Moments, state: Iterate[AutoMemory]
    ) -> Tensor:
        """Sizes are those of the start, since noise makes every tensor grow."""
        origin = state.memory.origin
        assert origin is not None
        step = direction.scale_by_rms(u, moments, state.memory.age + 1)
        step = direction.scale_by_tensor_size(step, shard.of(origin), shard.sizes, PRIVATE_RMS)
        step = direction.add_decay(step, u, shard.of(state.x), direction.OTHER_DECAY)
        return direction.scale_tensors(step, shard.sizes, self._brakes(origin)[shard.start])

    def _brakes(self, origin: Tensor) -> dict[int, list[float]]:
        """For each tensor, the factor of at most 1 that keeps its random walk within its reach."""
        if self._braked[0] is not origin:
            shards, shapes = self.problem.shards, [s for s in self.problem.shapes if s.numel()]
            sizes = [shape.numel() for shape in shapes]
            tensors = list(map(Tensor.view, origin.split(sizes), shapes))
            walk = self.max_stepsize * math.sqrt(self.problem.planned_steps)
            reaches = pretrained.private_reaches(tensors, self._hidden)
            factors = map(float, direction.size_factors(origin, sizes, PRIVATE_RMS))
            pairs = zip(reaches, factors, strict=True)
            brakes = (min(reach / (walk * factor), 1.0) for reach, factor in pairs)
            by_shard = {s.start: list(itertools.islice(brakes, len(s.sizes))) for s in shards}
            self._braked = origin, by_shard
        return self._braked[1]


@dataclass(frozen=True)
class FullBatchMemory:
    # The members' mean length of their own gradients.
    gradient_norm: float = 0
    bounds: Bounds = field(default_factory=dict)


class FullBatchAuto(Method[FullBatchMemory]):
    """With exact gradients there is no noise to filter, so it steps along y1. y2 is the last y1."""

    weighs_samples = synchronous = backs_off = True

    def initial(self, x: Tensor) -> FullBatchMemory:
        return FullBatchMemory()

    def begin(self, state: Iterate[FullBatchMemory], it: Iteration) -> Iterate[FullBatchMemory]:
        g = it.gradient(state.x)
        pieces = model_pieces("g", g, self.problem.shards, it.gate)
        length = statistics_piece("length", g.new_tensor([norm(g)]), pieces[0].owner)
        bounds = it.gate.mean(Fact.GRADIENTS, [length, *pieces], state.memory.bounds)
        return replace(state, y1=g, memory=FullBatchMemory(length.result.item(), bounds))

    def step(self, state: Iterate[FullBatchMemory], it: Iteration) -> Iterate[FullBatchMemory]:
        moved = self.begin(replace(state, x=descend(state)), it)
        change, before = portable_norm(moved.y1 - state.y1), portable_norm(state.y1)
        return replace(moved, stepsize=_adapted(state.stepsize, change, before, self))

    def gradient_norms(self, state: Iterate[FullBatchMemory]) -> tuple[float, float]:
        return portable_norm(state.y1), state.memory.gradient_norm


def _lengths(halves: Tensor) -> Tensor:
    return halves.view(2, -1).norm(dim=1)


def _adapted(eta: float, change: float, before: float, method: Method[Any]) -> float:
    """Line 16 on how much one step changed the gradient, which is eta L for any direction."""
    return next_stepsize(eta, change / before, method.settings) if before else eta
