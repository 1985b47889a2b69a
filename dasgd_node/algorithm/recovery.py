"""Backing off from a run that has begun to diverge."""

from collections.abc import Mapping

from dasgd_node.algorithm.method import Method
from dasgd_node.algorithm.state import Progress, State

MAX_BACKOFFS = 6
BACKOFF = 0.25
# How far above its first value, in multiples of that value, a loss has blown up. One batch's
# loss is noisy, so it needs a far wider margin when no fixed set of samples bears it out.
BLOWN = 1.5
BLOWN_ALONE = 100.0
_WATCHED = ("train_loss", "test_loss")


def _all_above_first(progress: Progress, scores: Mapping[str, float], margin: float) -> bool:
    pairs = [
        (first, scores[name]) for name, first in progress.first_losses.items() if name in scores
    ]
    return bool(pairs) and all(loss > first + margin * abs(first) for first, loss in pairs)


def has_blown_up(progress: Progress, scores: Mapping[str, float]) -> bool:
    """Whether the network's losses are all far worse than at the start. Overfitting is not."""
    alone = len(progress.first_losses) < len(_WATCHED)
    return _all_above_first(progress, scores, BLOWN_ALONE if alone else BLOWN)


def mark_good(state: State, scores: Mapping[str, float]) -> None:
    """Remember x as the point to return to, unless it is worse than the start."""
    progress = state.progress
    progress.first_losses = progress.first_losses or {n: scores[n] for n in _WATCHED if n in scores}
    if "anchor" in state.shared and not _all_above_first(progress, scores, 0):
        state.shared["anchor"], progress.anchored_at = state.x, progress.iteration


def back_off(state: State, method: Method, can_step: bool) -> bool:
    """Return to the last good point under a lower ceiling. False if nothing is left to try."""
    progress = state.progress
    if not method.adaptive or progress.backoffs >= MAX_BACKOFFS:
        return False
    if not can_step and not progress.anchored_at:
        return False
    if can_step and progress.settle_from is None:
        progress.stopped_at = progress.reason = None
    state.shared["x"] = state.shared["anchor"]
    # The stepsize may itself have collapsed on the way out, so the last ceiling is the guide.
    reached = progress.ceiling or max(progress.stepsize, method.settings.initial_stepsize)
    progress.stepsize = progress.ceiling = BACKOFF * reached
    if progress.settle_from is None:
        progress.stepsize = min(progress.stepsize, method.settings.initial_stepsize)
    progress.backoffs += 1
    progress.best_at, progress.troubled = progress.iteration, False
    method.forget(state)
    return True
