"""The one way by which a fact about a device's data reaches another device."""

from enum import Enum
from typing import Any, Protocol, TypeVar

Value = TypeVar("Value")


class Fact(Enum):
    """What a release tells. docs/data.md lists the same."""

    SETTINGS = "the keys of `data`, and the preprocessing that came with `model.weights`"
    SIZES = "the number and shape of the samples, and the number of outputs"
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


class Alone:
    """The gate of a device that has no peers."""

    def __init__(self, me: str) -> None:
        self.me = me

    def share(self, fact: Fact, value: Value, kind: Any) -> dict[str, Value]:
        return {self.me: value}
