"""The bytes and the time that a run would take on a stated link. Nothing is sent."""

import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import torch

from dasgd_node.data.spec import DataSpec
from dasgd_node.deploy.preflight.budget import Line, quiet, unrecorded
from dasgd_node.deploy.preflight.device import (
    TRIAL_PEOPLE,
    trial_gradient,
    trial_spec,
    trial_task,
)
from dasgd_node.optim.pace import EXCHANGES_AN_EPOCH, Pace, Timing, choose_pace, link_bytes
from dasgd_node.topology.overview import copies_an_iteration
from dasgd_node.topology.schema import Topology

# What a run without a budget is taken to last.
USUAL_EPOCHS = 20
TIMED_GRADIENTS = 3


@dataclass(frozen=True)
class Link:
    bytes_a_second: float
    round_trip: float


@dataclass(frozen=True)
class Exchange:
    """What a peer sends on average, the seconds that it waits, and how often that happens."""

    sent: float
    seconds: float
    every: int
    description: str


def forecast_lines(topology: Topology, me: str, link: Link) -> Iterator[Line]:
    """Facts by heading, as if every peer had the data and the processor of `me`."""
    with quiet(logging.WARNING):
        task = trial_task(topology, me)
        learner = task.learner(spec := trial_spec(topology, task, me))
    if spec.batch_size:
        spec = spec.model_copy(update={"batch_size": learner.samples.batch_size})
    x = learner.flat.read()
    what, take_gradient = trial_gradient(learner, x)
    laps = []
    for iteration in range(TIMED_GRADIENTS):
        began = time.perf_counter()
        take_gradient(iteration).sum().item()
        laps.append(time.perf_counter() - began)
    work = median(laps)
    yield "model", f"{len(x):,} trained values; {what} takes {work * 1e3:.3g} ms here"
    timing = Timing(
        coarse=learner.precision == torch.bfloat16,
        sparing=topology.network.traffic == "low",
        busy=work,
        latency=link.round_trip / 2,
        per_byte=1 / link.bytes_a_second,
    )
    exchange = _exchange(topology, timing, x, spec.epoch, len(learner.norms.moments()))
    yield "exchange", f"{exchange.description}: {_bytes(exchange.sent)} a peer each time"
    iterations, trials, basis = _length(topology, spec, len(x))
    work *= trials
    # Local steps begin with two and double from there, which adds a few exchanges.
    exchanges = iterations / exchange.every + max(math.log2(exchange.every) - 1, 0)
    waiting = exchanges * exchange.seconds
    whole = f"{_bytes(exchanges * exchange.sent)} a peer and {_span(iterations * work + waiting)}"
    yield (
        "forecast",
        f"{whole} for {iterations:,} iterations, {basis}; {_span(waiting)} of it on the links",
    )
    if exchange.every > 1:
        most = _bytes(iterations * exchange.sent)
        yield "at most", f"{most} a peer, if the peers' data differ too much for local steps"


def _length(topology: Topology, spec: DataSpec, values: int) -> tuple[int, float, str]:
    """The iterations, how many trial gradients each is worth, and what they rest on."""
    training = topology.training
    if privacy := topology.budget:
        (people,) = spec.people.values()
        limits, everyone = (training.iterations, training.epochs), [people] * len(topology.sites)
        plan = unrecorded(privacy).allocate(everyone, 0, values, *limits).training
        return plan.steps, plan.rate * people / min(people, TRIAL_PEOPLE), "as the plan would be"
    if most := spec.most_iterations(training.iterations, training.epochs):
        return most, 1, "which is the budget"
    return spec.iterations(USUAL_EPOCHS), 1, f"or {USUAL_EPOCHS} epochs, since no budget is set"


def _exchange(
    topology: Topology, timing: Timing, x: torch.Tensor, epoch: float, moments: int
) -> Exchange:
    weights, training, values = topology.weights, topology.training, len(x)
    peers, width = len(weights.rows), 8 * x.element_size()
    if not topology.algorithm.spec.sums:
        copies = copies_an_iteration(topology)
        each, neighbours = copies * x.nbytes, sum(map(len, weights.rows.values())) / peers
        seconds = each * timing.per_byte + copies * timing.latency
        return Exchange(each * neighbours, seconds, 1, "whole vectors every iteration")
    bits, steps, hops = 32, 1, 2 * weights.diameter
    if not topology.budget and training.batch_size != "full":
        untimed = Timing(coarse=timing.coarse, sparing=timing.sparing)
        known = untimed if training.pace == "fixed" else timing
        rounds = training.precision == "auto" and width == 32
        bits, steps = choose_pace([known], values, hops, rounds, int(epoch / EXCHANGES_AN_EPOCH))
    # BatchNorm's moments go up in 64 bits and come down in 32.
    both_ways = link_bytes(values, bits, width) + 12 * moments
    # A link carries its two directions at once, and local steps end with two sums.
    seconds = both_ways / 2 * timing.per_byte + (1 + (steps > 1)) * hops * timing.latency
    description = Pace(width if bits == 32 else bits, steps).describe()
    return Exchange(both_ways * (peers - 1) / peers, seconds * (peers > 1), steps, description)


def _bytes(size: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB")) if size >= pair[0]), (1e3, "kB"))
    return f"{size / unit:,.1f} {name}"


def _span(seconds: float) -> str:
    units = ((3600, "hours"), (60, "minutes"))
    unit, name = next((pair for pair in units if seconds >= 1.5 * pair[0]), (1, "seconds"))
    return f"{seconds / unit:,.1f} {name}"
