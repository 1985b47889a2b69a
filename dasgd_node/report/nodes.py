"""A node's folder, which may be half written or copied, and the search for such folders."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray
from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from dasgd_node.errors import InputError
from dasgd_node.node.folder import CHECKPOINT, EVENTS, METRICS, SCORES, SETUP, SUMMARY, storing
from dasgd_node.scores.findings import ScoresFile

MAX_BYTES = 1 << 30
# Beyond this a value has diverged, and an axis that held it would overflow.
LARGEST = 1e100

Array = NDArray[np.float64]
Amount = Annotated[float, Field(ge=0, le=LARGEST)]
Iteration = Annotated[int, Field(ge=0, lt=2**53)]
Model = TypeVar("Model", bound=BaseModel)
MAX_FOLDERS = 20_000
# A regrouping may cost a node the row of one iteration. A longer gap is an absence.
LONGEST_STEP = 2


class Start(BaseModel):
    """run.json."""

    id: str = ""
    weights: dict[str, dict[str, Amount]] = {}
    settings: dict[str, Any] = {}


class Tally(BaseModel):
    """What all private runs on one site's data have spent."""

    epsilon: Amount
    runs: int


class Summary(BaseModel):
    """A node's summary.json. The scores are among the extra fields."""

    model_config = ConfigDict(extra="allow")

    id: str
    run: str
    finished: bool
    stop_reason: str
    iterations: Iteration
    epochs: Amount
    seconds: Amount
    bytes_sent: Amount
    settled_from: Iteration | None = None
    took_part: dict[str, Any] = {}
    missing: list[str] = []
    error: str | None = None
    verdict: str | None = None
    compared_with: dict[str, float] | None = None
    epsilon: Amount | None = None
    delta: Amount | None = None
    tally: Tally | None = None


class Saved(BaseModel):
    """What a checkpoint's header tells of a node that has written no summary."""

    run: str | None = Field(None, validation_alias=AliasPath("ledger", "run"))
    settled_from: Iteration | None = Field(
        None, validation_alias=AliasPath("progress", "settle_from")
    )


class Event(BaseModel):
    """A line of events.jsonl."""

    iteration: Iteration
    event: str
    peers: tuple[str, ...] = ()
    message: str = ""


def read_json(path: Path, model: type[Model]) -> Model | None:
    if not path.is_file():
        return None
    try:
        return model.model_validate_json(_content(path))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise _damaged(path, f"{where}: {first['msg']}" if where else first["msg"]) from None


def read_header(path: Path, model: type[Model]) -> Model:
    """Empty without a whole checkpoint, which is large and need not be copied for a report."""
    try:
        with safe_open(path, framework="numpy") as checkpoint:
            return model.model_validate_json(checkpoint.get_tensor("header").tobytes())
    except (OSError, SafetensorError, ValidationError):
        return model.model_validate({})


def read_events(path: Path) -> tuple[list[Event], int]:
    """The events, and the number of torn lines. A resume appends after one, so any may be torn."""
    events, torn = [], 0
    for line in _content(path).splitlines() if path.is_file() else []:
        try:
            events.append(Event.model_validate_json(line))
        except ValidationError:
            torn += bool(line.strip())
    return events, torn


def read_columns(path: Path) -> dict[str, Array]:
    """The numbers of metrics.jsonl by key, one for each iteration. NaN stands for no value."""
    content = _content(path)
    # Python writes these, but they are not JSON.
    for word in (b"NaN", b"-Infinity", b"Infinity"):
        content = content.replace(word, b"null")
    # A kill, or a copy made during the run, tears the last row.
    end = content.rfind(b"}") + 1
    if not end:
        return {"iteration": np.empty(0)}
    try:
        table = pyarrow.json.read_json(pa.BufferReader(pa.py_buffer(content)[:end]))
    except pa.ArrowInvalid as error:
        raise _damaged(path, str(error)) from None
    columns = {
        name: column.cast(pa.float64(), safe=False).to_numpy().clip(-LARGEST, LARGEST)
        for name, column in zip(table.column_names, table.columns, strict=True)
        if pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
    }
    if "iteration" not in columns or not (abs(columns["iteration"]) < 2**53).all():
        raise _damaged(path, "a row has no usable iteration")
    # An iteration that ran twice, after a fault, counts as it ran last.
    backwards = np.unique(columns["iteration"][::-1], return_index=True)[1]
    return {name: column[::-1][backwards] for name, column in columns.items()}


def _content(path: Path) -> bytes:
    with storing(path, "read"):
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 30} GiB, the most that a report reads")
        return path.read_bytes()


def _damaged(path: Path, why: str) -> InputError:
    return InputError(f"{path} is damaged, or dasgd did not write it ({why})")


@dataclass(frozen=True)
class NodeRecord:
    """What a node's folder holds. `summary` is None while the node runs, and after a kill."""

    id: str
    folder: Path
    start: Start
    # The ids of the whole network.
    peers: list[str]
    columns: dict[str, Array]
    summary: Summary | None
    saved: Saved
    events: list[Event]
    torn_events: int
    # What a reader of the report should know about this folder.
    caveats: tuple[str, ...] = ()
    scores: ScoresFile | None = None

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


def read_node(folder: Path) -> NodeRecord:
    """The folder as it stands. Files that are not there leave their fields empty."""
    start = read_json(folder / SETUP, Start) or Start()
    # The summary first: a node that finishes meanwhile must not lack its last rows.
    summary = read_json(folder / SUMMARY, Summary)
    columns = read_columns(folder / METRICS)
    saved = read_header(folder / CHECKPOINT, Saved)
    if summary and not summary.finished and (columns["iteration"] > summary.iterations).any():
        # It tells of a failure from which the node has since resumed.
        summary = None
    events, torn = read_events(folder / EVENTS)
    scores = read_json(folder / SCORES, ScoresFile) if summary and summary.finished else None
    return NodeRecord(
        start.id,
        folder,
        start,
        list(start.weights),
        columns,
        summary,
        saved,
        events,
        torn,
        scores=scores,
    )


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
