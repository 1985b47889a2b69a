"""What CSV files, image folders and .npz files have in common: classes, and who trains on what."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from pydantic import ValidationError
from torch import Tensor

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.card import CARD, Card
from dasgd_node.data.people import Identities, own_rows
from dasgd_node.data.source import Examples, LocalData, Source
from dasgd_node.data.table_encoding import TableEncoding
from dasgd_node.data.targets import Target, agree_on_classes, strata
from dasgd_node.data.words import vocabulary
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.data import TaskKind
from dasgd_node.topology.schema import Topology

log = logging.getLogger("dasgd")

_SAME_EVERYWHERE = (
    *("name", "task", "group", "match_case", "image_size", "channels"),
    *("partition", "alpha", "limit"),
)
_TASK_OF_LOSS: dict[str | None, TaskKind] = {"mse": "regression", "cross_entropy": "classification"}


class FileContent(Protocol):
    """The content of one file or folder. Equal digests mean equal content."""

    digest: str
    target: Target
    identities: Identities


Content = TypeVar("Content", bound=FileContent)
Encoding = TypeVar("Encoding", ArrayEncoding, TableEncoding)


class FileSource(Source, Generic[Content, Encoding]):
    """Peers that hold the same content split it, and a peer whose content is its own keeps it all.

    The path cannot tell which is the case: `data.csv` is one file under `launch`, and may be a
    different one on each real device.
    """

    encoding_type: type[Encoding]
    train: Content
    test: Content | None

    def __init__(self, topology: Topology, peer_id: str) -> None:
        self.topology, self.peer_id = topology, peer_id
        self.spec = topology.data_of(topology.peer(peer_id))
        self.task = self.spec.task or _TASK_OF_LOSS.get(topology.training.loss)

    def agree_on_inputs(self, gate: Gate) -> Encoding:
        raise NotImplementedError

    def examples(
        self, content: Content, rows: np.ndarray, targets: Tensor, encoding: Encoding
    ) -> Examples:
        """`rows` of `content`, whose encoded targets are `targets`."""
        raise NotImplementedError

    def agree_on_classes(self, gate: Gate) -> list[str] | None:
        targets = [(c.target, c.identities.linked) for c in (self.train, self.test) if c]
        return agree_on_classes(gate, targets, self.task, self.spec.match_case)

    def read_both(self, read: Callable[[Path, bool], Content]) -> None:
        """`read` is told whether the content is for training."""
        self.train = read(self.topology.resolve(str(self.spec.path)), True)
        self.test = read(self.topology.resolve(self.spec.test), False) if self.spec.test else None

    def shared_settings(self) -> dict[str, str]:
        return {key: str(getattr(self.spec, key)) for key in _SAME_EVERYWHERE}

    def agree(self, gate: Gate) -> dict[str, Any]:
        own = self.train.digest, self.test.digest if self.test else ""
        digests = gate.share(Fact.DIGESTS, own, tuple[str, str])
        trained = {train: peer for peer, (train, _) in digests.items()}
        for peer, (_, test) in digests.items():
            if test in trained:
                raise InputError(f"the test data of {peer} is what {trained[test]} trains on")
        self._log_people()
        classes = self.agree_on_classes(gate)
        inputs, classes = self._inherited(gate, self.agree_on_inputs(gate), classes)
        task = f"classification into {len(classes)} classes" if classes else "regression"
        self.log(f"the task is {task}")
        return {
            "inputs": inputs.model_dump(mode="json"),
            "classes": classes,
            # For each peer, the first that holds the same training data, and the same test data.
            "copies": [_firsts([pair[part] for pair in digests.values()]) for part in (0, 1)],
            # A run that began without this key goes on splitting by rows.
            "by_person": True,
        }

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        encoding = self.encoding_type.model_validate(preprocessing["inputs"])
        classes, me = preprocessing["classes"], self.topology.ids.index(self.peer_id)
        shares = [
            (firsts[:me].count(firsts[me]), firsts.count(firsts[me]))
            for firsts in preprocessing["copies"]
        ]
        targets = self.train.target.encoded(classes, self.spec.match_case)
        people = self.train.identities.linked if preprocessing.get("by_person") else None
        rows = own_rows(strata(targets), self.spec, self.topology.training.seed, *shares[0], people)
        identities = self.train.identities[rows]
        train, test = self.examples(self.train, rows, targets[rows], encoding), None
        if self.test:
            index, count = shares[1]
            rows = np.arange(index, len(self.test.target), count)
            targets = self.test.target.encoded(classes, self.spec.match_case)
            test = self.examples(self.test, rows, targets[rows], encoding)
        return LocalData(train, test, len(classes) if classes else None, identities)

    def log(self, message: str, level: int = logging.INFO) -> None:
        log.log(level, "%s", message, extra={"peer": self.peer_id})

    def _log_people(self) -> None:
        identities = self.train.identities
        if identities.people.grouped:
            self.log(f"{len(identities.group):,} rows belong to {len(identities.people):,} people")
        if copied := int(identities.copied.sum()):
            self.log(f"{copied:,} samples are copies of one another; no split parts them")
        tested = self.test.identities.group if self.test else identities.group[:0]
        if tested.any() and (both := np.count_nonzero(np.intersect1d(tested, identities.group))):
            message = f"{both:,} people are in both the training and the test data"
            self.log(f"{message}, so the test scores will be too good", logging.WARNING)

    def _inherited(
        self, gate: Gate, inputs: Encoding, classes: list[str] | None
    ) -> tuple[Encoding, list[str] | None]:
        """Weights from an earlier run expect its scaling and its order of classes, if they fit."""
        weights, own = self.topology.model.weights, None
        beside = self.topology.resolve(weights).with_suffix(".json") if weights else None
        if beside and beside.name == CARD and beside.exists():
            card = Card.read(beside.parent)
            with suppress(ValidationError):
                own = self.encoding_type.model_validate(card.inputs), card.classes
        encoding: Any = self.encoding_type
        shared = gate.share(Fact.SETTINGS, own, tuple[encoding, list[str] | None] | None)
        earlier, known = next(filter(None, shared.values()), (inputs, classes))
        if (
            classes
            and known
            and len(vocabulary(known + classes, self.spec.match_case)) == len(known)
        ):
            classes = known
        return earlier if earlier.layout == inputs.layout else inputs, classes


def _firsts(digests: list[str]) -> list[int]:
    return [digests.index(digest) for digest in digests]
