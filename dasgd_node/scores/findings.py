"""What the end of a run finds, as the peers share it and as scores.json holds it."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from dasgd_node.scores.arrays import Message
from dasgd_node.scores.coefficients import Coefficients
from dasgd_node.scores.scorecard import Rows, Scorecard

ScoredOn = Literal["test set", "held out", "both"]
# How a model does on some rows, where that is beyond doubt.
Standing = Literal["better than chance", "unclear", "worse than chance"]
# Among many classes, few rows cannot show an accuracy to be under chance. Then this bound will do.
PLAINLY_WRONG = 0.4
# An AUROC up to this is what shuffled class names give.
ROUGHLY_CHANCE = 0.55


class Site(Message):
    """One site's exact scores."""

    samples: Rows
    held_out: bool
    # The loss, the accuracy and the user's metrics.
    means: dict[str, float] = Field(default={}, max_length=256)
    card: Scorecard | None = None
    standing: Standing = "unclear"

    def values(self, prefix: str) -> dict[str, float]:
        """Under the keys of summary.json. A user's metric keeps its name."""
        scores = self.card.values(prefix) if self.card else {}
        means = {prefix + name: mean for name, mean in self.means.items()}
        return scores | means | {f"{prefix}samples": self.samples}


class Findings(Message):
    """The network's, and the same at every peer. Under privacy it has no `sites`."""

    samples: Rows | None
    scored_on: ScoredOn
    card: Scorecard | None = None
    sites: dict[str, Site] = Field(default_factory=dict)
    coefficients: Coefficients | None = None
    notes: list[Annotated[str, Field(max_length=2000)]] = Field(default=[], max_length=16)

    @property
    def suspects(self) -> list[str]:
        """The sites at which the model is worse than chance, if it is better at another."""
        if all(site.standing != "better than chance" for site in self.sites.values()):
            return []
        return [peer for peer, site in self.sites.items() if site.standing == "worse than chance"]

    def values(self) -> dict[str, float | None]:
        """Under the keys of summary.json."""
        scores = self.card.values() if self.card else {}
        return {**scores, "test_samples": self.samples}


class ScoresFile(Message):
    """scores.json. `own` and `alone` have never left the site under privacy."""

    format: int = Field(default=1, ge=1, le=1)
    id: str
    network: Findings
    own: Site | None = None
    # Of a model that the site trained by itself, on the same rows as `own`.
    alone: Site | None = None


def scored_on(held_out: Mapping[str, bool]) -> ScoredOn:
    """From whether each site that has rows to score held them out."""
    kinds = set(held_out.values())
    return "both" if len(kinds) > 1 else "test set" if kinds == {False} else "held out"


def standing(*cards: Scorecard | None) -> Standing:
    """Worse than chance on any of these sets of rows, or else better on any."""
    found = {_standing(card) for card in cards if card}
    order: tuple[Standing, ...] = "worse than chance", "better than chance"
    return next((each for each in order if each in found), "unclear")


def _standing(card: Scorecard) -> Standing:
    scores, classes = card.scores, len(card.parts)
    for name, chance in (("auroc", 0.5), ("c_index", 0.5), ("r2", 0.0)):
        if name in scores and scores[name].low > chance:
            return "better than chance"
        if name in scores and scores[name].high < chance:
            return "worse than chance"
    if card.task != "classes" or not classes or not (accuracy := scores.get("accuracy")):
        return "unclear"
    if accuracy.low > 1 / classes:
        return "better than chance"
    wrong = accuracy.value < 1 / classes and accuracy.high < max(1 / classes, PLAINLY_WRONG)
    # A site that has little but a rare class may get few rows right from a sound model.
    varied = sum(part.samples > 0 for part in card.parts) > 1
    ranked = "auroc" in scores and scores["auroc"].value > ROUGHLY_CHANCE
    return "worse than chance" if wrong and varied and not ranked else "unclear"
