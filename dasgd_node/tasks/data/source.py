"""The interface of every kind of data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, Subset, TensorDataset, default_collate

Value = TypeVar("Value")


class Gather(Protocol):
    """Tells every peer this one's value and returns all of theirs, validated as the type `kind`."""

    def __call__(self, value: Value, kind: Any) -> dict[str, Value]: ...


class Examples(Protocol):
    """Samples that can be fetched a batch at a time."""

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray, training: bool) -> Any:
        """A collated batch. Random draws come from the global generators, already seeded."""
        ...


@dataclass(frozen=True)
class LocalData:
    """One peer's samples. `outputs` is the model's output width, where the source knows it."""

    train: Examples
    test: Examples | None = None
    outputs: int | None = None


class Source:
    """One peer's data, read but not yet encoded."""

    def agree(self, gather: Gather) -> dict[str, Any]:
        """The preprocessing, as JSON data that comes out the same at every peer.

        It runs once a run, with all peers present. A peer that rejoins is handed the result.
        """
        return {}

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        raise NotImplementedError


@dataclass(frozen=True)
class Ready(Source):
    """Data that needs no agreement."""

    data: LocalData

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        return self.data


@dataclass(frozen=True)
class Arrays:
    """Tensors in memory. `prepare` turns a batch of the first into the model's input."""

    tensors: Sequence[Tensor]
    prepare: Callable[[Tensor, bool], Tensor] | None = None

    def __len__(self) -> int:
        return len(self.tensors[0])

    def take(self, rows: np.ndarray, training: bool) -> list[Tensor]:
        index = torch.from_numpy(rows)
        batch = [tensor.index_select(0, index.to(tensor.device)) for tensor in self.tensors]
        if self.prepare:
            batch[0] = self.prepare(batch[0], training)
        return batch


@dataclass(frozen=True)
class Indexed:
    """Any map-style Dataset."""

    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, rows: np.ndarray, training: bool) -> Any:
        return self.collate([self.dataset[row] for row in rows.tolist()])


def examples_of(dataset: Dataset[Any]) -> Examples:
    """The fastest way to read a Dataset."""
    if type(dataset) is TensorDataset:
        return Arrays(dataset.tensors)
    if type(dataset) is Subset and type(dataset.dataset) is TensorDataset:
        return Arrays(dataset.dataset[torch.as_tensor(dataset.indices, dtype=torch.int64)])
    return Indexed(dataset)
