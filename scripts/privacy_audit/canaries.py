"""A lower bound on epsilon from planted rows, each of which a coin puts in or leaves out.

Canary (i, j) has only feature j and the label i, so its gradient lies along one weight of a linear
model, which no other row moves. One that is left out becomes a blank row without a gradient, since
the sites' sizes are public and must not depend on the coins. The bound is that of one-run auditing
(Steinke, Nasr and Jagielski 2023).
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom
from torch import Tensor, nn

from dasgd_node.data.datasets import given_source
from dasgd_node.objective.task import Given
from dasgd_node.privacy.plan import Plan
from dasgd_node.topology.model import GIVEN
from scripts.privacy_audit.recording import PEERS, record

CONFIDENCE = 0.95
# The norm of a canary's gradient, which the product must scale down to 1.
LOUDNESS = 100.0
# With this many at each site, the plan sets the least that it can aside for scores.
TEST_ROWS = 4000
MOST_EPSILON = 30


@dataclass(frozen=True)
class Guesses:
    """Of `canaries` coins, `made` were guessed and `right` of those correctly."""

    canaries: int
    made: int
    right: int

    def chance(self, epsilon: float, delta: float) -> float:
        """A bound on the chance of guessing so well against any (epsilon, delta)-private run.

        Without delta, the guesses do no better than independent ones that are each right at odds
        of exp(epsilon). Delta adds 2 * canaries * delta times the steepest mean slope of that tail.
        """
        tails = binom.sf(np.arange(self.right - 1, -2, -1), self.made, expit(epsilon))
        slopes = (tails[1:] - tails[0]) / np.arange(1, len(tails))
        return float(tails[0] + 2 * self.canaries * delta * slopes.max(initial=0))

    def least_epsilon(self, delta: float) -> float:
        """Every smaller epsilon is rejected at CONFIDENCE."""

        def excess(epsilon: float) -> float:
            return self.chance(epsilon, delta) - (1 - CONFIDENCE)

        return 0.0 if excess(0) >= 0 else float(brentq(excess, 0, MOST_EPSILON))


@dataclass(frozen=True)
class Outcome:
    guesses: Guesses
    # The sums' deviation where no canary was, over the plan's, and how many values that rests on.
    noise: float
    noise_values: int


def plant(privacy: Any, side: int, guesses_each_way: int) -> Outcome:
    """Train on side^2 canaries at the other sites. Guess the likeliest in, and the least out."""
    coins = np.random.default_rng().random(side * side) < 0.5
    recording = record({"model": GIVEN, "privacy": privacy}, _sites(coins, side))
    sums = recording.of_first_layer("weight").reshape(-1, len(coins))
    ranked = coins[np.argsort(_evidence(sums, recording.plan))]
    right = (~ranked[:guesses_each_way]).sum() + ranked[-guesses_each_way:].sum()
    noise = sums[:, ~coins]
    return Outcome(
        Guesses(len(coins), 2 * guesses_each_way, int(right)),
        float(noise.std(dtype=np.float64)) / recording.plan.sigma,
        noise.size,
    )


def _evidence(sums: np.ndarray, plan: Plan) -> np.ndarray:
    """Each canary's log likelihood ratio. If it is in, it adds 1 to a step at the plan's rate."""
    evidence = np.zeros(sums.shape[1])
    with np.errstate(divide="ignore"):
        passed_over, sampled = np.log([1 - plan.rate, plan.rate])
    for step in sums:
        evidence += np.logaddexp(passed_over, sampled + (step - 0.5) / plan.sigma**2)
    return evidence


def _sites(coins: np.ndarray, side: int) -> list[Given]:
    labels, features = np.divmod(np.arange(len(coins)), side)
    inputs = torch.zeros(len(coins), side)
    inputs[np.flatnonzero(coins), features[coins]] = LOUDNESS
    others = len(PEERS) - 1
    planted = [(inputs[site::others], labels[site::others]) for site in range(others)]
    test = _blank(TEST_ROWS, side)
    return [
        Given(nn.Linear(side, side, bias=False), given_source((train, test)), _labelled_output)
        for train in (_blank(side, side), *planted)
    ]


def _blank(rows: int, side: int) -> tuple[Tensor, Tensor]:
    return torch.zeros(rows, side), torch.zeros(rows, dtype=torch.int64)


def _labelled_output(output: Tensor, labels: Tensor) -> Tensor:
    """A loss that is linear in the weights, so a canary's gradient never fades or turns."""
    return output.gather(1, labels[:, None]).mean()
