"""Which of the user's files go to which device."""

import ast
import hashlib
import os
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from dasgd_node.deploy.bundles.bundle import RUNS, TASK
from dasgd_node.errors import InputError, blaming
from dasgd_node.topology.data import FILE_KINDS, Data
from dasgd_node.topology.peers import Peer
from dasgd_node.topology.schema import Topology

DATA_PATHS = ("path", "test")
DOWNLOADED = ("mnist", "fashion-mnist", "cifar10", "cifar100")
# A folder with this file in it holds bundles, and so other devices' keys and data.
MARKER = ".dasgd-bundles"
_CLUTTER = ("__pycache__", ".git", ".venv")
_LARGEST_KEY_FILE = 64 * 1024


@dataclass
class Packed:
    """What packing one device's task came to."""

    on_device: list[PurePosixPath] = field(default_factory=list)
    holds_data: bool = False
    notes: list[str] = field(default_factory=list)


class Contents:
    """Private data goes to a device only if that peer alone names it, or `include` asks."""

    def __init__(self, topology: Topology, include: Sequence[str]) -> None:
        self._topology, self._include = topology, include
        self._certs = _real(topology.resolve(topology.network.certs))
        self._owners: dict[Path, set[str]] = defaultdict(set)
        for peer in map(topology.peer, topology.sites):
            private = self._data_paths(peer) if _is_private(topology.data_of(peer)) else []
            for typed in [*private, *(self._included(peer, own=True))]:
                self._owners[_real(topology.resolve(typed))].add(peer.id)

    def pack(self, peer: Peer, task: Path, document: dict[str, Any]) -> Packed:
        """Fill `task`, and point the paths in `document`, its topology, at what is there."""
        topology, packed = self._topology, Packed()
        task.mkdir()
        if peer.is_relay:
            return packed
        data = topology.data_of(peer)
        for file in sorted(self._modules(peer, packed)):
            self._copy(file, task / file.relative_to(topology.folder), peer)
        for typed in (*self._included(peer, own=True), *self._included(peer, own=False)):
            self._pack_included(typed, peer, task)
            packed.holds_data = True
        paths, weights = self._data_paths(peer), topology.model.weights
        sites = (entry for entry in document["peers"] if entry.get("data") != "none")
        for section in (document["data"], *(entry.get("data", {}) for entry in sites)):
            section |= {key: _place(section[key]) for key in DATA_PATHS if key in section}
        if data.name in DOWNLOADED and not _present(topology, paths[0]):
            entry = document["peers"][topology.ids.index(peer.id)]
            entry.setdefault("data", {})["path"] = f"../{RUNS}/.data/{data.name}"
            packed.notes.append(f"{data.name} is downloaded at the first start")
            paths = []
        if weights:
            document["model"]["weights"] = _place(weights)
        for typed in [*paths, *filter(None, [weights])]:
            self._pack_named(typed, peer, task, packed)
        if topology.model.from_hub:
            self._pack_pretrained(peer, task, document, packed)
        if data.factory and not self._include:
            packed.notes.append(f"if {data.factory} reads files, add them with --include")
        return packed

    def _pack_pretrained(
        self, peer: Peer, task: Path, document: dict[str, Any], packed: Packed
    ) -> None:
        model, name = self._topology.model, str(self._topology.model.name)
        packed.notes.append(f"{name} needs dasgd-node[huggingface] on the device or in its image")
        if model.local_folder(self._topology.folder):
            document["model"]["name"] = os.path.join(".", _place(name))
            self._pack_named(name, peer, task, packed)
        else:
            packed.notes.append(f"{name} is downloaded from Hugging Face at the first start")

    def _data_paths(self, peer: Peer) -> list[str]:
        data = self._topology.data_of(peer)
        if not _is_private(data):
            return [] if data.name == "digits" else [data.path or f"data/{data.name}"]
        return [typed for key in DATA_PATHS if (typed := getattr(data, key))]

    def _included(self, peer: Peer, own: bool) -> list[str]:
        """What `include` names for this peer alone, or else for all."""
        index = str(self._topology.seat(peer.id)[0])
        named = {t: t.replace("{id}", peer.id).replace("{index}", index) for t in self._include}
        return [filled for typed, filled in named.items() if (filled != typed) == own]

    def _modules(self, peer: Peer, packed: Packed) -> set[Path]:
        topology, training = self._topology, self._topology.training
        named = topology.model.factory, topology.data_of(peer).factory, *training.functions
        files: set[Path] = set()
        for module in {_module_of(r) for r in named if r and ":" in r}:
            files |= (found := _local_modules([module], topology.folder))
            if not found:
                packed.notes.append(
                    f"{module} is not beside the topology; install it on the device"
                )
        return files

    def _pack_included(self, typed: str, peer: Peer, task: Path) -> None:
        source = self._topology.resolve(typed)
        if _place(typed) != os.path.normpath(typed) or os.path.isabs(typed):
            raise InputError(f"--include {typed}: give a path inside {self._topology.folder}")
        if not source.exists():
            raise InputError(f"--include {typed}: {source} does not exist")
        if why := self._withheld(source, peer, shared=True):
            raise InputError(f"--include {typed}: it {why}, so {peer.id} must not have it")
        self._copy(source, task / typed, peer, shared=True)

    def _pack_named(self, typed: str, peer: Peer, task: Path, packed: Packed) -> None:
        source, place = self._topology.resolve(typed), _place(typed)
        if os.path.isabs(place):
            packed.on_device.append(PurePosixPath(place))
            packed.notes.append(f"{place} is not copied; it must be on the device")
            return
        packed.holds_data = True
        why = self._withheld(source, peer) if source.exists() else "is not on this machine"
        if not why:
            self._copy(source, task / place, peer)
        elif not (task / place).exists():
            packed.notes.append(f"{typed} {why}; put each device's own at {TASK}/{place}")

    def _withheld(self, source: Path, peer: Peer, shared: bool = False) -> str | None:
        """Completes "it ...". `shared` lets through data that this peer names with others."""
        real = _real(source)
        if real == self._certs or (real.is_file() and _holds_a_key(real)):
            return "holds private keys"
        if any((folder / MARKER).exists() for folder in (real, *real.parents)):
            return "holds bundles"
        owners = next((self._owners[p] for p in (real, *real.parents) if p in self._owners), None)
        if owners and peer.id not in owners:
            return f"is the data of {min(owners)}"
        if owners and len(owners) > 1 and not shared:
            return "is named by several peers, so it is left out unless you --include it"
        return None

    def _copy(self, source: Path, target: Path, peer: Peer, shared: bool = False) -> None:
        """Links are followed, and what they lead to is judged like anything else."""
        pending: list[tuple[Path, Path, tuple[Path, ...]]] = [(source, target, ())]
        while pending:
            source, target, above = pending.pop()
            try:
                if not source.is_dir():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(source, target)
                elif (real := _real(source)) not in above:
                    pending += [
                        (inner, target / inner.name, (*above, real))
                        for inner in source.iterdir()
                        if inner.name not in _CLUTTER and not self._withheld(inner, peer, shared)
                    ]
            except OSError as error:
                raise InputError(f"cannot copy {source}: {error.strerror or error}") from None


