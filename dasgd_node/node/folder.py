"""A node's run folder. Every file but the two logs is replaced whole or not at all."""

import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout

from dasgd_node.data.card import MODEL as MODEL
from dasgd_node.data.card import SUMMARY as SUMMARY
from dasgd_node.errors import StorageError

# A model that gave way to the one that other peers had saved.
REPLACED_MODEL = "replaced-model.safetensors"
CHECKPOINT = "checkpoint.safetensors"
BUDGET = "budget.json"
METRICS = "metrics.jsonl"
SCORES = "scores.json"
COEFFICIENTS = "coefficients.csv"
SETUP = "run.json"
EVENTS = "events.jsonl"
MEMBERSHIP = "membership.json"
FLUSH_SECONDS = 0.5


def state_folder() -> Path:
    """For what a device must remember from run to run."""
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "dasgd").expanduser()


@contextmanager
def storing(path: Path, verb: str = "write") -> Iterator[None]:
    """Report a failure of the file system as a StorageError about `path`."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror}") from None


def replace_file(path: Path, content: bytes | Callable[[Path], None]) -> None:
    """Write a file so that a crash, a power cut or a full disk leaves the old one intact.

    `content` is the bytes, or a function that writes them to the path that it is given.
    """
    draft = path.with_name(f".{path.name}.partial")
    with storing(path):
        try:
            if isinstance(content, bytes):
                draft.write_bytes(content)
            else:
                # safetensors renames a private file of its own into place, whatever the umask.
                draft.touch()
                mode = draft.stat().st_mode
                content(draft)
                draft.chmod(mode)
            with draft.open("r+b") as file:
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        if os.name == "posix":
            folder = os.open(path.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)


def replace_json(path: Path, content: Mapping[str, Any]) -> None:
    replace_file(path, json.dumps(content, indent=2).encode() + b"\n")


class RunFolder:
    """Held by one process at a time."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._metrics: BinaryIO | None = None
        self._unwritten: list[str] = []
        self._flushed = 0.0
        self._lock = FileLock(path / ".lock", timeout=0, thread_local=False)
        with storing(path):
            path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise StorageError(f"{path} is in use by a node that is still running") from None
            # What safetensors leaves if the process is killed while it writes.
            for leftover in path.glob(".tmp??????"):
                leftover.unlink()

    def find_checkpoint(self) -> Path | None:
        path = self.path / CHECKPOINT
        if not path.exists():
            if (self.path / MODEL).exists():
                raise StorageError(f"{self.path} holds a finished run; choose another --out")
            return None
        with storing(path, "read"), path.open("rb"):
            return path

    def open_metrics(self, keep: int) -> None:
        """Go on after the first `keep` bytes. Later rows are of iterations that will run again."""
        with storing(self.path / METRICS):
            self._metrics = (self.path / METRICS).open("ab")
            self._metrics.truncate(min(keep, self._metrics.tell()))
            self._metrics.seek(0, os.SEEK_END)
            if not keep:
                (self.path / EVENTS).unlink(missing_ok=True)

    def add_metrics(self, row: Mapping[str, Any]) -> None:
        self._unwritten.append(json.dumps(row))
        if time.monotonic() > self._flushed + FLUSH_SECONDS:
            self._flush_metrics()

    def add_event(self, entry: Mapping[str, Any]) -> None:
        # A long wait may follow, with no further row to push the last ones out.
        self._flush_metrics()
        with storing(self.path / EVENTS), (self.path / EVENTS).open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def sync_metrics(self) -> int:
        """Put all rows on disk, and return their length."""
        assert self._metrics is not None
        self._flush_metrics()
        with storing(self.path / METRICS):
            os.fsync(self._metrics.fileno())
        return self._metrics.tell()

    def close(self) -> None:
        if self._metrics:
            with suppress(StorageError, OSError), self._metrics:
                self._flush_metrics()
        self._lock.release()

    def _flush_metrics(self) -> None:
        assert self._metrics is not None
        rows, self._unwritten, self._flushed = self._unwritten, [], time.monotonic()
        with storing(self.path / METRICS):
            self._metrics.write("".join(f"{row}\n" for row in rows).encode())
            self._metrics.flush()
