"""Scores under differential privacy: exact ones stay at their site, and the last get noise."""

import math
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch import Tensor

from dasgd_node.data.spec import DataSpec
from dasgd_node.node.answers import names_of
from dasgd_node.node.evaluation import INTERIM_TEST_SAMPLES, Evaluation, Evaluator, local
from dasgd_node.node.linear import is_linear
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import State
from dasgd_node.objective.guessing import LUCKY_ERRORS, Guess
from dasgd_node.privacy.gate import Fact
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.scores.findings import Findings, scored_on
from dasgd_node.scores.noisy import MOST_CLASS_LOSS, SURVEY_SHARE, Histograms, Kind, NoisyScoring
from dasgd_node.scores.scorecard import MOST_CURVES, Rows

# A site's outputs for a row with one target, and the people in its test set.
Sizes = tuple[Annotated[int, Field(ge=0, le=MOST_CURVES)], Rows]
_NO_RANGE = "Under privacy this loss is not released, since its range is not known."
_SPENT = "Faults voided the final scores, and the budget allows no further try."
_IN_DEVIATIONS = (
    "The RMSE is over all targets, each in its own deviations, so guessing gives about 1. "
    "Each site's own scores.json has its scores by target."
)
_NO_TABLE = (
    "Under privacy there is no table of coefficients: their errors need the Hessian, which the "
    "budget does not cover, and they would leave out the noise of training."
)


class PrivateEvaluator(Evaluator):
    def __init__(self, replica: Replica, gate: PrivateGate) -> None:
        super().__init__(replica, gate)
        self._private_gate = gate

    def interim(self, state: State[Any], loss: float | None) -> Evaluation:
        tests = self._learner.samples.test(INTERIM_TEST_SAMPLES[1])
        return Evaluation({}, local(self._learner.evaluate(state.iterate.x, tests)), [])

    def final(self, state: State[Any], x: Tensor) -> Evaluation:
        """Scores in which each person counts once, however many rows they have."""
        spec, samples, gate = state.ledger.spec, self._learner.samples, self._private_gate
        site, rows = self.own_scores(x), self._replica.private_gradients
        assert rows is not None
        sizes = gate.share(Fact.SIZES, (rows.width, samples.test_people), Sizes)
        scoring, noisy = _scoring(spec, sizes), None
        if scoring:
            scoring, noisy = self._released(scoring, *rows.of_scored(x, samples))
        # Logarithms round differently from device to device, so one member's findings stand.
        work_out = partial(self._findings, spec, sizes, scoring, noisy)
        findings = gate.conclude(Fact.STATE, None, None, lambda *_: None, work_out, Findings)
        if not (scoring and noisy and findings.card):
            return Evaluation({}, {}, [], findings=findings, site=site)
        accuracy = findings.card.scores.get("accuracy")
        scores = {} if (loss := scoring.loss(noisy)) is None else {"test_loss": loss}
        scores |= {"test_accuracy": accuracy.value} if accuracy else {}
        guess = _guess(spec, scoring, max(findings.card.samples, 1))
        return Evaluation(scores, {}, [], guess, findings, site)

    def _released(
        self, scoring: NoisyScoring, rows: dict[str, np.ndarray], weights: np.ndarray
    ) -> tuple[NoisyScoring, Histograms | None]:
        if (release := self._private_gate.noisy_scores()) is None:
            return scoring, None
        share = 1.0
        if scoring.wants_survey:
            scoring = scoring.surveyed(release(scoring.survey(rows, weights), SURVEY_SHARE))
            share -= SURVEY_SHARE
        return scoring, scoring.histograms(release(scoring.vector(rows, weights), share))

    def _findings(
        self,
        spec: DataSpec,
        sizes: dict[str, Sizes],
        scoring: NoisyScoring | None,
        noisy: Histograms | None,
        _: None,
    ) -> Findings:
        card = scoring.scorecard(noisy, names_of(spec)) if scoring and noisy else None
        rows = scored_on({peer: not tested for peer, (_, tested) in sizes.items()})
        # Only the number of people who are held out is a secret.
        public = sum(tested for _, tested in sizes.values()) if rows == "test set" else None
        notes = [] if card else [_SPENT if scoring else _NO_RANGE]
        notes += [_IN_DEVIATIONS] * bool(card and spec.target_scales)
        return Findings(
            samples=public or (card.samples if card else None),
            scored_on=rows,
            card=card,
            notes=notes + [_NO_TABLE] * is_linear(self._learner),
        )


def _scoring(spec: DataSpec, sizes: dict[str, Sizes]) -> NoisyScoring | None:
    """None for a loss whose range is not known."""
    assert spec.allocation is not None
    widths = {width for width, _ in sizes.values()}
    width = widths.pop() if len(widths) == 1 else 0
    kind: Kind
    if spec.scored_as in ("cross_entropy", "bce"):
        kind = "several" if width > 2 else "two" if width else "accuracy"
    elif spec.loss == "mse":
        kind = "quantity" if width and len(spec.target_mean) == 1 else "loss"
    else:
        return None
    people = sum(
        tested or round(spec.people[peer] * spec.held_out_share[peer])
        for peer, (_, tested) in sizes.items()
    )
    mean, sigma = (spec.target_mean or [0.0])[0], spec.allocation.scores_sigma
    return NoisyScoring(kind, sigma, people, max(width, 2), mean, spec.target_scale)


def _guess(spec: DataSpec, scoring: NoisyScoring, people: float) -> Guess | None:
    """From what has been released: the number of classes, or the targets' noisy spread."""
    classes = len(spec.preprocessing.get("classes") or ()) or spec.outputs or 0
    if spec.loss == "mse":
        guess = Guess.of_quantity(spec.target_scale * spec.target_scale, people)
    elif (classes := 2 if spec.scored_as == "bce" else classes) > 1:
        guess = Guess.of_classes(min(math.log(classes), MOST_CLASS_LOSS), 1 / classes, people)
    else:
        return None

    def widened(margin: float, noise: float, value: float, most: float) -> float:
        """By the noise in part / (part + rest), where each of the two has a draw of its own."""
        return math.hypot(margin, LUCKY_ERRORS * noise / people * math.hypot(value, most - value))

    margin = widened(guess.loss_margin, scoring.noise("loss"), guess.loss, scoring.most_loss)
    guess = replace(guess, loss_margin=margin)
    if guess.accuracy is None:
        return guess
    # With two classes, the right answers are in two cells, and so are the wrong ones.
    two = scoring.kind == "two"
    noise = math.sqrt(2) * scoring.noise("confusion") if two else scoring.noise("accuracy")
    return replace(guess, accuracy_margin=widened(guess.accuracy_margin, noise, guess.accuracy, 1))
