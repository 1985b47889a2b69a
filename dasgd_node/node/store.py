"""What a node keeps on disk, and when."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch

from dasgd_node.errors import DasgdError, StorageError
from dasgd_node.node.folder import (
    CHECKPOINT,
    MODEL,
    SETUP,
    SUMMARY,
    RunFolder,
    replace_file,
    replace_json,
    storing,
)
from dasgd_node.node.record import Own, Record, Scores
from dasgd_node.node.replica import Replica
from dasgd_node.node.summary import summarise
from dasgd_node.transport.handshake import differences
from dasgd_node.transport.mesh import Mesh

_TOTALS = ("seconds", "gradient_seconds", "waiting_seconds", "bytes_sent")


class Store:
    """Opens a node's folder and checks any checkpoint in it against `own`."""

    def __init__(self, path: Path, own: Own, mesh: Mesh) -> None:
        self._folder, self._mesh = RunFolder(path), mesh
        self._opened = self._saved_at = time.monotonic()
        try:
            self._record = self._read(own)
            self.header = self._record.header if self._record else None
            self.own = (self.header and self.header.own) or own
            self._before = self.own.model_copy()
            self._folder.open_metrics(keep=self.own.metrics_bytes)
            setup = {"id": own.peer, "weights": mesh.declared.rows, "settings": own.settings}
            if not self.has_result:
                replace_json(path / SETUP, setup)
        except DasgdError:
            self.close()
            raise

    @property
    def seconds_unsaved(self) -> float:
        return time.monotonic() - self._saved_at

    @property
    def has_result(self) -> bool:
        finished = self.header is not None and self.header.ledger.finished
        return finished and (self._folder.path / MODEL).exists()

    def resume(self, replica: Replica) -> None:
        """Load the checkpoint that was found."""
        record, self._record = self._record, None
        assert record is not None
        try:
            replica.restore(record)
        except ValueError as error:
            raise self._unusable(str(error)) from None

    def add_metrics(self, row: dict[str, Any]) -> None:
        self._count()
        row |= {key: round(getattr(self.own, key), 3) for key in _TOTALS}
        self._folder.add_metrics(row)

    def add_event(self, entry: dict[str, Any]) -> None:
        self._count()
        self._folder.add_event(entry | {"seconds": round(self.own.seconds, 3)})

    def checkpoint(self, replica: Replica) -> None:
        self._count()
        self.own.metrics_bytes = self._folder.sync_metrics()
        replace_file(self._folder.path / CHECKPOINT, replica.record(own=True, frozen=True).write)
        self._saved_at = time.monotonic()

    def save_result(
        self, replica: Replica, own_scores: Scores, exports: Mapping[str, bytes] | None = None
    ) -> None:
        """The model comes last, so a folder that has one has everything."""
        self.checkpoint(replica)
        replace_json(self._folder.path / SUMMARY, summarise(replica, own_scores, None))
        for name, content in (exports or {}).items():
            with storing(path := self._folder.path / name):
                path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(path, content)
        weights = replica.learner.state_dict(replica.state.x)
        replace_file(self._folder.path / MODEL, safetensors.torch.save(weights))

    def save_failure(self, replica: Replica, error: DasgdError) -> None:
        self._count()
        replace_json(self._folder.path / SUMMARY, summarise(replica, {}, error))

    def close(self) -> None:
        self._folder.close()

    def _count(self) -> None:
        self.own.seconds = self._before.seconds + time.monotonic() - self._opened
        self.own.bytes_sent = self._before.bytes_sent + self._mesh.bytes_sent
        self.own.waiting_seconds = self._before.waiting_seconds + self._mesh.seconds_waited

    def _read(self, own: Own) -> Record | None:
        if (path := self._folder.find_checkpoint()) is None:
            return None
        try:
            record = Record.read(path)
        except ValueError as error:
            raise self._unusable(str(error)) from None
        saved = record.header.own
        if saved is None or saved.peer != own.peer:
            raise self._unusable(f"belongs to {saved.peer if saved else 'no peer'}, not {own.peer}")
        if changed := differences("the checkpoint", saved.settings, "this start", own.settings):
            raise self._unusable(f"is of another run ({changed})")
        return record

    def _unusable(self, why: str) -> StorageError:
        return StorageError(
            f"cannot resume: {self._folder.path / CHECKPOINT} {why}. It was left as it is; "
            "choose another --out, or move it away to start this node afresh"
        )
