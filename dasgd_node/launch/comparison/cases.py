"""What is compared: cases, each a topology with dotted keys such as algorithm.beta changed."""

import copy
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args, get_origin

from dasgd_node.errors import InputError
from dasgd_node.launch.comparison.listing import MAX_RUNS
from dasgd_node.topology.fields import Section
from dasgd_node.topology.methods import METHODS, method_name
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import Algorithm

# Keys that bear on no result. The file may change them between one call and the next.
_INCIDENTAL = re.compile(
    r"training\.seed|network\.(\w+_timeout|linger|checkpoint_every|certs)"
    r"|peers\.\d+\.(address|bind)"
)
METHOD, SEED, EPSILON = "algorithm.name", "training.seed", "privacy.epsilon"
# The topology's keys that hold one section, and not a list of them.
_SECTIONS: dict[str, type[Section]] = {
    name: kind
    for name, field in Topology.model_fields.items()
    if get_origin(field.annotation) is not list
    for kind in get_args(field.annotation) or [field.annotation]
    if not get_origin(kind) and isinstance(kind, type) and issubclass(kind, Section)
}
# Of each pair a topology has only one, so setting either takes the other's place.
_RIVALS = (("graph", "edges"), ("name", "factory"))


@dataclass(frozen=True)
class Case:
    """`settings` holds dotted keys and the values that replace the topology's."""

    label: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class Variant:
    """A case that has been validated. Its keys are spelt in full, and its values are typed."""

    label: str
    settings: dict[str, Any]
    topology: Topology
    # The file's keys that the case's method does not use.
    dropped: list[str]

    def seeded(self, seed: int) -> Topology:
        document = _overridden(self.topology, {SEED: seed})
        return parse_topology(document, self.topology.folder, "seeds")

    def identity(self, defaults: bool = True) -> dict[str, str]:
        """Every setting that bears on the result, as text."""
        dump = self.topology.model_dump(
            mode="json", exclude_none=True, exclude_defaults=not defaults
        )
        if not self.topology.budget:
            # `trusted` trains as a file without the key does.
            dump.pop("privacy", None)
        return {
            key: json.dumps(value, ensure_ascii=False)
            for key, value in _flattened(dump).items()
            if key in self.settings or not _INCIDENTAL.fullmatch(key)
        }


def validated(topology: Topology, case: Case) -> Variant:
    """Raises an InputError that names the case and the key."""
    name = f"case '{case.label}'"
    try:
        settings = _with_full_keys(list(case.settings.items()))
        method = _method(settings.get(METHOD, topology.algorithm.name))
        given = (f"algorithm.{key}" for key in sorted(topology.algorithm.model_fields_set))
        dropped = [key for key in given if _unused(method, key)]
        document = _overridden(topology, dict.fromkeys(dropped) | settings)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    changed = parse_topology(document, topology.folder, name)
    if not (changed.settles or changed.training.epochs or changed.training.iterations):
        raise InputError(
            f"{name}: `{changed.algorithm.name}` would never stop, since it does not settle "
            "here; set training.epochs or training.iterations"
        )
    typed = _flattened(changed.model_dump(mode="json"))
    settings = {key: typed.get(key, value) for key, value in settings.items()}
    return Variant(case.label, settings, changed, dropped)


def grid(topology: Topology, axes: Sequence[tuple[str, Sequence[Any]]]) -> list[Case]:
    """Every combination of the keys' values. A method is not repeated for a key it does not use."""
    values = _with_full_keys(axes)
    refuse_too_many(math.prod(map(len, values.values())))
    if METHOD in values:
        values[METHOD] = list(map(_method, values[METHOD]))
    methods = values.get(METHOD, [topology.algorithm.name])
    for key in values:
        if all(_unused(method, key) for method in methods):
            raise InputError(f"{key} is not used by {' or '.join(methods)}, so it cannot be varied")
    names = [key.removesuffix(".name").split(".")[-1] for key in values]
    short = {
        k: name if names.count(name) == 1 else k for k, name in zip(values, names, strict=True)
    }
    cases: dict[str, Case] = {}
    for combination in itertools.product(*values.values()):
        chosen = dict(zip(values, combination, strict=True))
        method = chosen.get(METHOD, topology.algorithm.name)
        settings = {key: value for key, value in chosen.items() if not _unused(method, key)}
        parts = [
            value if key == METHOD else f"{short[key]}={_plain(value)}"
            for key, value in settings.items()
        ]
        case = Case(", ".join(parts) or method, settings)
        cases.setdefault(json.dumps(validated(topology, case).identity()), case)
    return list(cases.values())


def refuse_too_many(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(
            f"that makes {runs:,} runs or more, and a comparison may have {MAX_RUNS:,}; "
            "give fewer values or seeds"
        )


def _with_full_keys(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    settings = {}
    for typed, value in pairs:
        if (key := _full_key(typed, value)) in settings:
            raise InputError(f"{key} is given twice; give all of its values in one place")
        settings[key] = value
    return settings


def _method(typed: Any) -> str:
    try:
        return method_name(_plain(typed))
    except ValueError as error:
        raise InputError(f"{METHOD}: {error}") from None


def _unused(method: str, key: str) -> bool:
    """Whether the key belongs to other methods only. Unknown keys are left to the schema."""
    section, _, name = key.partition(".")
    known = section == "algorithm" and name in Algorithm.model_fields
    return known and not METHODS[method].reads(name)


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_plain, value))}]"
    return "null" if value is None else str(value)


def _full_key(typed: str, value: Any) -> str:
    """`Peers[0].Device` is peers.0.device, `beta` is algorithm.beta, and `model` is model.name."""
    key = ".".join(re.findall(r"[^\s.\[\]]+", typed.lower().replace("-", "_")))
    homes = [name for name, section in _SECTIONS.items() if key in section.model_fields]
    if key in ("seed", SEED):
        raise InputError(f"{SEED} is set by the comparison's seeds; give the values there")
    if not key or len(homes) > 1:
        # What is most often varied is offered first.
        homes.sort(key=lambda home: (home != "algorithm", home == "graph"))
        mend = " or ".join(f"{home}.{key}" for home in homes) or "one like algorithm.beta"
        raise InputError(f"'{typed}' does not name one key; write {mend}")
    if key in _SECTIONS and "name" in _SECTIONS[key].model_fields and not isinstance(value, dict):
        return f"{key}.name"
    return f"{homes[0]}.{key}" if homes else key


def _overridden(topology: Topology, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The topology as plain data, with the full keys of `settings` set. None unsets a key."""
    document = topology.model_dump(mode="json", exclude_unset=True)
    if document.get("privacy") == "trusted" and any(k.startswith("privacy.") for k in settings):
        del document["privacy"]
    for key, value in settings.items():
        _set(document, key.split("."), value, key)
    if EPSILON in settings and settings[EPSILON] is None:
        document["privacy"] = "trusted"
    return document


def _flattened(value: Any, key: str = "") -> dict[str, Any]:
    """Plain data by dotted key. A list of words or numbers stays one value."""
    if isinstance(value, list) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return {key: value}
    flat: dict[str, Any] = {}
    for name, inner in value.items():
        flat |= _flattened(inner, f"{key}.{name}".removeprefix("."))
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
