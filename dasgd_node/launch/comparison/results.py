"""A comparison's results: each run's figures, their means over seeds, and comparison.csv."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ValidationError
from scipy.special import stdtrit

from dasgd_node.errors import StorageError
from dasgd_node.launch.comparison.cases import Variant
from dasgd_node.launch.comparison.spreadsheet import cell
from dasgd_node.node.folder import SUMMARY, replace_file, storing

TABLE = "comparison.csv"
State = Literal["finished", "diverged", "unfinished"]


class Figures(BaseModel):
    """What is compared of a finished run."""

    stop_reason: str
    test_accuracy: float | None = None
    test_metric: float | None = None
    test_loss: float | None = None
    train_loss: float | None = None
    epsilon: float | None = None
    iterations: int
    epochs: float
    seconds: float
    bytes_sent: int


class _NodeSummary(Figures):
    error: str = ""


@dataclass(frozen=True)
class Result:
    """One seed of one case. `figures` has those of `Figures` that a finished run has."""

    case: Variant
    seed: int
    folder: Path
    state: State
    figures: dict[str, Any] = field(default_factory=dict)
    error: str = ""


def read_result(case: Variant, seed: int, folder: Path) -> Result:
    paths = [folder / peer / SUMMARY for peer in case.topology.sites]
    nodes = [_read(path) for path in paths if path.exists()]
    if (folder / SUMMARY).exists():
        figures: dict[str, Any] = {}
        for summary in (*nodes[:1], _read(folder / SUMMARY)):
            figures |= summary.model_dump(exclude={"error"}, exclude_none=True)
        # The nodes count their time across resumes, and the run's own summary does not.
        figures["seconds"] = max((node.seconds for node in nodes), default=figures["seconds"])
        return Result(case, seed, folder, "finished", figures)
    if diverged := [node for node in nodes if node.stop_reason == "diverged"]:
        return Result(case, seed, folder, "diverged", error=diverged[0].error)
    return Result(case, seed, folder, "unfinished")


def write_table(results: Sequence[Result], out: Path) -> None:
    """A row a run."""
    keys = list(dict.fromkeys(key for result in results for key in result.case.settings))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["case", *keys, "seed", "state", *Figures.model_fields, "folder", "error"])
    for result in results:
        row = [
            result.case.label,
            *map(result.case.settings.get, keys),
            result.seed,
            result.state,
            *map(result.figures.get, Figures.model_fields),
            result.folder.relative_to(out).as_posix(),
            result.error,
        ]
        writer.writerow(map(cell, row))
    replace_file(out / TABLE, text.getvalue().encode(errors="backslashreplace"))


def _read(path: Path) -> _NodeSummary:
    with storing(path, "read"):
        content = path.read_bytes()
    try:
        return _NodeSummary.model_validate_json(content)
    except ValidationError:
        raise StorageError(
            f"{path} is damaged; delete its run's folder to repeat the run"
        ) from None


def mean_and_margin(samples: ArrayLike) -> tuple[Any, Any]:
    """The 95% confidence interval by Student's t is mean ± margin.

    Axis 0 runs over the seeds, so whole curves work too.
    Samples that are None or not finite are left out. The margin of fewer than two is NaN, and so
    is the mean of none.
    """
    values = np.asarray(samples, dtype=float)
    known = np.isfinite(values)
    count = known.sum(axis=0)
    with np.errstate(all="ignore"):
        mean = values.sum(axis=0, where=known) / count
        variance = np.square(values - mean).sum(axis=0, where=known) / (count - 1)
        return mean, stdtrit(count - 1, 0.975) * np.sqrt(variance / count)
