"""When a node winds its stepsize down, and when it stops.

With minibatches Line 16 never takes the stepsize below tau. Settling takes it to zero along a
half cosine, over as many iterations as came before, so that the paper's rule fires.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.algorithm.mixing import norm
from dasgd_node.algorithm.state import Progress, State, StopReason

IMPROVEMENT = 0.01
# A share of the first loss. On separable data the loss would else improve by 1% for ever.
NEGLIGIBLE = 3e-4
# How long the held-out loss may fail to improve: some epochs, within bounds that are in
# iterations, or a share of the run if that is longer.
PATIENCE_EPOCHS = 5
PATIENCE_BOUNDS = (150, 2000)
PATIENCE_SHARE = 0.25
# With exact gradients: the iterations, at least, in which |y1| must halve.
STALL_ITERATIONS = 1000
# On request, settling takes a tenth of the run so far, within these bounds.
HURRIED_ITERATIONS = (20, 100)


def current_stepsize(progress: Progress) -> float:
    """The stepsize that the next iteration takes."""
    if progress.stopped_at is not None:
        return 0.0
    if progress.settle_from is None or progress.settle_until is None:
        return progress.stepsize
    left = max(0, progress.settle_until - progress.iteration)
    share = left / max(1, progress.settle_until - progress.settle_from)
    return progress.stepsize * math.sin(math.pi / 2 * share) ** 2


@dataclass(frozen=True)
class Stopping:
    """One node's stopping rule. `budget` and `epoch` are in iterations."""

    tau: float
    settles: bool
    exact_gradients: bool
    budget: int | None
    epoch: float

    def after_iteration(self, state: State, gradient: Tensor, taken: float) -> None:
        """Stop this node if its own rule says so. `taken` is the stepsize just used."""
        progress = state.progress
        t = progress.iteration
        halfway = self.budget is not None and 2 * t >= self.budget
        if self.settles and halfway and not self.exact_gradients and progress.settle_from is None:
            self._settle(progress, 2 * t, "budget")
        if progress.stopped_at is not None:
            return
        if self.settles and self.exact_gradients:
            self._watch_tracker(state, gradient)
        # A stepsize that starts below tau and is still growing has not fallen there.
        if (stepsize := current_stepsize(progress)) < self.tau and stepsize <= taken:
            progress.stopped_at = t
            progress.reason = progress.reason or "converged"

    def after_review(self, progress: Progress, held_out_loss: float) -> None:
        """Start settling if the network's held-out loss has levelled off."""
        t = progress.iteration
        if self.exact_gradients:
            return
        least = NEGLIGIBLE * abs(progress.first_losses["train_loss"])
        best = progress.best
        if best is None or best - held_out_loss > max(IMPROVEMENT * abs(best), least):
            progress.best, progress.best_at = held_out_loss, t
        levelled = t - progress.best_at >= self._patience(t)
        if self.settles and progress.settle_from is None and levelled:
            self._settle(progress, 2 * t, "converged")

    def watches_held_out(self, progress: Progress) -> bool:
        """Whether the held-out loss could still start the settling before the budget does."""
        in_time = self.budget is None or 2 * self._patience(0) < self.budget
        return progress.settle_from is None and (in_time or not self.settles)

    def hurry(self, progress: Progress) -> None:
        """Settle soon, because an operator asked."""
        least, most = HURRIED_ITERATIONS
        until = progress.iteration + min(max(progress.iteration // 10, least), most)
        if until < (progress.settle_until or until + 1):
            self._settle(progress, until, "stopped")

    def reopen(self, progress: Progress, stepsize: float) -> None:
        """Take steps again after the members, and so the optimum, have changed."""
        if self.exact_gradients:
            progress.best, progress.best_at = None, progress.iteration
        if progress.stopped_at is not None and progress.settle_from is None:
            progress.stopped_at = progress.reason = None
            if progress.stepsize < self.tau:
                progress.stepsize = max(progress.stepsize, stepsize)

    def spent(self, progress: Progress) -> bool:
        return self.budget is not None and progress.iteration >= self.budget

    def has_steps_left(self, progress: Progress) -> bool:
        """Whether the schedule, which all nodes share, allows another step."""
        ends = [end for end in (self.budget, progress.settle_until) if end is not None]
        return all(progress.iteration < end for end in ends)

    def _patience(self, t: int) -> float:
        least, most = PATIENCE_BOUNDS
        return max(min(PATIENCE_EPOCHS * self.epoch, most), least, PATIENCE_SHARE * t)

    def _settle(self, progress: Progress, until: int, reason: StopReason) -> None:
        """A node that has stopped takes the dates too, since evaluations are timed by them."""
        progress.stepsize = current_stepsize(progress)
        progress.settle_from = progress.iteration
        progress.settle_until = min(until, self.budget or until)
        if progress.stopped_at is None:
            progress.reason = reason

    def _watch_tracker(self, state: State, gradient: Tensor) -> None:
        """Stop when y1 has vanished against the gradients it is made of, or no longer falls."""
        progress, size = state.progress, norm(state.y1)
        t = progress.iteration
        progress.largest_gradient = max(progress.largest_gradient, size, norm(gradient))
        if progress.best is None or size < progress.best / 2:
            progress.best, progress.best_at = size, t
        if size <= torch.finfo(gradient.dtype).eps ** (2 / 3) * progress.largest_gradient:
            progress.stopped_at, progress.reason = t, "converged"
        elif t - progress.best_at > max(STALL_ITERATIONS, t / 3):
            progress.stopped_at, progress.reason = t, "stalled"
