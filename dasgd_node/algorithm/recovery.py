"""Backing off from a run that has begun to diverge."""

from dasgd_node.algorithm.presets import Paper
from dasgd_node.algorithm.state import Progress, State

MAX_BACKOFFS = 6
BACKOFF = 0.25
# A loss this many times its own size above a mark has left that mark behind.
BLOWN = 1.5
NEAR = 0.25


def _beyond(loss: float, mark: float | None, margin: float) -> bool:
    return mark is not None and loss > mark + margin * abs(mark)


def has_blown_up(progress: Progress, loss: float, held_out_loss: float | None) -> bool:
    """Whether the network's loss is far worse than at the start. Overfitting alone is not."""
    return _beyond(loss, progress.first_loss, BLOWN) and (
        held_out_loss is None or _beyond(held_out_loss, progress.best, BLOWN)
    )


def mark_good(state: State, loss: float, held_out_loss: float | None) -> None:
    """Remember x as the point to return to, unless it is already on its way out."""
    progress = state.progress
    if progress.first_loss is None:
        progress.first_loss = loss
    worse = _beyond(loss, progress.first_loss, 0) and (
        held_out_loss is None or _beyond(held_out_loss, progress.best, NEAR)
    )
    if "anchor" in state.shared and not worse:
        state.shared["anchor"] = state.x


def back_off(state: State, preset: Paper) -> bool:
    """Return to the last good point under a lower ceiling. False if nothing is left to try."""
    progress = state.progress
    if not preset.adaptive or progress.backoffs >= MAX_BACKOFFS or progress.stopped_at is not None:
        return False
    state.shared["x"] = state.shared["anchor"]
    # The stepsize may itself have collapsed on the way out, so the last ceiling is the guide.
    reached = progress.ceiling or max(progress.stepsize, preset.settings.initial_stepsize)
    progress.stepsize = progress.ceiling = BACKOFF * reached
    if progress.settle_from is None:
        progress.stepsize = min(progress.stepsize, preset.settings.initial_stepsize)
    progress.backoffs += 1
    progress.best_at, progress.troubled = progress.iteration, False
    preset.forget(state)
    return True
