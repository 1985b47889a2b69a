"""Backing off from a run that has begun to diverge."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

MAX_BACKOFFS = 6
BACKOFF = 0.25
# How far above its first value, in multiples of that value, a loss has blown up. One batch's
# loss is noisy, so it needs a far wider margin when no fixed set of samples bears it out.
BLOWN = 1.5
BLOWN_ALONE = 100.0
_WATCHED = ("train_loss", "test_loss")


@dataclass(frozen=True)
class Recovery:
    """What a run would return to. It is the same at every member."""

    # The last good x and its iteration. A method that does not back off has none.
    anchor: Tensor | None
    ceiling: float | None
    anchored_at: int = 0
    backoffs: int = 0
    first_losses: Mapping[str, float] = field(default_factory=dict)

    def capped(self, stepsize: float) -> float:
        return min(stepsize, self.ceiling or stepsize)

    def has_blown_up(self, scores: Mapping[str, float]) -> bool:
        """Whether the network's losses are all far worse than at the start. Overfitting is not."""
        alone = len(self.first_losses) < len(_WATCHED)
        return self._all_above_first(scores, BLOWN_ALONE if alone else BLOWN)

    def after_scores(self, scores: Mapping[str, float], x: Tensor, iteration: int) -> "Recovery":
        """With x as the point to return to, unless it is worse than the start."""
        first = self.first_losses or {name: scores[name] for name in _WATCHED if name in scores}
        if self.anchor is None or self._all_above_first(scores, 0):
            return replace(self, first_losses=first)
        return replace(self, first_losses=first, anchor=x, anchored_at=iteration)

    def backed_off(self, stepsize: float, can_step: bool) -> "Recovery | None":
        """Under a lower ceiling, or None if nothing is left to try."""
        tried_all = self.backoffs >= MAX_BACKOFFS or not (can_step or self.anchored_at)
        if self.anchor is None or not self.first_losses or tried_all:
            return None
        # The stepsize may itself have collapsed on the way out, so the last ceiling is the guide.
        ceiling = BACKOFF * (self.ceiling or stepsize)
        return replace(self, ceiling=ceiling, backoffs=self.backoffs + 1)

    def _all_above_first(self, scores: Mapping[str, float], margin: float) -> bool:
        pairs = [
            (first, scores[name]) for name, first in self.first_losses.items() if name in scores
        ]
        return bool(pairs) and all(loss > first + margin * abs(first) for first, loss in pairs)
