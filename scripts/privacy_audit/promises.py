"""What the audit measures, and what each measurement must show."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from unittest import mock

import torch

from dasgd_node.privacy import private_gate
from dasgd_node.topology.settings import Privacy
from scripts.privacy_audit.canaries import Guesses, plant
from scripts.privacy_audit.reading import Matches, read_back

PRIVACY = Privacy(epsilon=3)
PRIVATE = f"epsilon {PRIVACY.epsilon:g}"
# In deviations. The loose one lets chance match many rows, so that an excess could show.
TIGHT, LOOSE = 0.01, 0.6
# Two counts of chance matches seldom tie, so an excess fails only if it is rarer than this.
LEAST_CHANCE = 1e-5
# By how many standard errors the measured noise may fall short of the plan's.
NOISE_ERRORS = 5


@dataclass(frozen=True)
class Size:
    rows_a_site: int
    # The root of the number of canaries.
    side: int
    # Fewer guesses are surer, but too few could not show an epsilon above the stated one.
    guesses_each_way: int


FULL, REDUCED = Size(200, 256, 500), Size(100, 48, 150)


@dataclass(frozen=True)
class Finding:
    run: str
    measure: str
    result: str
    promise: str
    kept: bool


def audit(size: Size) -> Iterator[Finding]:
    yield from _rows_when_trusted(size)
    yield from _rows_when_private(size)
    yield from _canaries_with_noise(size)
    yield _canaries_without_noise(size)


def _rows_when_trusted(size: Size) -> Iterator[Finding]:
    distances = read_back("trusted", size.rows_a_site, seed=0)
    for tolerance in (TIGHT, LOOSE):
        found = distances.within(tolerance)
        kept = 2 * found.trained > found.rows and found.chance < LEAST_CHANCE
        yield Finding("trusted", *_rows(tolerance, found), "most, above chance", kept)


def _rows_when_private(size: Size) -> Iterator[Finding]:
    distances = read_back(PRIVACY, size.rows_a_site)
    for tolerance in (TIGHT, LOOSE):
        found = distances.within(tolerance)
        kept = found.chance >= LEAST_CHANCE
        yield Finding(PRIVATE, *_rows(tolerance, found), "within chance", kept)


def _canaries_with_noise(size: Size) -> Iterator[Finding]:
    outcome = plant(PRIVACY, size.side, size.guesses_each_way)
    kept = outcome.guesses.least_epsilon(PRIVACY.delta) < PRIVACY.epsilon
    yield Finding(PRIVATE, *_bound(outcome.guesses), f"under {PRIVACY.epsilon:g}", kept)
    # The bound lies well below the true epsilon, so it would miss noise that is a little short.
    least = 1 - NOISE_ERRORS / math.sqrt(2 * outcome.noise_values)
    result, promise = f"{outcome.noise:.4f} of the plan's", f"at least {least:.4f}"
    yield Finding(PRIVATE, "others' noise", result, promise, outcome.noise >= least)


def _canaries_without_noise(size: Size) -> Finding:
    with mock.patch.object(private_gate, "secret_normal", _no_noise):
        guesses = plant(PRIVACY, size.side, size.guesses_each_way).guesses
    kept = guesses.least_epsilon(PRIVACY.delta) > PRIVACY.epsilon
    return Finding("no noise", *_bound(guesses), f"over {PRIVACY.epsilon:g}", kept)


def _no_noise(count: int) -> torch.Tensor:
    return torch.zeros(count, dtype=torch.float64)


def _rows(tolerance: float, found: Matches) -> tuple[str, str]:
    counts = f"{found.trained} trained, {found.unseen} never, of {found.rows} each"
    return f"rows within {tolerance:g}", counts


def _bound(guesses: Guesses) -> tuple[str, str]:
    bound = guesses.least_epsilon(PRIVACY.delta)
    return "epsilon at least", f"{bound:.2f} ({guesses.right} of {guesses.made} guesses right)"
