"""Scores under differential privacy: exact ones stay at their site, and the last get noise."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from dasgd_node.data.spec import DataSpec
from dasgd_node.node.evaluation import INTERIM_TEST_SAMPLES, Evaluation, Evaluator, local
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import State
from dasgd_node.objective.guessing import LUCKY_ERRORS, Guess
from dasgd_node.privacy.private_gate import PrivateGate

# A person's loss counts up to this: for classes, and in a regression target's variances.
MOST_CLASS_LOSS = 6.0
MOST_SQUARED_ERROR = 4.0
# Each measure's part of the scores' budget, relative to the others'.
SHARES = {"accuracy": 4, "loss": 1}


class PrivateEvaluator(Evaluator):
    def __init__(self, replica: Replica, gate: PrivateGate) -> None:
        super().__init__(replica, gate)
        self._private_gate = gate

    def interim(self, state: State[Any], loss: float | None) -> Evaluation:
        tests = self._learner.samples.test(INTERIM_TEST_SAMPLES)
        return Evaluation({}, local(self._learner.evaluate(state.iterate.x, tests)), [])

    def final(self, state: State[Any], x: Tensor) -> Evaluation:
        """Means over people. Each gives a measure v in [0, 1] as the pair (v, 1 - v).

        A pair's norm is at most 1, and the two sums add up to the number of people, which is
        itself a secret where people are held out at random.
        """
        own, ranges = self.local_scores(x), _ranges(state.ledger.spec)
        if not ranges:
            return Evaluation({}, own, [])
        assert self._replica.private_gradients is not None
        samples, total = self._learner.samples, sum(SHARES[name] for name in ranges)
        found = self._replica.private_gradients.scores(
            x, samples.scored_people(), samples.fetch_scored
        )
        pairs = []
        for name, most in ranges.items():
            values = (found[name] / most).clip(0, 1)
            pairs.append(
                math.sqrt(SHARES[name] / total) * np.array([values.sum(), (1 - values).sum()])
            )
        if (sums := self._private_gate.noisy_scores(np.concatenate(pairs))) is None:
            return Evaluation({}, own, [])
        scores = {
            f"test_{name}": most * part / (part + rest)
            for (name, most), (part, rest) in zip(
                ranges.items(), sums.clip(0).reshape(-1, 2).tolist(), strict=True
            )
            if part + rest
        }
        people = sums.sum() / sum(math.sqrt(SHARES[name] / total) for name in ranges)
        return Evaluation(scores, own, [], _guess(state.ledger.spec, max(float(people), 1.0)))


def _guess(spec: DataSpec, people: float) -> Guess | None:
    """From what has been released: the number of classes, or the targets' noisy spread."""
    classes = len(spec.preprocessing.get("classes") or ()) or spec.outputs or 0
    if spec.loss == "mse":
        guess = Guess.of_quantity(spec.target_scale * spec.target_scale, people)
    elif (classes := 2 if spec.scored_as == "bce" else classes) > 1:
        guess = Guess.of_classes(min(math.log(classes), MOST_CLASS_LOSS), 1 / classes, people)
    else:
        return None
    assert spec.allocation is not None
    ranges = _ranges(spec)
    total = sum(SHARES[name] for name in ranges)

    def widened(margin: float, name: str, value: float) -> float:
        """By the noise in part / (part + rest), where each of the two has a draw of its own."""
        noise = sigma * math.sqrt(total / SHARES[name]) / people
        return math.hypot(margin, LUCKY_ERRORS * noise * math.hypot(value, ranges[name] - value))

    sigma = spec.allocation.scores_sigma
    guess = replace(guess, loss_margin=widened(guess.loss_margin, "loss", guess.loss))
    if guess.accuracy is None:
        return guess
    return replace(
        guess, accuracy_margin=widened(guess.accuracy_margin, "accuracy", guess.accuracy)
    )


def _ranges(spec: DataSpec) -> dict[str, float]:
    """The measures whose range is known. A user's own loss and metric stay at their site."""
    if spec.scored_as in ("cross_entropy", "bce"):
        return {"loss": MOST_CLASS_LOSS, "accuracy": 1.0}
    variance = spec.target_scale * spec.target_scale
    return {"loss": MOST_SQUARED_ERROR * variance} if spec.loss == "mse" else {}
