"""How `auto` fits itself to slow links and slow devices. Every member decides alike."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low
from typing import Annotated

from pydantic import BaseModel, Field

Seconds = Annotated[float, Field(ge=0, le=1e9)]

# An iteration's bytes are rounded if they take longer than this, and than a share of its work.
ROUNDING_SECONDS = 0.02
ROUNDING_SHARE = 0.1
# How much a plan may magnify the errors of each width.
# Neither limit is a whole number, which stars reach exactly and machines would round apart.
MAGNIFICATIONS = {16: 500.5, 8: 8.5}
# Local steps cost accuracy, so the exchange must be slow both in itself and against the work.
LOCAL_SECONDS = 0.2
LOCAL_RATIO = 3.0
# Fewer steps would save nothing, since their exchange is three times the usual.
LOCAL_STEPS = (8, 32)
# A device is slow if a full batch would keep it busy this many times as long as the median one.
SLOW_RATIO = 2.0
SLOW_SECONDS = 0.01
SMALLEST_BATCH = 4
SMALLEST_SHARE = 1 / 8


class Timing(BaseModel):
    """What one peer has measured. Zero stands for what it has not."""

    # Whether its gradients are rounded to bfloat16 anyway.
    coarse: bool = False
    # Whether it has too few samples to fill a batch, which makes it quick.
    short: bool = False
    # The own work of an iteration that does not probe, and its gradient's part in that.
    busy: Seconds = 0
    gradient: Seconds = 0
    # A round with its neighbours.
    latency: Seconds = 0
    per_byte: Seconds = 0


@dataclass(frozen=True)
class Pace:
    """The bits that a value of y travels in, and the iterations from one exchange to the next."""

    bits: int = 32
    local_steps: int = 1

    def describe(self) -> str:
        often = "iteration" if self.local_steps == 1 else f"{self.local_steps} iterations"
        return f"exchanging {self.bits}-bit values every {often}, to suit the links"


def choose_pace(
    timings: Collection[Timing], values: int, rounds: int, widths: Collection[int], most_steps: int
) -> Pace:
    """The mildest pace at which the links keep up. `widths` are the bits that may be used."""
    busy = max(timing.busy for timing in timings)
    per_bit = rounds * values * max(timing.per_byte for timing in timings) / 8
    bits = 16 if 16 in widths and all(timing.coarse for timing in timings) else 32
    for narrower in sorted(widths, reverse=True):
        if narrower < bits and bits * per_bit > max(ROUNDING_SECONDS, ROUNDING_SHARE * busy):
            bits = narrower
    exchange = bits * per_bit + rounds * max(timing.latency for timing in timings)
    if not busy or exchange < max(LOCAL_SECONDS, LOCAL_RATIO * busy):
        return Pace(bits)
    wanted = min(LOCAL_RATIO * exchange / busy, LOCAL_STEPS[1])
    steps = min(2 ** round(math.log2(wanted)), most_steps)
    return Pace(bits, steps if steps >= LOCAL_STEPS[0] else 1)


def choose_batch(own: Timing, timings: Collection[Timing], batch: int, full: int) -> int:
    """The batch with which this peer keeps up with the median one. It took `batch` so far."""
    usual = median_low([timing.busy for timing in timings if not timing.short] or [own.busy])
    fixed = own.busy - own.gradient
    at_full = fixed + own.gradient * full / batch
    if not own.gradient or at_full < max(SLOW_RATIO * usual, usual + SLOW_SECONDS):
        return full
    fitting = int(batch * (usual - fixed) / own.gradient)
    fitting = min(max(fitting, SMALLEST_BATCH, int(SMALLEST_SHARE * full)), full)
    return batch if 0.85 < fitting / batch < 1.25 else fitting
