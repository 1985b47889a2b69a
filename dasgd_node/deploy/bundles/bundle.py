"""What every kind of bundle has in common."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from dasgd_node.topology.peers import Peer

# A bundle's folders. The node works in TASK, and writes only to RUNS and STATE.
# STATE holds the device's privacy tally, which must outlast every run.
TASK, CERTS, RUNS, STATE = "task", "certs", "runs", "state"
WRITABLE = (RUNS, STATE)
TOPOLOGY = "topology.yaml"
# Exit codes that starting again would only repeat: bad input, divergence, unusable storage.
FINAL_EXITS = (2, 4, 5)
# From SIGTERM to SIGKILL. A node saves within about 20 s, and an SD card may add to that.
STOP_SECONDS = 60
# The image's user, and the first user of most devices.
CONTAINER_USER = 1000


@dataclass(frozen=True)
class Options:
    """The user's choices."""

    # The peers that get a bundle. Without any, all do.
    id: Sequence[str] = ()
    include: Sequence[str] = ()
    venv: str = "/opt/dasgd/venv"
    image: str | None = None
    metrics: str | None = None
    health_port: int = 9470


@dataclass(frozen=True)
class Bundle:
    """One device's folder, already filled but for the files of its kind."""

    folder: Path
    # As the user's topology has it, and as the bundle's does.
    declared: Peer
    peer: Peer
    index: int
    options: Options
    has_key: bool
    # Absolute paths that the device must have.
    on_device: list[PurePosixPath]
    # Whether `TASK` holds, or is to be given, data or weights.
    holds_data: bool

    @property
    def home(self) -> PurePosixPath:
        """Where the bundle lies on its device, and in its container."""
        return PurePosixPath("/srv/dasgd", self.peer.id)

    @property
    def name(self) -> str:
        return service_name(self.peer.id)

    @property
    def wants_gpu(self) -> bool:
        return self.peer.device.startswith("cuda")

    @property
    def image(self) -> str:
        return self.options.image or f"dasgd-node:{'cuda' if self.wants_gpu else 'cpu'}"

    @property
    def environment(self) -> dict[str, str]:
        # Libraries cache downloads in the home folder.
        return {
            "HOME": str(self.home / RUNS),
            "USER": "dasgd",
            "XDG_STATE_HOME": str(self.home / STATE),
        }

    def command(self, *more: str) -> list[str]:
        """To be run in `TASK`."""
        metrics = [f"--metrics={self.options.metrics}"] if self.options.metrics else []
        return [
            "dasgd",
            "node",
            TOPOLOGY,
            f"--id={self.peer.id}",
            f"--out=../{RUNS}",
            *metrics,
            *more,
        ]

    @property
    def preflight(self) -> str:
        return f"dasgd check {TOPOLOGY} --connect --id {self.peer.id}"


def service_name(peer_id: str) -> str:
    """A DNS label. A digest keeps `a_b` and `a-b` apart."""
    name = f"dasgd-{peer_id.lower()}"
    if re.fullmatch(r"[a-z0-9-]*[a-z0-9]", name):
        return name
    return f"{name.replace('_', '-')}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, _: Any) -> bool:
        return True


# Kubernetes and Compose take `y` for true and `1e3` for a number. Knowing that, PyYAML quotes them.
_Dumper.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"[yYnN]$"), "yYnN")
_Dumper.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[\d._]+[eE][-+]?\d+$|0o\d+$"), "-+.0123456789"
)


def as_yaml(*documents: Any) -> str:
    """YAML that means the same to every reader."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=100)
