"""Harrell's C-index from counts by time and by risk.

The sites first merge their `SurvivalGrid`s, and then count their rows on the merged one.
"""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import CountArray, Message, added, require_shape
from dasgd_node.scores.estimates import defined, proportion, share_with_variance
from dasgd_node.scores.histogram import Histogram
from dasgd_node.scores.scorecard import Scorecard

TIME_BINS, RISK_BINS = 512, 128


class SurvivalGrid(Message):
    """How the events' times and all rows' risks are spread."""

    # Negated, since a histogram is finest at its top, and early events are in the most pairs.
    earliness: Histogram
    risks: Histogram

    @classmethod
    def of(cls, times: ArrayLike, events: ArrayLike, risks: ArrayLike) -> "SurvivalGrid":
        times, events, risks = _columns(times, events, risks)
        return cls(earliness=Histogram.of(-times[events]), risks=Histogram.of(risks))

    def merged(self, other: "SurvivalGrid") -> "SurvivalGrid":
        return SurvivalGrid(
            earliness=self.earliness.merged(other.earliness), risks=self.risks.merged(other.risks)
        )


class SurvivalCounts(Message):
    """The censored rows and the events, each by bin of time and bin of risk."""

    task: Literal["survival"] = "survival"
    cells: CountArray

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        _, times, risks = (*self.cells.shape, 0, 0, 0)[:3]
        require_shape(self.cells, 2, min(times, TIME_BINS + 1), min(risks, RISK_BINS + 1))
        return self

    @classmethod
    def of(
        cls, times: ArrayLike, events: ArrayLike, risks: ArrayLike, grid: SurvivalGrid | None = None
    ) -> "SurvivalCounts":
        """A higher risk stands for an earlier event. Only counts on one `grid` can be merged."""
        grid = grid or SurvivalGrid.of(times, events, risks)
        times, events, risks = _columns(times, events, risks)
        ends, tops = -grid.earliness.quantiles(TIME_BINS)[::-1], grid.risks.quantiles(RISK_BINS)
        # Someone who is censored at the time of an event has outlived it.
        when = np.where(events, ends.searchsorted(times), ends.searchsorted(times, "right"))
        shape = 2, len(ends) + 1, len(tops) + 1
        places = np.ravel_multi_index((events, when, tops.searchsorted(risks)), shape)
        return cls(cells=np.bincount(places, None, int(np.prod(shape))).reshape(shape))

    def merged(self, other: "SurvivalCounts") -> "SurvivalCounts":
        return SurvivalCounts(cells=added(self.cells, other.cells))

    def scorecard(self, names: list[str] | None = None) -> Scorecard:
        """Pairs within one bin of time are not compared, and those within one of risk tie."""
        events, everyone = self.cells[1], self.cells.sum(0)
        later, earlier = everyone.sum(0) - everyone.cumsum(0), events.cumsum(0) - events
        # For a row in each cell: its pairs as the first to have the event, and as the other.
        leads, follows = later.sum(1, keepdims=True), earlier.sum(1, keepdims=True)
        leads_rightly = later.cumsum(1) - later / 2
        follows_rightly = follows - earlier.cumsum(1) + earlier / 2
        found = {"event_rate": proportion(events.sum(), everyone.sum())}
        if (pairs := (events * leads).sum()) >= 1:
            index = (events * leads_rightly).sum() / pairs
            # Each row's influence on the index gives the variance of this U-statistic.
            as_other = follows_rightly - index * follows
            as_either = as_other + leads_rightly - index * leads
            spread = (self.cells[0] * as_other**2 + events * as_either**2).sum()
            found["c_index"] = share_with_variance(index, spread / pairs**2, events.sum())
        return Scorecard(task="survival", samples=round(everyone.sum()), scores=defined(found))


def _columns(
    times: ArrayLike, events: ArrayLike, risks: ArrayLike
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    times, events, risks = (np.asarray(part, np.float64).ravel() for part in (times, events, risks))
    if not len(times) == len(events) == len(risks) or not np.isfinite([times, risks]).all():
        raise ValueError("each row needs a finite time, an event of 0 or 1, and a finite risk")
    return times, events > 0.5, risks
