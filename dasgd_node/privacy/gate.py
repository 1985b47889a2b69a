"""The one way by which a fact about a device's data reaches another device."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, Protocol, TypeVar

import numpy as np

Value = TypeVar("Value")


class Fact(Enum):
    """What a release tells. docs/data.md lists the same."""

    SETTINGS = "the keys of `data`, and preprocessing from `model.weights` or earlier releases"
    SIZES = "the number of people, the number and shape of the samples, and the number of outputs"
    DIGESTS = "a SHA-256 digest of each data file"
    TARGETS = "whether the targets are words or whole numbers, and how many different ones"
    CLASSES = "the names of the classes"
    COLUMNS = "the name and kind of each column"
    CATEGORIES = "the common categories of each column, and whether it has gaps"
    MOMENTS = "means and variances of inputs and targets"


class Gate(Protocol):
    def share(self, fact: Fact, value: Value, kind: Any) -> dict[str, Value]:
        """Tell every member this one's value and return all of theirs, validated as `kind`."""
        ...


class PrivateGate(Gate, Protocol):
    """`share` takes only SETTINGS, SIZES and COLUMNS. All else costs a share of the budget."""

    @property
    def private(self) -> bool:
        """False makes it a plain Gate, which shares every fact exactly."""
        ...

    def noise(self, share: float) -> float:
        """The deviation of the noise that a release gets for this fraction of the budget."""
        ...

    def noisy_sum(self, fact: Fact, values: np.ndarray, share: float) -> np.ndarray:
        """The sum over all members plus Gaussian noise, with the same bits at each.

        Adding or removing a person may change `values` by at most 1 in L2 norm, and their
        number may depend only on what is public or has been released.
        """
        ...

    def frequent(self, fact: Fact, counts: Mapping[str, float], share: float) -> list[str]:
        """The words whose count at some member, plus noise, passes about 1 + 5 * noise(share).

        A person may add to at most one word, and at most 1. A run may ask four times.
        """
        ...


class Alone:
    """The gate of a device that has no peers."""

    def __init__(self, me: str) -> None:
        self.me = me

    def share(self, fact: Fact, value: Value, kind: Any) -> dict[str, Value]:
        return {self.me: value}
