"""Counts over all peers' people under differential privacy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from pydantic import NonNegativeInt

from dasgd_node.data.people import People
from dasgd_node.data.problems import TooLittle
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.privacy.private_gate import PrivateGate

Value = TypeVar("Value")

# The most of the run's budget that preprocessing may spend on the inputs, and on the targets.
INPUTS_SHARE = 0.19
TARGETS_SHARE = 0.11
LEAST_SHARE = 1e-5
MAX_VALUES = 1_000_000
MAX_CLASSES = 25_000
# The noise that a count of labels aims at, as a fraction of all people.
LABEL_NOISE = 0.001


def as_private(gate: Gate) -> PrivateGate | None:
    return cast(PrivateGate, gate) if gate.private else None


class Release(NamedTuple):
    """Sums as fractions of all people, with their noise in the same unit, and what they cost."""

    fractions: np.ndarray
    noise: float
    share: float


@dataclass(frozen=True)
class NoisyCounter:
    """Counts `rows` of this peer's data, which are those of `people`, among `total` in all.

    A person's rows share a weight of 1, which bounds what the person adds to any sum.
    """

    gate: PrivateGate
    rows: np.ndarray
    people: People
    total: int

    @classmethod
    def among(cls, gate: PrivateGate, rows: np.ndarray, people: People) -> "NoisyCounter":
        total = sum(gate.share(Fact.SIZES, len(people), NonNegativeInt).values())
        return cls(gate, rows, people, total)

    def histogram(self, codes: np.ndarray, bins: int) -> np.ndarray:
        """This peer's people by code, from one code a row or several. -1 is not counted."""
        codes = codes.reshape(len(codes), -1)[self.rows]
        weights = np.repeat(self.people.row_weights / codes.shape[1], codes.shape[1])
        return np.bincount(codes.ravel() + 1, weights, bins + 1)[1:]

    def sum(self, values: np.ndarray) -> float:
        """The sum over this peer's people of each one's mean value."""
        return float(self.people.row_weights @ values.reshape(len(values), -1)[self.rows].mean(1))

    def release(
        self, fact: Fact, parts: Sequence[np.ndarray], wanted: float, most: float
    ) -> Release:
        """Add up `parts` over the network. A person must move each by at most 1 in L2 norm.

        It spends what brings the noise down to `wanted`, but no more than `most`.
        """
        stacked, root = np.stack(parts), math.sqrt(len(parts))
        share = self.share_for(wanted / root, most)
        sums = self.gate.noisy_sum(fact, stacked.ravel() / root, share).reshape(stacked.shape)
        return Release(sums * root / self.total, self.gate.noise(share) * root / self.total, share)

    def release_by_site(
        self, fact: Fact, codes: Sequence[np.ndarray], bins: int, most: float
    ) -> Release:
        """Histograms as (parts, sites, bins). A person is at one site, so sites cost no more."""
        members = self.gate.members
        counts = np.zeros((len(codes), len(members), bins))
        counts[:, members.index(self.gate.me)] = [self.histogram(part, bins) for part in codes]
        return self.release(fact, list(counts), 0.01 / len(members), most)

    def share_for(self, wanted: float, most: float) -> float:
        """The share at which noise is the fraction `wanted` of all people, up to `most`."""
        ratio = self.gate.noise(1.0) / (wanted * self.total)
        # Rounded, so that peers whose accountants differ in the last bits spend the same.
        return min(max(float(f"{ratio * ratio:.2g}"), LEAST_SHARE), most)

    def adopt(self, value: Value, kind: Any) -> Value:
        """The first member's version of something that all worked out from earlier releases.

        It tells nothing new, and spares them from rounding alike.
        """
        return next(iter(self.gate.share(Fact.SETTINGS, value, kind).values()))


def noisy_class_count(counter: NoisyCounter, labels: np.ndarray) -> int:
    """One more than the largest of the numbered labels that enough people have."""
    counts = counter.histogram(
        np.where((labels >= 0) & (labels < MAX_CLASSES), labels, -1), MAX_CLASSES
    )
    (fractions,), noise, _ = counter.release(Fact.CLASSES, [counts], LABEL_NOISE, TARGETS_SHARE / 2)
    if (
        count := np.flatnonzero(fractions > label_thresholds(MAX_CLASSES) * noise).max(initial=0)
        + 1
    ) < 2:
        raise too_few_classes("")
    return int(count)


def too_few_classes(other_mend: str) -> TooLittle:
    return TooLittle(
        "under privacy, too few people have each class for two to be found; "
        f"list the classes under data.classes,{other_mend} which costs none of the budget"
    )


def label_thresholds(count: int) -> np.ndarray:
    """In deviations of the noise. Small numbers are the likeliest labels, and need the least."""
    return np.sqrt(2 * np.log(50 * np.arange(1, count + 1) ** 1.5))
