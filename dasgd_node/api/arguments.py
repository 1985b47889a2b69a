"""From a call's arguments to a topology and the objects that go with it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel
from torch import nn

from dasgd_node.data.catalogue import read_source
from dasgd_node.data.datasets import given_source
from dasgd_node.data.seeds import seed_everything
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.weights import copied
from dasgd_node.objective.task import Given
from dasgd_node.topology.data import DataName
from dasgd_node.topology.fields import suggestion
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.reading import load_topology, parse_topology
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import Network, Training

Section = Mapping[str, Any]
ModelLike = nn.Module | str | Section
TopologyLike = str | os.PathLike[str] | Section
# A call's keywords: the topology's sections, the keys of `_SPREAD`, and `_BESIDE`.
Settings = Mapping[str, Any]

# The sections whose keys are keywords of their own, as in `epochs=3`.
_SPREAD: dict[str, type[BaseModel]] = {"training": Training, "network": Network}
# These may be functions, which reach a peer beside the topology and not in it.
_FUNCTIONS = ("loss", "metric", "step")
# The keys of `data` that say what is learnt from a file or a DataFrame.
_DATA_KEYS = ("target", "event", "time", "task")
# These are no keys of the topology's top level.
_BESIDE = (*_DATA_KEYS, "start_from")


def is_section(data: Any) -> bool:
    """Whether `data` is a `data` section, or a name or path that stands for one."""
    return isinstance(data, str | os.PathLike | Mapping)


def frames_in(data: Any, settings: Settings) -> tuple[Any, Any] | None:
    """The DataFrames to train and to test on. Two with other columns may be (inputs, targets)."""

    def is_frame(part: Any) -> bool:
        return hasattr(part, "columns") and hasattr(part, "shape")

    if is_frame(data):
        return data, None
    if not (isinstance(data, tuple) and len(data) == 2 and all(map(is_frame, data))):
        return None
    return data if "target" in settings or list(data[0].columns) == list(data[1].columns) else None


def build_topology(
    base: TopologyLike | None,
    model: ModelLike | None,
    common: Any,
    own: Mapping[str | int, Any],
    settings: Settings,
) -> Topology:
    """`common` is a `data` section for all peers. `own` has single peers' data, by id or place."""
    document, folder = _document(base)
    _apply(document, settings)
    if "peers" not in document and not (own and all(isinstance(key, int) for key in own)):
        raise InputError("give `topology`, the path of a topology file, or `peers`")
    peers = document.get("peers") or [f"n{place}" for place in own]
    document["peers"] = [
        dict(peer) if isinstance(peer, Mapping) else {"id": peer} for peer in peers
    ]
    if "edges" not in document:
        document.setdefault("graph", "ring")
    if isinstance(model, str | Mapping):
        document["model"] = _plain(model)
    elif isinstance(model, nn.Module):
        document.setdefault("model", GIVEN)
    elif model is not None:
        raise InputError(f"the model must be an nn.Module or a name, not {type(model).__name__}")
    if common is not None:
        document["data"] = _data_section(common, settings)
    elif any(data is not None for data in own.values()):
        document.setdefault("data", GIVEN)
    elif keys := _data_keys(settings):
        _update(document, "data", keys)
    for place, peer in enumerate(document["peers"]):
        if is_section(data := own.get(place, own.get(str(peer.get("id"))))):
            peer["data"] = _data_section(data, settings)
        elif frames_in(data, settings):
            # Peers that are handed one DataFrame split it, as they would one path.
            first = next(key for key, other in own.items() if other is data)
            name = f"the DataFrame datasets[{first}]" if isinstance(first, int) else "the DataFrame"
            section = _data_section({"name": "csv", "path": name}, settings)
            peer["data"] = {**(peer.get("data") or {}), **section}
    return parse_topology(document, folder)


def given_to(
    peer_id: str, topology: Topology, model: ModelLike | None, data: Any, settings: Settings
) -> Given:
    """One peer's objects. Training changes a model, so each peer gets a copy."""
    source = None
    if frames := frames_in(data, settings):
        source = read_source(topology, peer_id, frames)
    elif data is not None and not is_section(data):
        spec = topology.data_of(topology.peer(peer_id))
        seed_everything(topology.training.seed)
        source = given_source(data, spec.workers, spec.limit)
    functions = {key: settings[key] for key in _FUNCTIONS if _is_code(settings.get(key))}
    with blaming("the model cannot be copied"):
        own = copied(model) if isinstance(model, nn.Module) else None
    start = settings.get("start_from")
    return Given(own, source, **functions, start_from=start and Path(start).expanduser())


def _is_code(value: Any) -> bool:
    """Whether it is a function, or a dict with one."""
    return callable(value) or (isinstance(value, Mapping) and any(map(callable, value.values())))


def _document(base: TopologyLike | None) -> tuple[dict[str, Any], Path]:
    if base is None or isinstance(base, Mapping):
        return _plain(base or {}), Path.cwd()
    loaded = load_topology(Path(base))
    return loaded.model_dump(mode="json", exclude_unset=True), loaded.folder


def _apply(document: dict[str, Any], settings: Settings) -> None:
    """Whole sections go first, so that single keys override them in any order."""
    homes = {key: name for name, section in _SPREAD.items() for key in section.model_fields}
    known = [*Topology.model_fields, *homes, *_BESIDE]
    for key, value in sorted(settings.items(), key=lambda pair: pair[0] in homes):
        if key not in known:
            raise InputError(f"unknown setting '{key}'; {suggestion(key, known)}")
        if value is None or key in _BESIDE or (key in _FUNCTIONS and _is_code(value)):
            continue
        if key in homes:
            _update(document, homes[key], {key: value})
        elif key in _SPREAD:
            _update(document, key, value)
        elif key == "data":
            if not is_section(value):
                raise InputError("`data` must be a `data` section; give the samples as `datasets`")
            document[key] = _data_section(value, settings)
        elif key == "peers" and isinstance(value, Mapping):
            document[key] = [{"id": peer, "address": address} for peer, address in value.items()]
        else:
            if key in ("graph", "edges"):
                document.pop("graph", None)
                document.pop("edges", None)
            document[key] = _plain(value)


def _update(document: dict[str, Any], section: str, keys: Any) -> None:
    """The section's other keys stay."""
    before = document.get(section) or {}
    if not (isinstance(before, Mapping) and isinstance(keys, Mapping)):
        raise InputError(f"`{section}` must be a dict of keys and their values")
    document[section] = {**before, **_plain(keys)}


def _data_section(entry: Any, settings: Settings) -> dict[str, Any]:
    if isinstance(entry, str) and entry in get_args(DataName):
        entry = {"name": entry}
    elif not isinstance(entry, Mapping):
        path = Path(entry).expanduser()
        if not path.exists():
            raise InputError(f"'{entry}' is neither a file, a folder nor a public data set")
        kind = (
            "image-folder" if path.is_dir() else "npz" if path.suffix.lower() == ".npz" else "csv"
        )
        entry = {"name": kind, "path": path}
    return {**_plain(entry), **_data_keys(settings)}


def _data_keys(settings: Settings) -> dict[str, Any]:
    return {key: _plain(settings[key]) for key in _DATA_KEYS if settings.get(key) is not None}


def _plain(value: Any) -> Any:
    """A copy in which paths are text."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(Path(value).expanduser().absolute()) if isinstance(value, os.PathLike) else value
