"""Every peer as a local process, over gRPC."""

import logging
import multiprocessing
import sys
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from dasgd_node.errors import DasgdError, Interrupted, NetworkError
from dasgd_node.launch.local import localised
from dasgd_node.launch.outcome import first_cause, refuse_finished, write_summary
from dasgd_node.node.folder import MODEL
from dasgd_node.node.system import require_supported_system
from dasgd_node.topology.data import ROW_KINDS
from dasgd_node.topology.model import TORCHVISION_MODELS
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb

log = logging.getLogger("dasgd")

# The time that nodes get to save their state after they are asked to leave.
LEAVE_SECONDS = 30.0
# The time that nodes get to end after the first has finished. A frozen one never does.
STRAGGLER_SECONDS = 30.0
WATCH_SECONDS = 0.25
# pyarrow loads pandas wherever that is installed. The fork server skips a module that is not.
_READERS = {
    "digits": ["sklearn.datasets"],
    "csv": ["dasgd_node.data.tables", "pandas"],
    "text": ["dasgd_node.data.text", "pandas"],
    "image-folder": ["dasgd_node.data.image_folders"],
    "npz": ["dasgd_node.data.npz", "pandas"],
}
Watch = Callable[[list[pb.StatusReply]], None]


def launch(
    topology: Topology,
    out: Path,
    leaving: threading.Event,
    watch: Watch,
    start_from: Path | None = None,
) -> dict[str, Any]:
    """Run all peers to the end and return the run's summary. Setting `leaving` interrupts."""
    require_supported_system()
    began = time.monotonic()
    refuse_finished(topology, out)
    with localised(topology, out) as local:
        brood = _Brood(local)
        try:
            brood.start(out, start_from)
            brood.tend(leaving, watch)
        finally:
            brood.kill()
    if failure := first_cause(brood.errors):
        raise failure
    return write_summary(topology, out, time.monotonic() - began)


def _shared_imports(topology: Topology) -> list[str]:
    """What every node would import. The fork server does that once, and they share the memory."""
    reader = _READERS.get(topology.data.name or "", [])
    modules = ["dasgd_node.launch.child", "numpy.random", *reader]
    modules += ["opacus.accountants"] * bool(topology.budget)
    if topology.model.from_hub:
        modules += ["transformers.modeling_utils", "transformers.models.auto.tokenization_auto"]
        modules += ["peft"] * bool(topology.model.lora)
        modules += ["timm"] * (topology.data.name not in ROW_KINDS)
    return modules + ["torchvision"] * (topology.model.name in TORCHVISION_MODELS)


def _enter(*arguments: Any) -> None:
    # Imported here so that the launcher itself never loads torch.
    from dasgd_node.launch.child import run_child

    sys.exit(run_child(*arguments))


class _Brood:
    """The nodes' processes. A node's error ends the run; a node that is killed is a lost device."""

    def __init__(self, topology: Topology) -> None:
        self.errors: dict[str, DasgdError] = {}
        self._topology, self._finished = topology, False
        self._context: Any = multiprocessing.get_context(
            "forkserver" if sys.platform == "linux" else "spawn"
        )
        self._context.set_forkserver_preload(_shared_imports(topology))
        self._leave_all = self._context.RawValue("b", 0)
        self._running: dict[Any, tuple[str, Any]] = {}
        self._statuses = {
            peer: pb.StatusReply(peer=peer, state="starting") for peer in topology.ids
        }

    def start(self, out: Path, start_from: Path | None) -> None:
        self._out = out
        for peer in self._topology.ids:
            ours, theirs = self._context.Pipe(duplex=False)
            arguments = self._topology, peer, out, start_from, theirs, self._leave_all
            process = self._context.Process(target=_enter, args=arguments, name=peer)
            process.start()
            theirs.close()
            self._running[ours] = peer, process

    def tend(self, leaving: threading.Event, watch: Watch) -> None:
        deadline, shown = float("inf"), 0.0
        while self._running and (now := time.monotonic()) < deadline:
            if (leaving.is_set() or self.errors) and not self._leave_all.value:
                self._leave_all.value, deadline = True, now + LEAVE_SECONDS
            if self._finished and not self._some_train_alone():
                deadline = min(deadline, now + self._topology.network.linger + STRAGGLER_SECONDS)
            # A node's own workers may hold its pipe open, so its exit is watched as well.
            wait([*self._running, *(p.sentinel for _, p in self._running.values())], WATCH_SECONDS)
            for pipe, (peer, process) in list(self._running.items()):
                ended = process.exitcode is not None
                self._drain(peer, pipe)
                if ended:
                    del self._running[pipe]
                    self._ended(peer, process.exitcode)
            if now > shown + WATCH_SECONDS or not self._running:
                watch(list(self._statuses.values()))
                shown = now
        for peer, _ in self._running.values():
            self.errors[peer] = Interrupted(f"{peer} did not leave in time, and was killed")
        if self._finished:
            # The run has its model, so a node that missed the end is only a lost device.
            for peer, error in list(self.errors.items()):
                if isinstance(error, Interrupted | NetworkError):
                    log.warning("%s", self.errors.pop(peer), extra={"peer": peer})

    def kill(self) -> None:
        for _, process in self._running.values():
            process.kill()
            process.join()

    def _some_train_alone(self) -> bool:
        """A node that has saved the model is no straggler."""
        saved = ((self._out / peer / MODEL).exists() for peer, _ in self._running.values())
        return bool(self._topology.training.train_alone) and any(saved)

    def _drain(self, peer: str, pipe: Any) -> None:
        while pipe.poll():
            try:
                kind, content = pipe.recv()
            except (EOFError, OSError):
                return
            if kind == "status":
                self._statuses[peer] = pb.StatusReply.FromString(content)
            elif kind == "log":
                log.log(*content, extra={"peer": peer})
            elif self._leave_all.value or not isinstance(content, Interrupted):
                self.errors[peer] = content

    def _ended(self, peer: str, code: int) -> None:
        self._finished |= code == 0
        if code == 0 or peer in self.errors:
            return
        self._statuses[peer].state = "lost"
        left = sum(self._statuses[site].state != "lost" for site in self._topology.sites)
        begun = any(status.iteration for status in self._statuses.values())
        if self._leave_all.value:
            self.errors[peer] = Interrupted("interrupted; the same command resumes")
        elif 0 < code != Interrupted.exit_code:
            self.errors[peer] = DasgdError(f"its process failed with exit code {code}")
        elif not begun or left < self._topology.quorum:
            self.errors[peer] = NetworkError(
                "its process was killed, and too few are left; the same command resumes"
            )
        else:
            log.warning("its process was killed; the others go on", extra={"peer": peer})
