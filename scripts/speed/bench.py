"""What all cases share: the options, the data, a folder for each run, and the results file."""

import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from scripts.speed.processes import Crew, Failed, Row, Tail

PEERS = 5
SEED = 42
# Modules that run in dasgd's environment, and in that of Flower and NVFlare.
PROGRAMS, PEER_PROGRAMS = "scripts.speed.programs", "scripts.speed.peers"


class Bench:
    def __init__(self, options: Namespace) -> None:
        self.options, self.case, self.failures = options, "", 0
        self._out: Path = options.out.absolute()
        self._results = self._out / "results.jsonl"
        self.runs = self._out / "runs"
        self.runs.mkdir(parents=True, exist_ok=True)

    def shards(self, data: str, limit: int | None = None, partition: str = "paper") -> list[Path]:
        """The peers' parts under deploy/paper-ring.yaml. They are written once, and not timed."""
        limit = limit or self.options.limit
        folder = self._out / "data" / f"{data}-{partition}-{limit or 'all'}"
        files = [folder / f"n{index}.npz" for index in range(PEERS)]
        if not all(file.exists() for file in files):
            source = self.options.data.absolute() / data
            arguments = data, source, partition, SEED, limit or 0, *files
            with self.crew("shards") as crew:
                crew.start("shards", sys.executable, "-m", f"{PROGRAMS}.shards", *arguments)
                crew.wait()
        return files

    def crew(self, name: str, weighs: bool = False) -> Crew:
        folder = tempfile.mkdtemp(prefix=f"{self.case}-{name}-", dir=self.runs)
        return Crew(Path(folder), self.options.deadline, weighs)

    def measure(self, labels: Row, how: Callable[..., Row], *arguments: Any) -> Row:
        """Record the figures of `how(self, *arguments)`, or why there are none."""
        label = " ".join(map(str, labels.values()))
        # A word that begins with ^ must be absent.
        wanted = ((word.lower().lstrip("^"), word[0] != "^") for word in self.options.only)
        if any((word in label.lower()) != present for word, present in wanted):
            return {}
        row = {"case": self.case, "labels": labels, "limit": self.options.limit}
        try:
            row |= how(self, *arguments)
        except Failed as failure:
            row["failure"] = str(failure)
            self.failures += 1
        line = json.dumps(row | {"at": datetime.now(timezone.utc).isoformat(timespec="seconds")})
        with self._results.open("a") as file:
            print(line, file=file)
        print(line, file=sys.stderr)
        return row

    def results(self, case: str) -> list[Row]:
        """The newest result of each measurement, with its labels among its keys."""
        rows = Tail(self._results).new()
        wanted = (row for row in rows if (row["case"], row["limit"]) == (case, self.options.limit))
        return list({str(row["labels"]): row["labels"] | row for row in wanted}.values())
