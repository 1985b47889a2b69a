"""Scores under differential privacy, from one vector of counts that gets noise.

The vector is made of histograms. A person adds at most 1 in all to each, and each is scaled by
the root of its share, so that a person moves the vector by at most 1. A measure v in [0, 1] is
the histogram (v, 1 - v). Its sum is the number of people, which may itself be a secret.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from dasgd_node.scores.classes import ClassCounts
from dasgd_node.scores.estimates import Estimate, Estimates, Z, defined, proportion
from dasgd_node.scores.histogram import Histogram
from dasgd_node.scores.ranking import CALIBRATION_BINS, Ranking, probabilities_of
from dasgd_node.scores.scorecard import MOST_CURVES, Curves, Part, Scorecard

# "two": two classes. "several": up to MOST_CURVES. "quantity": one target. The last two give
# only means, for all other tasks.
Kind = Literal["two", "several", "quantity", "accuracy", "loss"]
SHARES: dict[Kind, dict[str, float]] = {
    "two": {"loss": 0.15, "confusion": 0.5, "ranking": 0.35},
    "several": {"loss": 0.2, "accuracy": 0.5, "confusion": 0.3},
    "quantity": {"loss": 0.45, "error": 0.2, "square": 0.25, "target": 0.1},
    "accuracy": {"loss": 0.2, "accuracy": 0.8},
    "loss": {"loss": 1.0},
}
_NOTES: dict[Kind, str] = {
    "two": "Probabilities were counted in {bins} bins, which the intervals also allow for.",
    "several": "Under privacy, AUROC needs two classes, as noise would drown more. If there are "
    "only two, list them under data.classes.",
    "quantity": "Under privacy an error counts up to 2 of the target's deviations.",
    "accuracy": "Under privacy, scores by class need one label a row and at most "
    f"{MOST_CURVES} classes: otherwise the noise would drown them.",
    "loss": "Under privacy, R² and MAE need one target a row, as noise would drown more.",
}
# A row's loss counts up to this: for classes, and in a regression target's variances.
MOST_CLASS_LOSS, MOST_SQUARED_ERROR = 6.0, 4.0
# A target counts up to this many deviations from its mean.
FURTHEST_TARGET = 3.0
# The bins on each side of a probability of one half. They widen towards log-odds of sinh(3) = 10.
HALF_BINS, REACH = (3, 32), 3.0
# With this many people for each deviation of the noise, a small share of the budget first finds
# where the log-odds lie, and the bins are put there.
SURVEY_SIGNAL, SURVEY_SHARE = 300, 0.05
SURVEY_EDGES = np.sinh(np.linspace(-6, 6, 97))
# Noise is added again this many times, to see how far it moves each score.
TRIALS = 40

Histograms = dict[str, np.ndarray]


@dataclass(frozen=True)
class NoisyScoring:
    """Rests on public facts alone. `sigma` is the noise, and `people` about how many are scored."""

    kind: Kind
    sigma: float
    people: float
    classes: int = 0
    # Of a regression's target, as they were released before training.
    mean: float = 0
    deviation: float = 1
    # From a survey: how much of the bins' attention each of its cells gets.
    spread: tuple[float, ...] | None = None

    @property
    def most_loss(self) -> float:
        regression = self.kind in ("quantity", "loss")
        return (
            MOST_SQUARED_ERROR * self.deviation * self.deviation if regression else MOST_CLASS_LOSS
        )

    def noise(self, name: str) -> float:
        """The deviation of each of a histogram's counts."""
        return self.sigma / math.sqrt(SHARES[self.kind][name])

    @property
    def wants_survey(self) -> bool:
        return self.kind == "two" and self.people >= SURVEY_SIGNAL * self.sigma

    def survey(self, rows: Mapping[str, np.ndarray], weights: np.ndarray) -> np.ndarray:
        """One site's histogram of class and log-odds, for a release with SURVEY_SHARE."""
        cells = len(SURVEY_EDGES) - 1
        places = SURVEY_EDGES[1:-1].searchsorted(rows["log_odds"]) + cells * (rows["truth"] > 0.5)
        return np.bincount(places, weights, 2 * cells).astype(float)

    def surveyed(self, noisy: np.ndarray) -> "NoisyScoring":
        """With bins that hold like shares of each class, and the noise of the remaining share."""
        counts = (noisy * (noisy > 3 * self.sigma / math.sqrt(SURVEY_SHARE))).reshape(2, -1)
        # Some bins stay where they were, for a class too rare to stand out from the noise.
        usual = np.where(
            np.abs(SURVEY_EDGES[1:] + SURVEY_EDGES[:-1]) < 2 * np.sinh(REACH), 4e-3, 1e-6
        )
        spread = usual + sum(part / max(math.fsum(part), 1) for part in counts)
        sigma = self.sigma / math.sqrt(1 - SURVEY_SHARE)
        return replace(self, sigma=sigma, spread=tuple(spread.tolist()))

    def vector(self, rows: Mapping[str, np.ndarray], weights: np.ndarray) -> np.ndarray:
        """One site's counts. Each person's `weights` must add up to at most 1."""

        def pair(values: np.ndarray) -> np.ndarray:
            values = values.clip(0, 1)
            return np.array([weights @ values, weights @ (1 - values)])

        def place(name: str) -> np.ndarray:
            return rows[name].clip(0, self.classes - 1).astype(np.intp)

        found = {"loss": pair(rows["loss"] / self.most_loss)}
        if "accuracy" in self._sizes:
            found["accuracy"] = pair(rows["accuracy"])
        if "confusion" in self._sizes:
            cells = place("truth") * self.classes + place("answer")
            found["confusion"] = np.bincount(cells, weights, self._sizes["confusion"])
        if self.kind == "two":
            cells = place("truth") * self._bins + self._edges[1:-1].searchsorted(rows["log_odds"])
            found["ranking"] = np.bincount(cells, weights, self._sizes["ranking"])
        if self.kind == "quantity":
            gaps = ((rows["truth"] - self.mean) / (FURTHEST_TARGET * self.deviation)).clip(-1, 1)
            found["error"] = pair(np.sqrt((rows["loss"] / self.most_loss).clip(0)))
            found |= {"square": pair(gaps * gaps), "target": pair((gaps + 1) / 2)}
        shares = SHARES[self.kind].items()
        return np.concatenate([math.sqrt(share) * found[name] for name, share in shares])

    def histograms(self, vector: np.ndarray) -> Histograms:
        """The sum of the sites' vectors, as counts of people."""
        parts = np.split(vector, np.cumsum(list(self._sizes.values()))[:-1])
        shares = SHARES[self.kind].items()
        return {name: part / math.sqrt(s) for (name, s), part in zip(shares, parts, strict=True)}

    def loss(self, noisy: Histograms) -> float | None:
        part, rest = noisy["loss"].clip(0).tolist()
        return self.most_loss * part / (part + rest) if part + rest else None

    def scorecard(self, noisy: Histograms, names: list[str] | None) -> Scorecard:
        """Each interval joins the error of sampling with those of the noise and of the bins."""
        counts, random = self._consistent(noisy), np.random.default_rng(0)
        trials = [
            self._card(self._consistent(self._with_noise(counts, random)), names)
            for _ in range(TRIALS)
        ]
        extremes = [self._card(counts, names, lean) for lean in (-1, 1)]
        card = self._card(counts, names, curves=True)
        parts = [
            part.model_copy(
                update={
                    "scores": _widened(
                        part, *([c.parts[at] for c in s] for s in (trials, extremes))
                    ),
                    "curves": part.curves and self._widened_curves(part.curves),
                }
            )
            for at, part in enumerate(card.parts)
        ]
        changes = {"scores": _widened(card, trials, extremes), "parts": parts, "noisy": True}
        notes = [_NOTES[self.kind].format(bins=self._bins)]
        return card.model_copy(update=changes | {"notes": notes})

    @cached_property
    def _edges(self) -> np.ndarray:
        """In log-odds, with one at zero. More bins rank more finely, and each brings its noise."""
        least, most = HALF_BINS
        half = min(max(int(math.sqrt(self.people / self.sigma)), least), most)
        if self.spread is None:
            return np.sinh(np.arange(-half, half + 1) * REACH / half)
        below = np.append(0, np.cumsum(self.spread)) / sum(self.spread)
        edges = np.interp(np.linspace(0.001, 0.999, 2 * half), below, SURVEY_EDGES)
        # Their number must not hang on how a device rounds.
        return np.sort(np.append(np.where(edges == 0, 1e-9, edges), 0))

    @property
    def _middles(self) -> np.ndarray:
        return (self._edges[1:] + self._edges[:-1]) / 2

    @cached_property
    def _bins(self) -> int:
        return len(self._edges) - 1

    @cached_property
    def _sizes(self) -> dict[str, int]:
        sizes = {"confusion": self.classes**2, "ranking": 2 * self._bins}
        return {name: sizes.get(name, 2) for name in SHARES[self.kind]}

    def _with_noise(self, counts: Histograms, random: np.random.Generator) -> Histograms:
        return {name: random.normal(part, self.noise(name)) for name, part in counts.items()}

    def _consistent(self, noisy: Histograms) -> Histograms:
        """Counts that are not negative, where a fine histogram adds up to the coarse one."""
        counts = {name: part.clip(0) for name, part in noisy.items()}
        groups: np.ndarray
        if self.kind == "two":
            coarse, fine, groups = (
                "confusion",
                "ranking",
                np.append(above := self._middles > 0, 2 + above),
            )
        elif self.kind == "several":
            coarse, fine = "accuracy", "confusion"
            groups = 1 - np.eye(self.classes, dtype=np.intp).ravel()
        else:
            return counts
        for group, total in enumerate(noisy[coarse].tolist()):
            cells = noisy[fine][inside := groups == group]
            trust = self.noise(coarse) ** 2 / (len(cells) * self.noise(fine) ** 2)
            counts[coarse][group] = total = max((total + trust * cells.sum()) / (1 + trust), 0)
            counts[fine][inside] = _with_sum(cells, total)
        return counts

    def _card(
        self, counts: Histograms, names: list[str] | None, lean: int = 0, curves: bool = False
    ) -> Scorecard:
        """`lean` puts each bin's rows at the ends that are best for the model, or worst."""
        if "confusion" in counts:
            confusion = counts["confusion"].reshape(self.classes, -1)
            rankings = self._rankings(counts["ranking"], lean) if self.kind == "two" else []
            return ClassCounts.of_confusion(confusion, rankings).scorecard(names, curves)
        means = {name: proportion(pair[0], pair.sum()) for name, pair in counts.items()}
        if self.kind == "accuracy":
            scores, people = defined({"accuracy": means["accuracy"]}), counts["accuracy"].sum()
            return Scorecard(task="classes", samples=round(people), scores=scores)
        scores, people = self._regression(defined(means)), counts["loss"].sum()
        return Scorecard(task="quantities", samples=round(people), scores=scores)

    def _rankings(self, counts: np.ndarray, lean: int) -> list[Ranking]:
        shift = 0.49 * lean * np.diff(self._edges)
        pairs = zip(
            (self._middles - shift, self._middles + shift), counts.reshape(2, -1), strict=True
        )
        first, second = (Histogram(values=values, counts=part) for values, part in pairs)
        return [
            Ranking.of_bins(_mirrored(first), _mirrored(second)),
            Ranking.of_bins(second, first),
        ]

    def _regression(self, means: Estimates) -> Estimates:
        most, found = math.sqrt(self.most_loss), {}
        if loss := means.get("loss"):
            found["rmse"] = Estimate(**{key: most * math.sqrt(value) for key, value in loss})
        if error := means.get("error"):
            found["mae"] = Estimate(**{key: most * value for key, value in error})
        if loss and (square := means.get("square")) and (target := means.get("target")):
            spread = square.value - (2 * target.value - 1) ** 2
            if spread > 1e-6:
                ratio = MOST_SQUARED_ERROR / (FURTHEST_TARGET**2 * spread)
                found["r2"] = Estimate(
                    value=1 - ratio * loss.value,
                    low=1 - ratio * loss.high * square.value / max(square.low, 1e-9),
                    high=1 - ratio * loss.low * square.value / square.high,
                )
        return found

    def _widened_curves(self, curves: Curves) -> Curves:
        tenths, bins = np.ceil(probabilities_of(self._middles) * CALIBRATION_BINS), []
        for each in curves.calibration:
            cells = max((tenths == math.ceil(each.predicted * CALIBRATION_BINS)).sum(), 1)
            reach = Z * self.noise("ranking") * math.sqrt(cells) / each.samples
            observed = _joined(each.observed, reach, reach, 0, 1)
            bins.append(each.model_copy(update={"observed": observed}))
        return curves.model_copy(update={"calibration": bins})


