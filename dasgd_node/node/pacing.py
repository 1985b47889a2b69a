"""Timing the links and the work, so that the members can agree on a pace."""

import time
from collections import deque
from collections.abc import Callable, Collection
from enum import IntEnum
from statistics import median

import numpy as np
import torch

from dasgd_node.algorithm.local_steps import Losses, have_drifted
from dasgd_node.algorithm.pace import MAGNIFICATIONS, Timing, choose_batch, choose_pace
from dasgd_node.node.replica import Replica
from dasgd_node.topology.rounds import Plan, magnification
from dasgd_node.transport.group import Group

# The pace is chosen at the powers of two of a view's iterations up to this, then at its multiples.
EVERY = 512
# The iterations whose median is taken, and the fewest on which a device is called slow.
REMEMBERED = 32
LEAST_EVIDENCE = 8
EXCHANGES_AN_EPOCH = 2
PROBE_BYTES = 256 * 1024


class Timed(IntEnum):
    """What clocks can tell. Simulated peers take turns, and launched ones have no real links."""

    NOTHING = 0
    DEVICES = 1
    LINKS = 2


class Pacer:
    """Sets the replica's pace and batch during one view. All members must call it alike."""

    def __init__(
        self, group: Group, replica: Replica, plan: Plan, tell: Callable[[str], None]
    ) -> None:
        training = replica.training
        self._tell = tell
        self._group, self._replica, self._plan = group, replica, plan
        self._fixed, self._timed = training.pace == "fixed", Timed.NOTHING
        rounds = training.precision == "auto" and replica.state.x.dtype == torch.float32
        gain = magnification(group.weights, plan.steps)
        self._widths = [bits for bits, most in MAGNIFICATIONS.items() if rounds and gain <= most]
        terms = replica.ledger.terms
        self._own = Timing(
            coarse=replica.learner.precision == torch.bfloat16,
            short=terms.samples[group.me] < (terms.batch_size or 0),
        )
        self._laps: deque[tuple[float, float]] = deque(maxlen=REMEMBERED)
        self._count = 0

    def start(self, timed: Timed) -> None:
        if self._replica.method.paced:
            if not self._fixed:
                self._timed = min(self._group.gather(timed, Timed).values())
            self.choose()

    def note(self, gradient: float, rest: float) -> None:
        """Take the seconds of one gradient, and of the iteration's work besides gradients."""
        self._laps.append((gradient + rest, gradient))
        self._count += 1

    def is_due(self) -> bool:
        doubled = self._count > 1 and self._count.bit_count() == 1
        return bool(self._timed) and (doubled or self._count % EVERY == 0)

    def choose(self) -> None:
        replica, own = self._replica, self._own
        if self._timed == Timed.LINKS and self._count % EVERY == 0:
            self._time_links()
        if self._laps:
            own.busy, own.gradient = map(median, zip(*self._laps, strict=True))
        timings = self._group.gather(own, Timing).values()
        values, rounds = len(replica.state.x), len(self._plan.steps)
        most = replica.state.progress.most_unshared or replica.stopping.epoch / EXCHANGES_AN_EPOCH
        pace = choose_pace(timings, values, rounds, self._widths, int(most))
        if pace != replica.pace and (pace.local_steps > 1 or pace.bits < 16 or self._count):
            self._tell(pace.describe())
        replica.pace = pace
        if len(self._laps) >= LEAST_EVIDENCE:
            self._fit_batch(timings)

    def after_local_steps(self, losses: Losses) -> None:
        """Halve the local steps for good if the nodes have drifted apart."""
        progress = self._replica.state.progress
        if have_drifted(self._group.gather(losses, Losses).values(), progress):
            self._tell(f"the peers' data differ too much for {progress.last_unshared} local steps")
            progress.most_unshared = max(1, progress.last_unshared // 2)
            self._replica.commit(self._group.view)
            self.choose()

    def _fit_batch(self, timings: Collection[Timing]) -> None:
        samples, terms = self._replica.learner.samples, self._replica.ledger.terms
        full = min(terms.batch_size or 0, terms.samples[self._group.me])
        taken = min(samples.batch_size, full)
        if (batch := choose_batch(self._own, timings, taken, full)) != taken:
            samples.resize(batch)
            self._laps.clear()
            self._tell(f"taking batches of {batch} out of {full}, to keep pace with the others")

    def _time_links(self) -> None:
        size = min(PROBE_BYTES, self._replica.state.x.nbytes)
        self._own.latency = self._round_seconds(0, tries=3)
        self._own.per_byte = max(0, self._round_seconds(size, tries=2) - self._own.latency) / size

    def _round_seconds(self, size: int, tries: int) -> float:
        """One round alone may find its parcels waiting. Two in a row must cross there and back."""
        padding, pairs = np.zeros(size, np.uint8), []
        for _ in range(tries):
            began = time.monotonic()
            self._group.swap("padding", padding)
            self._group.swap("padding", padding)
            pairs.append(time.monotonic() - began)
        return min(pairs) / 2
