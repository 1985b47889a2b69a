"""Tables whose target is not one column: survival, several targets or labels, and none at all."""

import logging
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
from torch import Tensor

from dasgd_node.data import outcomes
from dasgd_node.data.card import COX, RECONSTRUCTION
from dasgd_node.data.cells import Cells, column_key
from dasgd_node.data.columns import ColumnReader
from dasgd_node.data.earlier import EarlierRun
from dasgd_node.data.kinds import holds_numbers
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.problems import Problems, TooLittle
from dasgd_node.data.source import Examples, LocalData
from dasgd_node.data.table_encoding import TableEncoding
from dasgd_node.data.tables import CsvContent, CsvSource, Frames
from dasgd_node.data.targets import Target
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.schema import Topology

Holding = Literal["yes and no", "0 and 1", "quantities"]


def table_source(topology: Topology, peer_id: str, frames: Frames) -> CsvSource:
    spec = topology.data_of(topology.peer(peer_id))
    if spec.event:
        return SurvivalSource(topology, peer_id, frames)
    if spec.task == "anomaly":
        return AnomalySource(topology, peer_id, frames)
    return (SeveralTargetsSource if spec.targets[1:] else CsvSource)(topology, peer_id, frames)


class _OutcomeSource(CsvSource):
    """A row's target is a row of numbers. `loss` is settled by the time that classes would be."""

    loss: str

    def readings(self, reader: ColumnReader) -> list[tuple[str, outcomes.Reading]]:
        raise NotImplementedError

    def labelled(self, reader: ColumnReader, problems: Problems) -> tuple[ColumnReader, Target]:
        warn = partial(self.log, level=logging.WARNING)
        whole, values = outcomes.read_outcomes(reader, self.readings(reader), warn)
        reader = reader if whole.all() else self.reader_of(reader.table.where(whole))
        return reader, Target(reader.table.file, None, values)

    def agree(
        self, gate: Gate, emulated: bool = False, earlier: EarlierRun | None = None
    ) -> dict[str, Any]:
        return super().agree(gate, emulated, earlier) | {"loss": self.loss}

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        return replace(super().open(preprocessing), loss=preprocessing["loss"])


class SurvivalSource(_OutcomeSource):
    """The target is the time, and 1 for the event or 0 for a censored row."""

    loss = COX

    def readings(self, reader: ColumnReader) -> list[tuple[str, outcomes.Reading]]:
        return [(self.spec.targets[0], outcomes.durations), (str(self.spec.event), outcomes.events)]

    def agree_on_classes(self, gate: Gate, counter: NoisyCounter | None) -> None:
        if not any(gate.share(Fact.TARGETS, self._events > 0, bool).values()):
            raise TooLittle(f"no row has the event '{self.spec.event}', so no risk can be learnt")
        if not self._events:
            message = f"no row here has the event '{self.spec.event}', so this site adds nothing"
            self.log(f"{message} to a Cox model that is stratified by site", logging.WARNING)

    def describe_task(self, classes: list[str] | None) -> str:
        return "survival, by a Cox loss that is stratified by site"

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        return replace(super().open(preprocessing), outputs=1)

    def target_uses(self) -> dict[str, str]:
        times = np.asarray(self.train.target.numbers)[:, 0]
        return {
            self.spec.targets[0]: f"the time at risk, from {times.min():g} to {times.max():g}",
            str(self.spec.event): f"the event, in {self._events:,} of {len(times):,} rows",
        }

    @property
    def _events(self) -> int:
        return int(np.asarray(self.train.target.numbers)[:, 1].sum())


