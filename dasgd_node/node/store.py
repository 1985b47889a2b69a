"""What a node keeps on disk, and when."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from pydantic import BaseModel

from dasgd_node.errors import DasgdError, StorageError
from dasgd_node.node.folder import (
    CHECKPOINT,
    COEFFICIENTS,
    MODEL,
    REPLACED_MODEL,
    SCORES,
    SETUP,
    SUMMARY,
    RunFolder,
    replace_file,
    replace_json,
    storing,
)
from dasgd_node.node.record import Record
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import Ledger, from_json
from dasgd_node.node.status import summarise
from dasgd_node.scores.findings import ScoresFile, Site
from dasgd_node.topology.agreement import differences
from dasgd_node.topology.weights import Weights
from dasgd_node.transport.mesh import Mesh

# The prefix in summary.json of the scores of a model that the site trained by itself.
ALONE = "local_alone_test_"


class Own(BaseModel):
    """Whose a checkpoint is, and what that peer had spent on the run over all its starts."""

    peer: str
    settings: dict[str, str]
    seconds: float = 0
    gradient_seconds: float = 0
    waiting_seconds: float = 0
    bytes_sent: int = 0
    metrics_bytes: int = 0


class Store:
    """Opens a node's folder, and checks any checkpoint in it against this start's settings."""

    def __init__(self, path: Path, settings: dict[str, str], mesh: Mesh) -> None:
        self._folder, self._mesh = RunFolder(path), mesh
        self._opened = self._saved_at = time.monotonic()
        self._own = Own(peer=mesh.me, settings=settings)
        self._record: Record | None = None
        self._described: Weights | None = None
        # Of the checkpoint that was found.
        self.ledger: Ledger | None = None
        try:
            if found := self._folder.find_checkpoint():
                self._read(found)
            self._folder.open_metrics(keep=self._own.metrics_bytes)
            self.describe()
        except DasgdError:
            self.close()
            raise

    @property
    def seconds_unsaved(self) -> float:
        return time.monotonic() - self._saved_at

    @property
    def has_model(self) -> bool:
        return (self._folder.path / MODEL).exists()

    @property
    def has_trained_alone(self) -> bool:
        return f"{ALONE}samples" in (self._summary() or {})

    def describe(self) -> None:
        """Keep the graph and the settings for the report. The graph follows the list of peers."""
        if (
            weights := self._mesh.declared.among_sites
        ) is not self._described and not self.has_model:
            setup = {"id": self._mesh.me, "weights": weights.rows, "settings": self._own.settings}
            replace_json(self._folder.path / SETUP, setup)
            self._described = weights

    def resume(self, replica: Replica) -> None:
        """Load the checkpoint that was found."""
        record, self._record = self._record, None
        assert record is not None
        try:
            replica.restore(record, own=True)
        except ValueError as error:
            raise self._unusable(str(error)) from None

    def count_gradient(self, seconds: float) -> None:
        self._own.gradient_seconds += seconds

    def add_metrics(self, row: dict[str, Any]) -> None:
        row |= self._totals(digits=3)
        self._folder.add_metrics(row)

    def add_event(self, entry: dict[str, Any]) -> None:
        self._folder.add_event(entry | {"seconds": self._totals(digits=3)["seconds"]})

    def checkpoint(self, replica: Replica) -> None:
        record = replica.record(own=True)
        record.header["own"] = (
            self._own.model_dump()
            | self._totals(digits=6)
            | {"metrics_bytes": self._folder.sync_metrics()}
        )
        replace_file(self._folder.path / CHECKPOINT, record.write)
        self._saved_at = time.monotonic()

    def save_result(
        self, replica: Replica, exports: Mapping[str, bytes], privacy: Mapping[str, Any]
    ) -> None:
        """The model comes last, so a folder that has one has everything."""
        if self.has_model:
            with storing(model := self._folder.path / MODEL):
                model.replace(self._folder.path / REPLACED_MODEL)
        self.checkpoint(replica)
        self.save_summary(replica, None, privacy)
        self._save_scores(replica, None)
        for name, content in exports.items():
            with storing(path := self._folder.path / name):
                path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        weights = replica.learner.state_dict(replica.state.iterate.x)
        replace_file(self._folder.path / MODEL, safetensors.torch.save(weights))

    def save_summary(
        self, replica: Replica, error: DasgdError | None, privacy: Mapping[str, Any]
    ) -> None:
        summary = summarise(self._mesh.me, replica, self._totals(digits=2), error)
        replace_json(self._folder.path / SUMMARY, {**summary, **privacy})

    def save_alone(self, replica: Replica, alone: Site) -> None:
        """Add the scores of the model that this site trained by itself."""
        self._save_scores(replica, alone)
        if (summary := self._summary()) is not None:
            replace_json(self._folder.path / SUMMARY, summary | alone.values(ALONE))

    def close(self) -> None:
        self._folder.close()

    def _summary(self) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self._folder.path / SUMMARY).read_bytes()))
        except (OSError, ValueError, TypeError):
            return None

    def _save_scores(self, replica: Replica, alone: Site | None) -> None:
        state, folder = replica.state, self._folder.path
        if not (findings := state.ledger.findings):
            return
        scores = ScoresFile(id=self._mesh.me, network=findings, own=state.site, alone=alone)
        replace_file(folder / SCORES, scores.model_dump_json().encode() + b"\n")
        if table := findings.coefficients:
            replace_file(folder / COEFFICIENTS, table.as_csv().encode(errors="replace"))

    def _totals(self, digits: int) -> dict[str, float]:
        own, mesh = self._own, self._mesh
        return {
            "seconds": round(own.seconds + time.monotonic() - self._opened, digits),
            "gradient_seconds": round(own.gradient_seconds, digits),
            "waiting_seconds": round(own.waiting_seconds + mesh.seconds_waited, digits),
            "bytes_sent": own.bytes_sent + mesh.bytes_sent,
        }

    def _read(self, path: Path) -> None:
        try:
            record = Record.read(path)
            saved = from_json(Own | None, record.header.get("own"), {})
            ledger = from_json(Ledger, record.header.get("ledger"), {})
        except ValueError as error:
            raise self._unusable(str(error)) from None
        own = self._own
        if saved is None or saved.peer != own.peer:
            raise self._unusable(f"belongs to {saved.peer if saved else 'no peer'}, not {own.peer}")
        if changed := differences("the checkpoint", saved.settings, "this start", own.settings):
            raise self._unusable(f"is of another run ({changed})")
        self._record, self._own, self.ledger = record, saved, ledger

    def _unusable(self, why: str) -> StorageError:
        return StorageError(
            f"cannot resume: {self._folder.path / CHECKPOINT} {why}. It was left as it is; "
            "choose another --out, or move it away to start this node afresh"
        )
