"""How `auto` fits itself to slow links and slow devices. Every member decides alike."""

from collections.abc import Collection
from dataclasses import dataclass
from statistics import median_low
from typing import Annotated

from pydantic import BaseModel, Field

Seconds = Annotated[float, Field(ge=0, le=1e9)]

# An iteration's bytes are rounded if they take longer than this, and than a share of its work.
ROUNDING_SECONDS = 0.02
ROUNDING_SHARE = 0.1
# The widths to choose from. The last is quantised, and takes a fifteenth more for its scales.
BITS = (32, 16, 3)
# Local steps need more epochs, so the exchange must be slow in itself and against the work. There
# are then enough of them for the exchanges to take a small share of the time.
LOCAL_SECONDS = 0.2
LOCAL_RATIO = 0.5
LOCAL_SHARE = 0.03
LOCAL_STEPS = (4, 8, 16, 32)
EXCHANGES_AN_EPOCH = 2
# Until the work has been timed, it is taken to last this long.
UNTIMED_SECONDS = 1.0
# The rise in loss that counts as drift: a share of the loss, and one of the first loss.
DRIFT = 0.1
LEAST_DRIFT = 0.02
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
    # Whether its topology says `traffic: low`.
    sparing: bool = False
    # The own work of an iteration that does not probe, and its gradient's part in that.
    busy: Seconds = 0
    gradient: Seconds = 0
    # A round with its neighbours.
    latency: Seconds = 0
    per_byte: Seconds = 0


@dataclass(frozen=True)
class Pace:
    """The bits of a step's values, and the iterations from one exchange to the next."""

    bits: int = 32
    local_steps: int = 1
    # The most local steps that the data has been seen to allow.
    most_steps: int | None = None
    # Whether the last exchange showed drift. One batch is too little to go by.
    drifted: bool = False

    def describe(self) -> str:
        often = "iteration" if self.local_steps == 1 else f"{self.local_steps} iterations"
        return f"{self.bits}-bit values every {often}"


def link_bytes(values: int, bits: int, width: int = 32) -> float:
    """What one exchange sends over a link of the tree, up and down, for values of `width` bits."""
    up, down = (width, bits) if bits >= 16 else (bits * 16 / 15,) * 2
    return values * (up + (width if bits == 32 else down)) / 8


def choose_pace(
    timings: Collection[Timing], values: int, hops: int, rounds: bool, most_steps: int
) -> tuple[int, int]:
    """The mildest bits and local steps at which the links keep up. `rounds` allows rounding."""
    most_steps = most_steps if hops and most_steps >= LOCAL_STEPS[0] else 1
    if hops and any(timing.sparing for timing in timings):
        return BITS[-1 if rounds else 0], min(LOCAL_STEPS[-1], most_steps)
    busy = max(timing.busy for timing in timings)
    per_byte = max(timing.per_byte for timing in timings)
    widths = BITS[all(timing.coarse for timing in timings) :] if rounds else BITS[:1]
    for bits in widths:
        transfer = link_bytes(values, bits) * per_byte
        if transfer <= max(ROUNDING_SECONDS, ROUNDING_SHARE * busy):
            break
    exchange = transfer + hops * max(timing.latency for timing in timings)
    busy = busy or UNTIMED_SECONDS
    if exchange < max(LOCAL_SECONDS, LOCAL_RATIO * busy):
        return bits, 1
    wanted = exchange / busy / LOCAL_SHARE
    nearest = min(LOCAL_STEPS, key=lambda steps: max(steps / wanted, wanted / steps))
    return bits, min(nearest, most_steps)


def have_drifted(before: float, after: float, first_loss: float) -> bool:
    """Whether averaging undid the local steps, as it does when each peer fits its own classes.

    Where the peers' data are alike, it removes noise and so lowers the loss.
    """
    return after - before > DRIFT * abs(before) + LEAST_DRIFT * abs(first_loss)


def choose_batch(own: Timing, timings: Collection[Timing], batch: int, full: int) -> int:
    """The batch with which this peer keeps up with the median one. It took `batch` so far.

    Only gradients count, since the rest of the work depends on which shards a peer owns.
    """
    usual = median_low(
        [timing.gradient for timing in timings if not timing.short] or [own.gradient]
    )
    if own.gradient * full / batch < max(SLOW_RATIO * usual, usual + SLOW_SECONDS):
        return full
    fitting = int(batch * usual / own.gradient)
    fitting = min(max(fitting, SMALLEST_BATCH, int(SMALLEST_SHARE * full)), full)
    return batch if 0.85 < fitting / batch < 1.25 else fitting
