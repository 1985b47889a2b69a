"""The runs that `dasgd compare` planned, and what became of each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dasgd_node.errors import DasgdError
from dasgd_node.launch.comparison.listing import Listing
from dasgd_node.report.nodes import find_node_folders
from dasgd_node.report.runs import Run, load_run


@dataclass(frozen=True)
class Trial:
    """One seed of a case. `state` is the run's, or "missing" or "unreadable" if there is none."""

    seed: int
    state: str
    run: Run | None = None
    error: str | None = None


@dataclass(frozen=True)
class Case:
    label: str
    settings: dict[str, Any]
    trials: list[Trial]

    @property
    def runs(self) -> list[Run]:
        """The runs that finished."""
        return [trial.run for trial in self.trials if trial.run and trial.run.finished]


def load_comparison(folder: Path) -> list[Case]:
    return [
        Case(
            case.label, case.settings, [_trial(run.seed, folder / run.folder) for run in case.runs]
        )
        for case in Listing.read(folder).cases
    ]


def _trial(seed: int, folder: Path) -> Trial:
    try:
        if not (folder.is_dir() and find_node_folders([folder])):
            return Trial(seed, "missing", error="not started, or its folder is gone")
        run = load_run(folder)
    except DasgdError as error:
        return Trial(seed, "unreadable", error=str(error))
    summary = run.furthest.summary
    return Trial(seed, run.state, run, summary.error if summary else None)
