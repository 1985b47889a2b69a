"""Dotted keys, such as algorithm.beta or peers.0.device, set on a topology."""

import copy
import re
from collections.abc import Mapping
from typing import Any, get_args, get_origin

from dasgd_node.errors import InputError
from dasgd_node.topology.fields import Section
from dasgd_node.topology.schema import Topology

METHOD, SEED = "algorithm.name", "training.seed"
# The topology's keys that hold one section, and not a list of them.
_SECTIONS: dict[str, type[Section]] = {
    name: kind
    for name, field in Topology.model_fields.items()
    if get_origin(field.annotation) is not list
    for kind in get_args(field.annotation) or [field.annotation]
    if isinstance(kind, type) and issubclass(kind, Section)
}
# Of each pair a topology has only one, so setting either takes the other's place.
_RIVALS = (("graph", "edges"), ("name", "factory"))


def full_key(typed: str, value: Any) -> str:
    """`Peers[0].Device` is peers.0.device, `beta` is algorithm.beta, and `model` is model.name."""
    key = ".".join(re.findall(r"[^\s.\[\]]+", typed.lower().replace("-", "_")))
    homes = [name for name, section in _SECTIONS.items() if key in section.model_fields]
    if key in ("seed", SEED):
        raise InputError(f"{SEED} is set by the comparison's seeds; give the values there")
    if not key or len(homes) > 1:
        mend = " or ".join(f"{home}.{key}" for home in homes) or "one like algorithm.beta"
        raise InputError(f"'{typed}' does not name one key; write {mend}")
    if key in _SECTIONS and "name" in _SECTIONS[key].model_fields and not isinstance(value, dict):
        return f"{key}.name"
    return f"{homes[0]}.{key}" if homes else key


def overridden(topology: Topology, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The topology as plain data, with the full keys of `settings` set. None unsets a key."""
    document = topology.model_dump(mode="json", exclude_unset=True)
    for key, value in settings.items():
        _set(document, key.split("."), value, key)
    return document


def flattened(value: Any, key: str = "") -> dict[str, Any]:
    """Plain data by dotted key. A list of words or numbers stays one value."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {key: value}
    flat: dict[str, Any] = {}
    for name, inner in value.items():
        flat |= flattened(inner, f"{key}.{name}".removeprefix("."))
    return flat


def _set(holder: Any, path: list[str], value: Any, key: str) -> None:
    step, rest = path[0], path[1:]
    place: int | str = step
    if isinstance(holder, list):
        if step not in map(str, range(len(holder))):
            raise InputError(f"{key}: '{step}' must be a position from 0 to {len(holder) - 1}")
        place = int(step)
    elif not isinstance(holder, dict):
        raise InputError(f"{key}: '{step}' follows a key that holds a single value")
    elif value is not None:
        for pair in _RIVALS:
            if step in pair:
                holder.pop(pair[1 - pair.index(step)], None)
        if rest and holder.get(step) is None:
            holder[step] = {}
    elif step not in holder:
        return
    if rest:
        _set(holder[place], rest, value, key)
    else:
        holder[place] = copy.deepcopy(value)