class SeveralTargetsSource(_OutcomeSource):
    """Labels if every column is yes or no at every peer, and else quantities."""

    def readings(self, reader: ColumnReader) -> list[tuple[str, outcomes.Reading]]:
        return [
            (name, outcomes.labels if self._is_worded(reader, name) else outcomes.quantities)
            for name in self.spec.targets
        ]

    def agree_on_classes(self, gate: Gate, counter: NoisyCounter | None) -> None:
        task = self._stated_task or self._likely_task(gate)
        self.loss = "bce" if task == "classification" else "mse"

    def describe_task(self, classes: list[str] | None) -> str:
        count = len(self.spec.targets)
        return f"{count} labels" if self.loss == "bce" else f"regression on {count} targets"

    def agree(
        self, gate: Gate, emulated: bool = False, earlier: EarlierRun | None = None
    ) -> dict[str, Any]:
        names, *_ = gate.share(Fact.SETTINGS, self.spec.targets, list[str]).values()
        return super().agree(gate, emulated, earlier) | {"targets": names}

    def open(self, preprocessing: dict[str, Any]) -> LocalData:
        if preprocessing["loss"] == "bce":
            for reader in (content.reader for content in (self.train, self.test) if content):
                for name in self.spec.targets:
                    outcomes.labels(reader, reader.table.column(name))
        return super().open(preprocessing)

    def compared_targets(self, classes: list[str] | None) -> list[tuple[Cells, np.ndarray]]:
        labels = {column_key(name) for name, held in self._holdings.items() if held != "quantities"}
        found = super().compared_targets(classes)
        return [(cells, values) for cells, values in found if column_key(cells.name) not in labels]

    def target_uses(self) -> dict[str, str]:
        uses = {}
        for (name, held), values in zip(self._holdings.items(), self._columns, strict=True):
            uses[name] = f"a label, with yes in {int(values.sum()):,} of {len(values):,} rows"
            if held == "quantities":
                uses[name] = f"a target, from {values.min():g} to {values.max():g}"
        return uses

    @property
    def _columns(self) -> np.ndarray:
        return np.asarray(self.train.target.numbers).T

    @property
    def _stated_task(self) -> str | None:
        return "classification" if self.topology.training.loss == "bce" else self.task

    @property
    def _holdings(self) -> dict[str, Holding]:
        """Where the task is stated, as it must be under privacy, no value decides these."""
        held: dict[str, Holding] = {}
        for name, values in zip(self.spec.targets, self._columns, strict=True):
            if self._is_worded(self.train.reader, name):
                held[name] = "yes and no"
            else:
                binary = not self._stated_task and np.isin(values, (0, 1)).all()
                held[name] = "0 and 1" if binary else "quantities"
        return held

    def _is_worded(self, reader: ColumnReader, name: str) -> bool:
        if self._stated_task:
            return self._stated_task == "classification"
        cells = reader.table.column(name)
        filled = cells.where(reader.filled(cells)).text
        return bool(len(filled)) and not holds_numbers(filled)

    def _likely_task(self, gate: Gate) -> str:
        sites = gate.share(Fact.TARGETS, self._holdings, dict[str, Holding])
        where = {
            held: f"'{name}' at {peer}" for peer in sites for name, held in sites[peer].items()
        }
        if "quantities" in where and "yes and no" in where:
            raise InputError(
                f"the target {where['yes and no']} holds yes and no, and {where['quantities']} "
                "holds quantities; one run predicts one kind, so give each kind its own run"
            )
        return "regression" if "quantities" in where else "classification"


@dataclass(frozen=True)
class _OwnTargets:
    """Samples whose inputs are their targets too."""

    examples: Examples

    def __len__(self) -> int:
        return len(self.examples)

    def take(self, rows: np.ndarray, training: bool) -> list[Tensor]:
        inputs, _ = self.examples.take(rows, training)
        return [inputs, inputs.clone()]


class AnomalySource(_OutcomeSource):
    loss = RECONSTRUCTION

    def labelled(self, reader: ColumnReader, problems: Problems) -> tuple[ColumnReader, Target]:
        return reader, Target(reader.table.file, None, np.zeros(len(reader.table.rows)))

    def agree_on_classes(self, gate: Gate, counter: NoisyCounter | None) -> None:
        return None

    def describe_task(self, classes: list[str] | None) -> str:
        return "anomaly detection, by reconstructing each row"

    def examples(
        self, content: CsvContent, rows: np.ndarray, targets: Tensor, encoding: TableEncoding
    ) -> Examples:
        return _OwnTargets(super().examples(content, rows, targets, encoding))

    def target_uses(self) -> dict[str, str]:
        return {}
