"""The interface of every kind of data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dasgd_node.data.earlier import EarlierRun
from dasgd_node.data.people import Identities, People
from dasgd_node.privacy.gate import Gate


class Request(NamedTuple):
    """All that a batch depends on."""

    rows: tuple[int, ...]
    seed: int
    training: bool


class Examples(Protocol):
    """Samples that can be fetched a batch at a time."""

    def __len__(self) -> int: ...

    def take(self, rows: np.ndarray, training: bool) -> Any:
        """A collated batch. Random draws come from the global generators, already seeded."""
        ...


@dataclass(frozen=True)
class LocalData:
    """One peer's samples. `outputs` is the model's output width, where the source knows it.

    Without `identities`, each sample is a person of its own. The masks `unknown` mark samples
    of a class that privacy has withheld: they count towards the sizes, and are never used.
    A source may know the training samples' `targets` without reading their inputs, the `times`
    by which the latest are held out, and the built-in `loss` that the targets call for.
    """

    train: Examples
    test: Examples | None = None
    outputs: int | None = None
    identities: Identities | None = None
    test_identities: Identities | None = None
    unknown: np.ndarray | None = None
    test_unknown: np.ndarray | None = None
    targets: Tensor | None = None
    times: np.ndarray | None = None
    loss: str | None = None

    @property
    def people(self) -> People:
        return self.identities.people if self.identities else People.one_a_row(len(self.train))

    @property
    def linked(self) -> People:
        """The sets of training samples that no split may part."""
        return self.identities.linked if self.identities else self.people


class Source:
    """One peer's data, read but not yet encoded."""

    def shared_settings(self) -> dict[str, str]:
        """The keys of `data` that must be equal at all peers before they can `agree`."""
        return {}

    def names(self) -> list[str]:
        """The path and the digest of data that is in files."""
        return []

    def reading(self) -> list[tuple[str, str]]:
        """How the files and their columns are read, for this device's owner alone."""
        return []

    def own_class_names(self, classes: Sequence[str]) -> dict[str, str]:
        """What this data calls the classes that privacy has left unnamed."""
        return {}

    def agree(
        self, gate: Gate, emulated: bool = False, earlier: EarlierRun | None = None
    ) -> dict[str, Any]:
        """The preprocessing, as JSON data that comes out the same at every peer.

        It runs once a run, with the sites that begin it. Any other is handed the result.
        Its keys `inputs` and `classes` are saved with the model. `emulated` says that all peers
        see one file system, and `earlier` is the run whose model this one starts from.
        """
        return {}

    def admit(self, preprocessing: dict[str, Any]) -> None:
        """Refuse the data of a site that comes late, if it does not fit what was agreed."""

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        raise NotImplementedError

    def close(self) -> None:
        """End any workers now, and not when the source is collected."""


@dataclass(frozen=True)
class PreparedSource(Source):
    """Data that needs no agreement."""

    data: LocalData
    preprocessing: dict[str, Any] = field(default_factory=dict)

    def agree(
        self, gate: Gate, emulated: bool = False, earlier: EarlierRun | None = None
    ) -> dict[str, Any]:
        return self.preprocessing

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
