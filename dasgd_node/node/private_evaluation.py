"""Scores under differential privacy: exact ones stay at their site, and the last get noise."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from dasgd_node.data.spec import DataSpec
from dasgd_node.node.evaluation import INTERIM_TEST_SAMPLES, Evaluation, Evaluator, local
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import State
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
        return Evaluation(scores, own, [])


def _ranges(spec: DataSpec) -> dict[str, float]:
    """The measures whose range is known. A user's own loss and metric stay at their site."""
    if spec.scored_as in ("cross_entropy", "bce"):
        return {"loss": MOST_CLASS_LOSS, "accuracy": 1.0}
    variance = spec.target_scale * spec.target_scale
    return {"loss": MOST_SQUARED_ERROR * variance} if spec.loss == "mse" else {}
