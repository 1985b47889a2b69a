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
# Local steps cost accuracy, so the exchange must be slow both in itself and against the work.
LOCAL_SECONDS = 0.2
LOCAL_RATIO = 3.0
# Fewer steps would save little, since their exchange is twice the usual.
LOCAL_STEPS = (8, 16, 32)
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

    def describe(self) -> str:
        often = "iteration" if self.local_steps == 1 else f"{self.local_steps} iterations"
        return f"exchanging {self.bits}-bit values every {often}, to suit the links"


def choose_pace(
    timings: Collection[Timing], values: int, hops: int, rounds: bool, most_steps: int
) -> tuple[int, int]:
    """The mildest bits and local steps at which the links keep up. `rounds` allows rounding."""
    busy = max(timing.busy for timing in timings)
    per_bit = values * max(timing.per_byte for timing in timings) / 8

    def transfer(bits: int) -> float:
        # Sums need room for carries, so the way up is twice as wide.
        return (min(2 * bits, 32) + bits) * per_bit

    bits = 16 if rounds and all(timing.coarse for timing in timings) else 32
    while rounds and bits > 8 and transfer(bits) > max(ROUNDING_SECONDS, ROUNDING_SHARE * busy):
        bits //= 2
    exchange = transfer(bits) + hops * max(timing.latency for timing in timings)
    if not busy or exchange < max(LOCAL_SECONDS, LOCAL_RATIO * busy):
        return bits, 1
    wanted = LOCAL_RATIO * exchange / busy
    nearest = min(LOCAL_STEPS, key=lambda steps: max(steps / wanted, wanted / steps))
    return bits, min(nearest, most_steps) if most_steps >= LOCAL_STEPS[0] else 1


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
