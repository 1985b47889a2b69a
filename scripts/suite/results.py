"""The results file, one JSON line a run, and the options that all runners share."""

import argparse
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from .tasks import SEEDS, TASKS


def parser_for(about: str | None, tasks: Collection[str] = TASKS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--results", type=Path, required=True, help="the JSON lines file")
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS)
    return parser


class Results:
    """Processes that are given different runs can share one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()

    def matching(self, **key: Any) -> list[dict[str, Any]]:
        rows = map(json.loads, self._path.read_text().splitlines())
        return [row for row in rows if key.items() <= row.items()]

    def __contains__(self, key: dict[str, Any]) -> bool:
        return bool(self.matching(**key))

    def add(self, row: dict[str, Any]) -> None:
        with self._path.open("a") as file:
            print(json.dumps(row), file=file)
        print(json.dumps(row), flush=True)
