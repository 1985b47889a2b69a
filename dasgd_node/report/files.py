"""The files of a run folder, which may be half written, copied or from an older release."""

from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.json
from numpy.typing import NDArray
from pydantic import AliasPath, BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError, safe_open

from dasgd_node.errors import InputError
from dasgd_node.node.folder import storing

MAX_BYTES = 1 << 30
# Beyond this a value has diverged, and an axis that held it would overflow.
LARGEST = 1e100

Array = NDArray[np.float64]
Amount = Annotated[float, Field(ge=0, le=LARGEST)]
Iteration = Annotated[int, Field(ge=0, lt=2**53)]
Model = TypeVar("Model", bound=BaseModel)


class Start(BaseModel):
    """run.json."""

    id: str | None = None
    weights: dict[str, dict[str, Amount]] = {}
    settings: dict[str, Any] = {}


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


class Saved(BaseModel):
    """What a checkpoint's header tells of a node that has written no summary."""

    id: str | None = Field(None, validation_alias=AliasPath("own", "peer"))
    run: str | None = Field(None, validation_alias=AliasPath("ledger", "run"))
    peers: dict[str, int] = Field({}, validation_alias=AliasPath("ledger", "terms", "samples"))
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


def read_saved(path: Path) -> Saved:
    """Empty without a whole checkpoint, which is large and need not be copied for a report."""
    try:
        with safe_open(path, framework="numpy") as checkpoint:
            return Saved.model_validate_json(checkpoint.get_tensor("header").tobytes())
    except (OSError, SafetensorError, ValidationError):
        return Saved.model_validate({})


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
