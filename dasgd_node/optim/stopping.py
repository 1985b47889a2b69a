"""When the stepsize winds down, and when a peer stops.

With minibatches Line 16 never takes the stepsize below tau. Settling takes it to zero along a
half cosine, over as many iterations as came before, so that the paper's rule fires.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

StopReason = Literal["converged", "budget", "stopped", "stalled"]

IMPROVEMENT = 0.01
# A share of the first loss. On separable data the loss would else improve by 1% for ever.
NEGLIGIBLE = 3e-4
# How long the held-out loss may fail to improve: some epochs, within bounds that are in
# iterations, or a share of the run if that is longer.
PATIENCE_EPOCHS = 5
PATIENCE_BOUNDS = (150, 2000)
PATIENCE_SHARE = 0.25
# With exact gradients: the iterations, at least, in which |y1| must halve, and by the bytes of a
# value, the share of the largest gradient at which it has vanished. That is epsilon^(2/3).
STALL_ITERATIONS = 1000
VANISHED = {4: 2.42e-5, 8: 3.67e-11}
# On request, settling takes a tenth of the run so far, within these bounds.
HURRIED_ITERATIONS = (20, 100)


@dataclass(frozen=True)
class Progress:
    """Where the run is. It is the same at every member."""

    iteration: int = 0
    settle_from: int | None = None
    settle_until: int | None = None
    # The share of the stepsize at `settle_from`, which is under 1 if settling was cut short.
    settle_share: float = 1
    reason: StopReason | None = None
    # The best held-out loss, and when it came.
    best: float | None = None
    best_at: int = 0
    # Whether the members have learnt that all have stopped.
    over: bool = False

    @property
    def share(self) -> float:
        """How much of the stepsize the next iteration takes."""
        if self.settle_from is None or self.settle_until is None:
            return 1.0
        left = max(0, self.settle_until - self.iteration)
        sine = _sine(math.pi / 2 * left / max(1, self.settle_until - self.settle_from))
        return self.settle_share * sine * sine


@dataclass(frozen=True)
class Halt:
    """One peer's own stopping rule. Under a synchronous method all members come to the same."""

    at: int | None = None
    reason: StopReason | None = None
    # With exact gradients: the smallest |y1| and when it came, and the largest gradient.
    smallest: float | None = None
    smallest_at: int = 0
    largest: float = 0


@dataclass(frozen=True)
class Stopping:
    """The rule's settings. `budget` and `epoch` are in iterations."""

    tau: float
    settles: bool
    full_batch: bool
    budget: int | None
    epoch: float

    def advanced(self, progress: Progress) -> Progress:
        """One iteration on. Settling starts at half the budget."""
        progress = replace(progress, iteration=(t := progress.iteration + 1))
        halfway = self.budget is not None and 2 * t >= self.budget
        if self.settles and halfway and not self.full_batch and progress.settle_from is None:
            return self._settling(progress, 2 * t, "budget")
        return progress

    def after_stepsize(self, halt: Halt, progress: Progress, taken: float, coming: float) -> Halt:
        """The paper's rule. A stepsize that starts below tau and still grows has not fallen."""
        if halt.at is None and coming < self.tau and coming <= taken:
            return replace(halt, at=progress.iteration, reason=progress.reason or "converged")
        return halt

    def after_gradient(self, halt: Halt, t: int, y1: float, gradient: float, width: int) -> Halt:
        """Stop when |y1| has vanished against the gradients it is made of, or no longer falls."""
        if halt.at is not None:
            return halt
        halt = replace(halt, largest=max(halt.largest, y1, gradient))
        if halt.smallest is None or y1 < halt.smallest / 2:
            halt = replace(halt, smallest=y1, smallest_at=t)
        if y1 <= VANISHED[width] * halt.largest:
            return replace(halt, at=t, reason="converged")
        if t - halt.smallest_at > max(STALL_ITERATIONS, t / 3):
            return replace(halt, at=t, reason="stalled")
        return halt

    def after_evaluation(self, progress: Progress, loss: float, first_loss: float) -> Progress:
        """Start settling if the network's held-out loss has levelled off."""
        if self.full_batch:
            return progress
        t, best = progress.iteration, progress.best
        if best is None or best - loss > max(IMPROVEMENT * abs(best), NEGLIGIBLE * abs(first_loss)):
            progress = replace(progress, best=loss, best_at=t)
        levelled = t - progress.best_at >= self._patience(t)
        if self.settles and progress.settle_from is None and levelled:
            return self._settling(progress, 2 * t, "converged")
        return progress

    def watches_held_out(self, progress: Progress) -> bool:
        """Whether the held-out loss could still start the settling before the budget does."""
        in_time = self.budget is None or 2 * self._patience(0) < self.budget
        return progress.settle_from is None and (in_time or not self.settles)

    def hurried(self, progress: Progress) -> Progress:
        """Settle soon, because an operator asked."""
        least, most = HURRIED_ITERATIONS
        until = progress.iteration + min(max(progress.iteration // 10, least), most)
        if until < (progress.settle_until or until + 1):
            return self._settling(progress, until, "stopped")
        return progress

    def has_ended(self, progress: Progress) -> bool:
        return progress.over or (self.budget is not None and progress.iteration >= self.budget)

    def has_steps_left(self, progress: Progress) -> bool:
        ends = [end for end in (self.budget, progress.settle_until) if end is not None]
        return all(progress.iteration < end for end in ends)

    def _patience(self, t: int) -> float:
        least, most = PATIENCE_BOUNDS
        return max(min(PATIENCE_EPOCHS * self.epoch, most), least, PATIENCE_SHARE * t)

    def _settling(self, progress: Progress, until: int, reason: StopReason) -> Progress:
        return replace(
            progress,
            settle_from=progress.iteration,
            settle_until=min(until, self.budget or until),
            settle_share=progress.share,
            reason=reason,
        )


def _sine(angle: float) -> float:
    """Up to pi / 2, by its series. `math.sin` differs between C libraries in the last bit."""
    total = 1.0
    for n in range(22, 0, -2):
        total = 1 - total * angle * angle / (n * (n + 1))
    return angle * total
