"""What CSV files, image folders and .npz files have in common: classes, and who trains on what."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from pydantic import ValidationError
from torch import Tensor
from typing_extensions import Self

from dasgd_node.data.cells import column_key
from dasgd_node.data.earlier import EarlierRun, continued_classes
from dasgd_node.data.noisy_counts import NoisyCounter, as_private
from dasgd_node.data.people import Identities, drawn_rows, drawn_rows_by_class, own_rows
from dasgd_node.data.source import Examples, LocalData, Source
from dasgd_node.data.targets import Target, agree_on_classes, noisy_classes, strata
from dasgd_node.data.words import vocabulary
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.data import TaskKind
from dasgd_node.topology.schema import Topology

log = logging.getLogger("dasgd")

# A place among the holders of a test set that lies past its last row.
_NO_SHARE = 2**62, 1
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


class InputEncoding(Protocol):
    """How samples become a model's inputs, as a pydantic model."""

    @property
    def layout(self) -> object: ...

    @classmethod
    def model_validate(cls, obj: Any) -> Self: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


Content = TypeVar("Content", bound=FileContent)
Encoding = TypeVar("Encoding", bound=InputEncoding)


class FileSource(Source, Generic[Content, Encoding]):
    """Peers that hold the same content split it, and a peer whose content is its own keeps it all.

    The path cannot tell which is the case: `data.csv` is one file under `launch`, and may be a
    different one on each real device. Digests can, but privacy withholds them.
    """

    encoding_type: type[Encoding]
    train: Content
    test: Content | None
    # Of the training samples, where the latest are to be held out.
    times: np.ndarray | None = None

    def __init__(self, topology: Topology, peer_id: str) -> None:
        self.topology, self.peer_id = topology, peer_id
        self.spec = topology.data_of(topology.peer(peer_id))
        self.task = self.spec.task or _TASK_OF_LOSS.get(topology.training.loss)
        if self.spec.classes:
            self.task = "classification"

    @property
    def target_name(self) -> str | None:
        """The column or array that is predicted, or the names of several."""
        return ", ".join(self.spec.targets) or None

    @property
    def recorded_keys(self) -> dict[str, str | None]:
        """The keys that name a column, and may not change from peer to peer or on a resume."""
        return {"target": self.target_name, "event": self.spec.event, "time": self.spec.time}

    def compare(self, gate: Gate, classes: list[str] | None) -> dict[str, Any]:
        """Refuse sites whose values plainly differ, and return what the run keeps of that."""
        return {}

    def require_like_the_run(self, preprocessing: dict[str, Any]) -> None:
        """Refuse a late site's data, if it plainly means something else than the others'."""

    def require_as_before(self, preprocessing: dict[str, Any]) -> None:
        """Refuse data that has changed since the run began, if it now means something else."""

    def agree_on_inputs(self, gate: Gate, counter: NoisyCounter | None) -> Encoding:
        """There is a `counter` under privacy, and then it alone may look at the samples."""
        raise NotImplementedError

    def examples(
        self, content: Content, rows: np.ndarray, targets: Tensor, encoding: Encoding
    ) -> Examples:
        """`rows` of `content`, whose encoded targets are `targets`."""
        raise NotImplementedError

    def agree_on_classes(self, gate: Gate, counter: NoisyCounter | None) -> list[str] | None:
        if declared := self.spec.classes:
            if len(vocabulary(declared, self.spec.match_case)) < len(declared):
                raise InputError("data.classes names a class twice; drop one, or set match_case")
            return declared
        if counter:
            target, case = self.train.target, self.spec.match_case
            return noisy_classes(counter, target, self.task, case, self.target_name)
        targets = [(c.target, c.identities.linked) for c in (self.train, self.test) if c]
        return agree_on_classes(gate, targets, self.task, self.spec.match_case, self.target_name)

    def continued(self, earlier: Encoding, inputs: Encoding, grows: bool) -> Encoding:
        """The encoding for a model that was trained with `earlier`, and `grows` if need be."""
        return earlier if earlier.layout == inputs.layout else inputs

    def describe_task(self, classes: list[str] | None) -> str:
        return f"classification into {len(classes)} classes" if classes else "regression"

    def read_both(self, read: Callable[[Path, bool], Content]) -> None:
        """`read` is told whether the content is for training."""
        self.train = read(self.topology.resolve(str(self.spec.path)), True)
        self.test = read(self.topology.resolve(self.spec.test), False) if self.spec.test else None

    def names(self) -> list[str]:
        return [str(self.topology.resolve(str(self.spec.path)).resolve()), self.train.digest]

    def own_class_names(self, classes: Sequence[str]) -> dict[str, str]:
        return self.train.target.own_names(classes, self.spec.match_case)

    def shared_settings(self) -> dict[str, str]:
        keys = {key: str(getattr(self.spec, key)) for key in _SAME_EVERYWHERE}
        return keys | {key: column_key(name or "unset") for key, name in self.recorded_keys.items()}

    def agree(
        self, gate: Gate, emulated: bool = False, earlier: EarlierRun | None = None
    ) -> dict[str, Any]:
        counter, private, digests = None, as_private(gate), {}
        self._log_people(private is not None)
        if private:
            # Sites that are still away keep their share of a common file.
            listed = gate.share(Fact.SETTINGS, self.topology.sites, list[str])
            sites = list(dict.fromkeys([*listed[gate.members[0]], *gate.members]))
            copies = self._copies_by_path(sites, emulated)
            # Peers that hold one file must count each of its people once between them.
            rows = drawn_rows(self.train.identities, self._seed, *self._place(sites, copies[0]))
            people = self.train.identities[rows].people
            counter = NoisyCounter.among(private, rows, people)
        else:
            own = self.train.digest, self.test.digest if self.test else ""
            copies = _copies(digests := gate.share(Fact.DIGESTS, own, tuple[str, str]))
            sites = list(digests)
        if counter:
            # Too few people for the classes should show before the inputs have spent their share.
            classes = self.agree_on_classes(gate, counter)
            inputs = self.agree_on_inputs(gate, counter)
        else:
            inputs, classes = self.agree_on_inputs(gate, None), self.agree_on_classes(gate, None)
        named, *_ = gate.share(Fact.SETTINGS, self.recorded_keys, dict[str, str | None]).values()
        compared = self.compare(gate, classes)
        if earlier:
            inputs, classes = self._inherited(earlier, inputs, classes)
        self.log(f"the task is {self.describe_task(classes)}")
        return compared | {
            **named,
            "digests": {peer: list(both) for peer, both in digests.items()},
            "inputs": inputs.model_dump(mode="json"),
            "classes": classes,
            # For each site, the first that holds the same training data, and the same test data.
            "sites": sites,
            "copies": copies,
            # A run that began without this key goes on splitting by rows.
            "by_person": True,
            "private": private is not None,
        }

    def admit(self, preprocessing: dict[str, Any]) -> None:
        sites, (firsts, _) = preprocessing["sites"], preprocessing["copies"]
        split = self.spec.partition or len(set(firsts)) < len(firsts)
        if split and preprocessing.get("private") and self.peer_id not in sites:
            raise InputError(
                "the sites split one file among them, so a new site's people would count twice "
                "and lose privacy; add it to a new run"
            )
        digests = preprocessing.get("digests", {})
        same = (peer for peer, (train, _) in digests.items() if train == self.train.digest)
        if twin := next((peer for peer in same if peer in self.topology.sites), None):
            message = f"{twin} holds the same data, so this site's share overlaps with the others'"
            self.log(f"{message}, and held-out scores will be too good", logging.WARNING)
        self.require_like_the_run(preprocessing)

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        self._recognise(preprocessing)
        encoding = self.encoding_type.model_validate(preprocessing["inputs"])
        classes, private = preprocessing["classes"], preprocessing.get("private", False)
        place, test_place = self._places(preprocessing)
        targets, unknown = self._targets(self.train, classes, private)
        if private:
            rows = self._drawn_rows(targets, classes, *place)
        else:
            people = self.train.identities.linked if preprocessing.get("by_person") else None
            rows = own_rows(strata(targets), self.spec, self._seed, *place, people)
        data = LocalData(
            self.examples(self.train, rows, targets[rows], encoding),
            outputs=len(classes) if classes else None,
            identities=self.train.identities[rows],
            unknown=unknown[rows],
            targets=targets[rows],
            times=None if self.times is None else self.times[rows],
        )
        if not self.test:
            return data
        targets, unknown = self._targets(self.test, classes, private)
        if private:
            rows = drawn_rows(self.test.identities, self._seed, *test_place)
        else:
            rows = np.arange(test_place[0], len(targets), test_place[1])
        return replace(
            data,
            test=self.examples(self.test, rows, targets[rows], encoding),
            test_identities=self.test.identities[rows],
            test_unknown=unknown[rows],
        )

    def log(self, message: str, level: int = logging.INFO) -> None:
        log.log(level, "%s", message, extra={"peer": self.peer_id})

    @property
    def _seed(self) -> int:
        return self.topology.training.seed

    def _recognise(self, preprocessing: dict[str, Any]) -> None:
        """Hold this start's target and files against those that the run began with."""
        for key, now in self.recorded_keys.items():
            # The oldest runs did not record their target.
            then = preprocessing.get(key, now if key == "target" else None)
            if column_key(then or "") != column_key(now or ""):
                now, then = (f"'{name}'" if name else "none" for name in (now, then))
                raise InputError(
                    f"data.{key} is {now}, but the run began with {then}; "
                    "change it back, or start a new run with another --out"
                )
        digests = preprocessing.get("digests", {}).get(self.peer_id, ())
        files = (self.train, self.spec.path), (self.test, self.spec.test)
        for digest, (content, path) in zip(digests, files, strict=False):
            if digest != (content.digest if content else ""):
                if content is self.train:
                    self.require_as_before(preprocessing)
                self.log(
                    f"{path or 'the test data'} has changed since the run began, so its scores may "
                    "mislead; to learn from the data as it is now, start with another --out",
                    logging.WARNING,
                )

    def _places(self, preprocessing: dict[str, Any]) -> list[tuple[int, int]]:
        """In the training and in the test content. A late site splits what the founders split."""
        if self.peer_id in (sites := preprocessing["sites"]):
            return [self._place(sites, firsts) for firsts in preprocessing["copies"]]
        digests = preprocessing.get("digests", {})
        split = sum(self.train.digest in both for both in digests.values()) > 1
        place = self.topology.seat(self.peer_id) if split else (0, 1)
        holders = [peer for peer in digests if self.test and self.test.digest == digests[peer][1]]
        if not holders:
            return [place, (0, 1)]
        # The founders score every row of it, so only one that has left can hand its share on.
        gone = [peer for peer in holders if peer not in self.topology.sites]
        late = [peer for peer in self.topology.sites if peer not in sites]
        heir_to = dict(zip(late, gone, strict=False)).get(self.peer_id)
        return [place, (holders.index(heir_to), len(holders)) if heir_to else _NO_SHARE]

    def _place(self, sites: list[str], firsts: list[int]) -> tuple[int, int]:
        """This peer's number among those that hold the same content, and how many do."""
        me = sites.index(self.peer_id)
        return firsts[:me].count(firsts[me]), firsts.count(firsts[me])

    def _copies_by_path(self, sites: list[str], emulated: bool) -> list[list[int]]:
        """Digests are withheld, so only one machine's paths or `partition` can tell."""
        if (
            self.test
            and self.train.identities.people.grouped
            and not self.test.identities.group.any()
        ):
            raise InputError("under privacy, the test data needs the column that identifies people")
        if self.test and self.test.digest == self.train.digest:
            raise InputError(f"the test data of {self.peer_id} is what it trains on")
        topology, paths = self.topology, {}
        for peer in sites:
            known = peer in topology.sites
            spec = topology.data_of(topology.peer(peer)) if known else self.spec
            if emulated and known:
                train = str(topology.resolve(str(spec.path)).resolve())
                test = str(topology.resolve(spec.test).resolve()) if spec.test else None
            else:
                train, test = "shared" if spec.partition else f"at {peer}", None
            paths[peer] = train, test or f"the test data {train}"
        copies = _copies(paths)
        if self.spec.partition not in (None, "iid") and 1 < len(set(copies[0])) < len(paths):
            raise InputError(
                f"under privacy, `partition: {self.spec.partition}` needs all peers to hold the "
                "same data, as the shards' sizes would tell the others its classes; use iid"
            )
        return copies

    def _drawn_rows(
        self, targets: Tensor, classes: list[str] | None, index: int, count: int
    ) -> np.ndarray:
        identities, spec, seed = self.train.identities, self.spec, self._seed
        if spec.partition in (None, "iid") or count == 1:
            return drawn_rows(identities, seed, index, count)
        if not classes:
            raise InputError(
                f"under privacy, `partition: {spec.partition}` cannot split a regression, as it "
                "ranks each person's target among the others'; use iid"
            )
        labels = targets.numpy()
        return drawn_rows_by_class(identities, labels, len(classes), spec, seed, index, count)

    def _targets(
        self, content: Content, classes: list[str] | None, private: bool
    ) -> tuple[Tensor, np.ndarray]:
        """The encoded targets, and a mask of those that are none of the classes."""
        target = content.target
        encoded = target.encoded(classes, self.spec.match_case)
        if not classes or not (unknown := encoded.numpy() < 0).any():
            return encoded, np.zeros(len(encoded), bool)
        label = target.labels.spellings[target.labels.codes[unknown.argmax()]]
        if not private:
            why = "data.classes does not list" if self.spec.classes else "the run began without"
            raise InputError(f"{target.where} has the class '{label}', which {why}")
        message = f"{unknown.sum():,} samples are left out, as '{label}' or another class of theirs"
        self.log(f"{target.where}: {message} is not known; see data.classes", logging.WARNING)
        return encoded.clamp(min=0), unknown

    def _log_people(self, private: bool) -> None:
        identities = self.train.identities
        if identities.people.grouped:
            self.log(f"{len(identities.group):,} rows belong to {len(identities.people):,} people")
        if copied := int(identities.copied.sum()):
            self.log(f"{copied:,} samples are copies of one another; no split parts them")
            if private and not identities.group.any():
                message = (
                    "each copy is protected as a person of its own; drop them, or set data.group"
                )
                self.log(message, logging.WARNING)
        tested = self.test.identities.group if self.test else identities.group[:0]
        if tested.any() and (both := np.count_nonzero(np.intersect1d(tested, identities.group))):
            message = f"{both:,} people are in both the training and the test data"
            self.log(f"{message}, so the test scores will be too good", logging.WARNING)

    def _inherited(
        self, earlier: EarlierRun, inputs: Encoding, classes: list[str] | None
    ) -> tuple[Encoding, list[str] | None]:
        """Weights from an earlier run expect its scaling and its order of classes."""
        with suppress(ValidationError):
            then = self.encoding_type.model_validate(earlier.inputs)
            inputs = self.continued(then, inputs, earlier.grows)
        if classes and not (self.spec.classes and earlier.grows):
            classes = continued_classes(earlier, classes, self.spec.match_case)
        return inputs, classes


def _copies(names: dict[str, tuple[str, str]]) -> list[list[int]]:
    """From a name for each peer's training and test content, the first peer that has the same."""
    trained = {train: peer for peer, (train, _) in names.items()}
    for peer, (_, test) in names.items():
        if test in trained:
            raise InputError(f"the test data of {peer} is what {trained[test]} trains on")
    return [[part.index(name) for name in part] for part in zip(*names.values(), strict=True)]
