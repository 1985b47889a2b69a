"""Timing the links and the work, so that the members can agree on a pace."""

from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import IntEnum
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dasgd_node.collectives.gossip import swap
from dasgd_node.collectives.trees import all_reduce
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import State
from dasgd_node.optim.pace import (
    EXCHANGES_AN_EPOCH,
    Pace,
    Timing,
    choose_batch,
    choose_pace,
    have_drifted,
)
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.transport.group import Group

# The pace is chosen at the powers of two of a view's iterations up to this, then at its multiples.
EVERY = 512
# The iterations whose median is taken, and the fewest on which a device is called slow.
REMEMBERED = 32
LEAST_EVIDENCE = 8
# A link is timed with the first size, and with the next only if that took under some seconds.
PROBE_BYTES = (32 * 1024, 256 * 1024)
PROBE_SECONDS = 0.01


class Timed(IntEnum):
    """What clocks can tell. Simulated peers take turns, and launched ones have no real links."""

    NOTHING = 0
    DEVICES = 1
    LINKS = 2


class Pacer:
    """Holds one view's measurements, by the group's clock. All members must call it alike.

    The pace that it returns counts once the transaction does. The batch is this peer's own affair.
    """

    def __init__(
        self, group: Group, gate: Gate, replica: Replica, tell: Callable[[str], None]
    ) -> None:
        self._group, self._gate, self._replica, self._tell = group, gate, replica, tell
        self._timed = Timed.NOTHING
        spec = replica.state.ledger.spec
        self._own = Timing(
            coarse=replica.learner.precision == torch.bfloat16,
            short=spec.samples[group.me] < (spec.batch_size or 0),
            sparing=replica.low_traffic,
        )
        self._laps: deque[tuple[float, float]] = deque(maxlen=REMEMBERED)
        self._count = 0
        # The seconds of each gradient since the last lap began.
        self.gradients: list[float] = []

    def timed_gradient(self, x: Tensor, iteration: int) -> tuple[Tensor, float | None, Tensor]:
        began = self._group.clock()
        result = self._replica.gradient(x, iteration)
        self.gradients.append(self._group.clock() - began)
        return result

    @contextmanager
    def lap(self) -> Iterator[None]:
        """Time an iteration's own work, as if it took one gradient."""
        group = self._group
        self.gradients.clear()
        began = group.clock() - group.seconds_waited
        yield
        rest = group.clock() - group.seconds_waited - began - sum(self.gradients)
        last = self.gradients[-1] if self.gradients else 0
        self._laps.append((last + max(rest, 0), last))
        self._count += 1

    def at_start(self, state: State[Any], timed: Timed) -> Pace:
        if not self._replica.method.paced:
            return state.pace
        if self._replica.training.pace != "fixed":
            # Timing the links takes bytes, and decides nothing once a member spares them.
            timed = min(timed, Timed.DEVICES) if self._own.sparing else timed
            self._timed = all_reduce(self._group, "timed", timed, Timed, min)
        return self._chosen(state, state.pace)

    def after_iteration(self, state: State[Any], losses: tuple[float, float] | None) -> Pace:
        """`losses` are those of an exchange after local steps.

        Drift at two exchanges in a row halves the steps for good.
        """
        pace = state.pace
        if losses:
            drifted = have_drifted(*losses, state.recovery.first_losses["train_loss"])
            if drifted and pace.drifted:
                self._tell(f"the peers' data differ too much for {pace.local_steps} local steps")
                return self._chosen(state, Pace(pace.bits, pace.local_steps, pace.local_steps // 2))
            pace = replace(pace, drifted=drifted)
        doubled = self._count > 1 and self._count.bit_count() == 1
        due = self._timed and (doubled or self._count % EVERY == 0)
        return self._chosen(state, pace) if due else pace

    def _chosen(self, state: State[Any], pace: Pace) -> Pace:
        replica, own, x = self._replica, self._own, state.iterate.x
        if self._timed == Timed.LINKS and self._count % EVERY == 0:
            self._time_links(x.nbytes)
        if self._laps and self._timed:
            own.busy, own.gradient = map(median, zip(*self._laps, strict=True))
        timings = self._gate.share(Fact.TIMINGS, own, Timing).values()
        rounds = replica.training.precision == "auto" and x.dtype == torch.float32
        most = pace.most_steps or int(replica.stopping.epoch / EXCHANGES_AN_EPOCH)
        bits, steps = choose_pace(timings, len(x), 2 * self._group.weights.diameter, rounds, most)
        chosen = replace(pace, bits=bits, local_steps=steps)
        if (bits, steps) != (pace.bits, pace.local_steps) and (
            steps > 1 or bits < 16 or self._count
        ):
            self._tell(f"exchanging {chosen.describe()}")
        if len(self._laps) >= LEAST_EVIDENCE:
            self._fit_batch(state, timings)
        return chosen

    def _fit_batch(self, state: State[Any], timings: Collection[Timing]) -> None:
        samples, spec = self._replica.learner.samples, state.ledger.spec
        full = min(spec.batch_size or 0, spec.samples[self._group.me])
        taken = min(samples.batch_size, full)
        if (batch := choose_batch(self._own, timings, taken, full)) != taken:
            samples.resize(batch)
            self._laps.clear()
            self._tell(f"taking batches of {batch} out of {full}, to keep pace with the others")

    def _time_links(self, model_bytes: int) -> None:
        own = self._own
        own.latency = self._round_seconds(0, tries=3)
        for size in sorted({min(size, model_bytes) for size in PROBE_BYTES}):
            seconds = max(0, self._round_seconds(size, tries=2) - own.latency)
            own.per_byte = seconds / size
            if self._gate.pool(Fact.TIMINGS, seconds > PROBE_SECONDS, bool, max):
                break

    def _round_seconds(self, size: int, tries: int) -> float:
        """One round alone may find its parcels waiting. Two in a row must cross there and back."""
        group, padding, pairs = self._group, np.zeros(size, np.uint8), []
        for _ in range(tries):
            began = group.clock()
            swap(group, "padding", padding)
            swap(group, "padding", padding)
            pairs.append(group.clock() - began)
        return min(pairs) / 2