def _real(path: Path) -> Path:
    """Unlike `Path.resolve`, this leaves a loop of links for the copy to report."""
    return Path(os.path.realpath(path))


def _place(typed: str) -> str:
    """Where a path of the topology is in a bundle. An absolute one is the device's own."""
    if typed.startswith("~"):
        raise InputError(f"a service has another home folder than you; write {typed} in full")
    tidy = Path(os.path.normpath(typed))
    if tidy.parts[:1] != ("..",):
        return str(tidy)
    digest = hashlib.sha256(os.fsencode(tidy)).hexdigest()[:6]
    return f"outside/{digest}-{tidy.name}"


def _is_private(data: Data) -> bool:
    return data.name is None or data.name in FILE_KINDS


def _present(topology: Topology, typed: str) -> bool:
    return os.path.isabs(typed) or topology.resolve(typed).exists()


def _holds_a_key(file: Path) -> bool:
    return file.stat().st_size < _LARGEST_KEY_FILE and b"PRIVATE KEY-----" in file.read_bytes()


def _module_of(reference: str) -> str:
    """The module in `module:function`."""
    return reference.partition(":")[0].removesuffix(".py")


def _local_modules(names: Iterable[str], folder: Path) -> set[Path]:
    """The files in `folder` that importing `names` loads, with those that they import in turn.

    They are found by reading them, and never by running them.
    """
    found: set[Path] = set()
    pending = list(names)
    while pending:
        parts = [part for part in pending.pop().split(".") if part]
        for depth in range(1, len(parts) + 1):
            stem = folder.joinpath(*parts[:depth])
            for file in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")):
                if file not in found and file.is_file() and file.is_relative_to(folder):
                    found.add(file)
                    pending += _imports(file, file.parent.relative_to(folder).parts)
    return found


def _imports(file: Path, package: tuple[str, ...]) -> Iterator[str]:
    with blaming(f"cannot read {file}"):
        tree = ast.parse(file.read_bytes(), file.name)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join([*above, node.module or "", item.name]) for item in node.names)
