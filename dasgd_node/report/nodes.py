"""One node's folder, and the search for such folders."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dasgd_node.errors import InputError
from dasgd_node.node.folder import CHECKPOINT, EVENTS, METRICS, SUMMARY, storing
from dasgd_node.report import files
from dasgd_node.report.files import Array, Event, Saved, Summary

MAX_FOLDERS = 20_000
# A regrouping may cost a node the row of one iteration. A longer gap is an absence.
LONGEST_STEP = 2


@dataclass(frozen=True)
class Node:
    """`summary` is None while the node runs, and after a kill."""

    id: str
    folder: Path
    columns: dict[str, Array]
    summary: Summary | None
    saved: Saved
    events: list[Event]
    torn_events: int

    @property
    def finished(self) -> bool:
        return self.summary is not None and self.summary.finished

    @property
    def state(self) -> str:
        """The stop reason, or "unfinished"."""
        return self.summary.stop_reason if self.summary else "unfinished"

    @property
    def run(self) -> str | None:
        return self.summary.run if self.summary else self.saved.run

    @property
    def iterations(self) -> int:
        return self.summary.iterations if self.summary else int(self.last("iteration") or 0)

    def last(self, key: str) -> float | None:
        """The summary's value, or else the latest row's."""
        if isinstance(value := getattr(self.summary, key, None), int | float):
            return value
        values = self.curve(key)[1]
        return float(values[-1]) if len(values) else None

    def curve(
        self, key: str, against: str = "iteration", rows: slice = slice(None)
    ) -> tuple[Array, Array]:
        """The rows that have both values."""
        if key not in self.columns or against not in self.columns:
            return np.empty(0), np.empty(0)
        x, y = self.columns[against][rows], self.columns[key][rows]
        known = ~(np.isnan(x) | np.isnan(y))
        return x[known], y[known]

    def spells(self) -> list[slice]:
        """The stretches of rows between this node's absences."""
        iterations = self.columns["iteration"]
        starts = np.flatnonzero(np.diff(iterations, prepend=-np.inf) > LONGEST_STEP).tolist()
        return list(map(slice, starts, [*starts[1:], len(iterations)]))


def load_node(folder: Path, named: str | None) -> Node:
    """`named` is the id in run.json, which older folders lack."""
    # The summary first: a node that finishes meanwhile must not lack its last rows.
    summary = files.read_json(folder / SUMMARY, Summary)
    columns = files.read_columns(folder / METRICS)
    saved = files.read_saved(folder / CHECKPOINT)
    peer = named or (summary and summary.id) or saved.id or folder.resolve().name
    if summary and not summary.finished and (columns["iteration"] > summary.iterations).any():
        # It tells of a failure from which the node has since resumed.
        summary = None
    return Node(peer, folder, columns, summary, saved, *files.read_events(folder / EVENTS))


def find_node_folders(roots: Iterable[Path]) -> list[Path]:
    """Every folder with a metrics.jsonl, under any name and at any depth, each once."""
    queue, seen, found = list(roots), set(), []
    for folder in queue:
        if (real := folder.resolve()) in seen:
            continue
        seen.add(real)
        with storing(folder, "read"):
            if (folder / METRICS).is_file():
                found.append(folder)
            else:
                queue += sorted(Path(e) for e in os.scandir(folder) if _worth_a_look(e))
        if len(queue) > MAX_FOLDERS:
            raise InputError(
                f"there are over {MAX_FOLDERS:,} folders to search; name the run's own folder"
            )
    return found


def _worth_a_look(entry: os.DirEntry[str]) -> bool:
    # A drive's lost+found, among others, is closed to its user.
    return not entry.name.startswith(".") and entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)
