"""The processes of one measurement: started, watched, weighed and killed together."""

import json
import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil
from typing_extensions import Self

ROOT = Path(__file__).parents[2]
HOST = "127.0.0.1"
POLL_SECONDS = 0.05
# Reading a process's PSS walks its page tables, which takes time from the processes measured.
CENSUS_SECONDS = 4.0
KILL_SECONDS = 30
QUIET = {"FLWR_TELEMETRY_ENABLED": "0", "FLWR_DISABLE_UPDATE_CHECK": "1"}

Row = dict[str, Any]
Value = TypeVar("Value")


class Failed(Exception):
    """A measurement could not be made."""


class Overdue(Failed):
    """Its deadline passed."""


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in held]


class Tail:
    """The rows of a JSON-lines file that another process is writing."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0

    def new(self) -> Iterator[Row]:
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                yield json.loads(line)


class Crew:
    """Its clock starts with its first process. Each process logs to a file in `folder`."""

    def __init__(self, folder: Path, deadline: float, weighs: bool) -> None:
        self.folder, self._deadline, self._weighs = folder, deadline, weighs
        self.started = self._counted = 0.0
        self.peak_pss = 0
        # All descendants ever seen, since some leave their process group and outlive their parent.
        self._family: set[psutil.Process] = set()
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._find_family()
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for process in self._processes.values():
            process.wait(KILL_SECONDS)

    @property
    def seconds(self) -> float:
        return time.time() - self.started

    def start(self, name: str, *command: object, **variables: str) -> None:
        # Each side runs with its own defaults, whatever this shell has tuned.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "OMP_"))}
        self.started = self.started or time.time()
        with (self.folder / f"{name}.log").open("wb") as log:
            self._processes[name] = subprocess.Popen(
                list(map(str, command)),
                cwd=ROOT,
                env=inherited | QUIET | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def ended(self) -> bool:
        return all(process.poll() is not None for process in self._processes.values())

    def until(self, look: Callable[[], Value]) -> Value | None:
        """The first true value of `look`, or None if all processes end before there is one."""
        while True:
            ended = self.ended()
            if value := look():
                return value
            self._require_health()
            if ended:
                return None
            if self.seconds > self._deadline:
                raise Overdue(f"no result within {self._deadline:.0f} s (see {self.folder})")
            if self.seconds - self._counted > CENSUS_SECONDS:
                self.take_census()
            time.sleep(POLL_SECONDS)

    def wait(self) -> float:
        """The time at which all processes had ended."""
        self.until(lambda: None)
        return self.seconds

    def take_census(self) -> None:
        self._find_family()
        total = 0
        for member in self._family if self._weighs else ():
            with suppress(psutil.NoSuchProcess):
                total += member.memory_full_info().pss
        self.peak_pss, self._counted = max(self.peak_pss, total), self.seconds

    def wait_for_peaks(self) -> dict[str, int]:
        """Each process's peak RSS, which Linux keeps for as long as the process lives."""
        peaks = {}

        def look() -> None:
            for name, process in self._processes.items():
                if process.poll() is None:
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    if found := re.search(r"VmHWM:\s*(\d+) kB", status):
                        peaks[name] = int(found[1]) << 10

        self.until(look)
        return peaks

    def _require_health(self) -> None:
        for name, process in self._processes.items():
            if status := process.poll():
                log = self.folder / f"{name}.log"
                last = log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise Failed(f"{name} ended with status {status}: {last} (see {log})")

    def _find_family(self) -> None:
        for process in self._processes.values():
            if process.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    parent = psutil.Process(process.pid)
                    self._family.update([parent, *parent.children(recursive=True)])
