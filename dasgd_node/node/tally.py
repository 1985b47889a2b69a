"""A private run's spending on disk: in the node's folder, and in the device's tally of all runs."""

from collections.abc import Sequence
from pathlib import Path
from secrets import token_hex
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from dasgd_node.errors import StorageError
from dasgd_node.node.folder import BUDGET, replace_file, state_folder, storing
from dasgd_node.privacy.budget import Budget, Spending
from dasgd_node.topology.settings import Privacy

FORMAT = 1


class Entry(BaseModel):
    """One node's folder's spending. The tally holds a copy, without the secret."""

    format: int = Field(default=FORMAT, ge=1, le=FORMAT)
    name: str = Field(default_factory=lambda: token_hex(8), pattern="^[0-9a-f]+$")
    run: str = ""
    # Two entries are of the same data if they have one of these in common.
    data: list[str] = []
    spending: Spending = Spending()
    split_again: bool = False
    # Decides who is held out.
    secret: str = Field(default_factory=lambda: token_hex(16))


def tally_folder() -> Path:
    return state_folder() / "tally"


def other_runs(data: Sequence[str], own: Entry | None = None) -> list[Spending]:
    """What each run on this data has spent from this device, but for the one of `own`."""
    runs: dict[str, Spending] = {}
    for entry in map(_read, tally_folder().glob("*.json")):
        if set(entry.data) & set(data) and not (own and entry.name == own.name):
            run = entry.run or entry.name
            runs[run] = entry.spending.most(runs.get(run, entry.spending))
    return [spending for run, spending in runs.items() if not (own and run == own.run)]


class Tally:
    """Owns the `budget` of the node whose folder is `folder`, and its two files."""

    def __init__(self, folder: Path, privacy: Privacy) -> None:
        self._path = folder / BUDGET
        self._entry = _read(self._path) if self._path.exists() else Entry()
        spending = self._entry.spending
        # A folder that was copied or restored from a backup has spent what its twin has.
        if (twin := tally_folder() / f"{self._entry.name}.json").exists():
            spending = spending.most(_read(twin).spending)
        self.secret = self._entry.secret.encode()
        self.budget = Budget(privacy, spending, self._save)
        self.budget.split_again = self._entry.split_again

    def note_data(self, names: Sequence[str]) -> None:
        # In other data, other people may be held out.
        if self.budget.spending.training and not set(names) <= set(self._entry.data):
            self.budget.split_again = True
        self._entry.data = sorted({*self._entry.data, *names})

    def note_run(self, run: str) -> None:
        if run != self._entry.run:
            self._entry.run = run
            self._save(self.budget.spending)

    def over_all_runs(self) -> tuple[float, int]:
        """The epsilon of all private runs on this data from this device, and their number."""
        others = other_runs(self._entry.data, self._entry)
        return self.budget.spending.epsilon(self.budget.privacy.delta, others), len(others) + 1

    def summary(self) -> dict[str, Any]:
        epsilon, runs = self.over_all_runs()
        return {
            "epsilon": self.budget.spent(),
            "delta": self.budget.privacy.delta,
            "tally": {"epsilon": epsilon, "runs": runs},
        }

    def _save(self, spending: Spending) -> None:
        entry = self._entry.model_copy(
            update={"spending": spending, "split_again": self.budget.split_again}
        )
        replace_file(self._path, entry.model_dump_json(indent=2).encode())
        try:
            with storing(folder := tally_folder()):
                folder.mkdir(parents=True, exist_ok=True)
            copy = entry.model_dump_json(exclude={"secret"}).encode()
            replace_file(folder / f"{entry.name}.json", copy)
        except StorageError as error:
            mend = "set XDG_STATE_HOME to a folder that can hold this device's privacy tally"
            raise StorageError(f"{error}; {mend}") from None


def _read(path: Path) -> Entry:
    try:
        with storing(path, "read"):
            return Entry.model_validate_json(path.read_bytes())
    except ValidationError:
        raise StorageError(
            f"{path} is damaged or from a later release, and it records what was spent of a "
            "privacy budget; restore it, or move it away if that may be forgotten"
        ) from None
