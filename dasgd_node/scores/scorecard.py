"""What a model scored on some rows. It holds no counts by bin, and is small enough to keep."""

from typing import Annotated, Any, Literal

from pydantic import Field, model_validator
from typing_extensions import Self

from dasgd_node.scores.arrays import LARGEST_COUNT, Message
from dasgd_node.scores.estimates import Estimate, Estimates

# With more classes or labels than these there are no curves, AUROC or average precision; no
# confusion matrix; and no scores at all beyond the loss and the accuracy.
MOST_CURVES, MOST_CONFUSED, MOST_PARTS = 20, 100, 1024
CURVE_POINTS = 200
# The scores that summary.json also has for each target or label.
_BY_NAME = ("r2", "mae", "rmse", "auroc", "average_precision")

Share = Annotated[float, Field(ge=0, le=1)]
Rows = Annotated[int, Field(ge=0, le=LARGEST_COUNT)]
Curve = Annotated[list[tuple[Share, Share]], Field(max_length=CURVE_POINTS + 2)]
Scored = Annotated[Estimates, Field(max_length=32)]


class CalibrationBin(Message):
    samples: Rows
    predicted: Share
    observed: Estimate


class Curves(Message):
    # Points of (false positive rate, recall), and of (recall, precision).
    roc: Curve
    precision_recall: Curve
    calibration: list[CalibrationBin] = Field(max_length=CURVE_POINTS)


class Part(Message):
    """One class, label or target. `samples` are the rows that have it."""

    name: str
    samples: Rows
    scores: Scored
    curves: Curves | None = None


class Scorecard(Message):
    """A score that these rows do not define, such as AUROC for one class, is absent."""

    task: Literal["classes", "labels", "quantities", "survival", "anomalies"]
    samples: Rows
    scores: Scored
    parts: list[Part] = Field(default=[], max_length=MOST_PARTS)
    # A row for each true class, and a column for each answer.
    confusion: list[list[Rows]] | None = None
    # Whether the counts had noise added for privacy. The intervals allow for it.
    noisy: bool = False
    # Sentences on what is left out, and why.
    notes: list[str] = Field(default=[], max_length=8)

    @model_validator(mode="after")
    def _is_square(self) -> Self:
        rows = self.confusion
        if rows is not None and {len(rows), *map(len, rows)} != {len(self.parts)}:
            raise ValueError("has a confusion matrix that does not fit its classes")
        return self

    def brief(self) -> "Scorecard":
        """Without curves, and with the classes only if they are few."""
        if len(self.parts) > MOST_CURVES:
            return self.model_copy(update={"parts": [], "confusion": None})
        parts = [part.model_copy(update={"curves": None}) for part in self.parts]
        return self.model_copy(update={"parts": parts})

    @property
    def has_several_targets(self) -> bool:
        """Or several labels."""
        return self.task in ("quantities", "labels") and len(self.parts) > 1

    def values(self, prefix: str = "test_") -> dict[str, float]:
        """The number of samples and each score's value, under the keys of summary.json."""
        scores = {prefix + name: estimate.value for name, estimate in self.scores.items()}
        if self.has_several_targets and len(self.parts) <= MOST_CURVES:
            for part in self.parts:
                keys = [key for key in _BY_NAME if key in part.scores]
                scores |= {f"{prefix}{key}_{part.name}": part.scores[key].value for key in keys}
        return {f"{prefix}samples": self.samples} | scores

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)


def named(names: list[str] | None, count: int) -> list[str]:
    """`count` names. Numbers stand in for those that are not given."""
    given = (names or [])[:count]
    return given + [str(number) for number in range(len(given), count)]