def _mirrored(histogram: Histogram) -> Histogram:
    """Of the other class's log-odds."""
    return Histogram(values=-histogram.values[::-1], counts=histogram.counts[::-1])


def _with_sum(cells: np.ndarray, total: float) -> np.ndarray:
    """The nearest counts that add up to `total`. That empties most bins that hold only noise."""
    falling = np.sort(cells)[::-1]
    level = ((falling.cumsum() - total) / np.arange(1, len(cells) + 1)).max()
    return (cells - level).clip(0)


def _widened(
    found: Scorecard | Part,
    trials: Sequence[Scorecard | Part],
    extremes: Sequence[Scorecard | Part],
) -> Estimates:
    widened = {}
    for name, estimate in found.scores.items():
        moves, leans = (
            [each.scores[name].value - estimate.value for each in some if name in each.scores]
            for some in (trials, extremes)
        )
        least, most = {"r2": (-math.inf, 1), "mae": (0, math.inf), "rmse": (0, math.inf)}.get(
            name, (0, 1)
        )
        if len(moves) == len(trials):
            noise = Z * math.hypot(*moves) / math.sqrt(len(moves))
            down, up = (math.hypot(noise, side([0, *leans])) for side in (min, max))
            widened[name] = _joined(estimate, down, up, least, most)
        elif (least, most) == (0, 1):
            # The noise is as large as the count that the score is divided by.
            widened[name] = Estimate(value=estimate.value, low=0, high=1)
    return widened


def _joined(estimate: Estimate, down: float, up: float, least: float, most: float) -> Estimate:
    value = estimate.value
    return Estimate(
        value=value,
        low=max(value - math.hypot(value - estimate.low, down), least),
        high=min(value + math.hypot(estimate.high - value, up), most),
    )
