"""What is compared: cases, each a topology with some keys changed."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dasgd_node.errors import InputError
from dasgd_node.launch.comparison.listing import MAX_RUNS
from dasgd_node.launch.comparison.overrides import METHOD, SEED, flattened, full_key, overridden
from dasgd_node.topology.methods import METHODS, method_name
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import Algorithm

# Keys that bear on no result. The file may change them between one call and the next.
_INCIDENTAL = re.compile(
    r"training\.seed|network\.(\w+_timeout|linger|checkpoint_every|certs)"
    r"|peers\.\d+\.(address|bind)"
)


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
        document = overridden(self.topology, {SEED: seed})
        return parse_topology(document, self.topology.folder, "seeds")

    def identity(self, defaults: bool = True) -> dict[str, str]:
        """Every setting that bears on the result, as text."""
        dump = self.topology.model_dump(
            mode="json", exclude_none=True, exclude_defaults=not defaults
        )
        return {
            key: json.dumps(value, ensure_ascii=False)
            for key, value in flattened(dump).items()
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
        document = overridden(topology, dict.fromkeys(dropped) | settings)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    changed = parse_topology(document, topology.folder, name)
    if not (changed.settles or changed.training.epochs or changed.training.iterations):
        raise InputError(
            f"{name}: `{changed.algorithm.name}` would never stop, since it does not settle "
            "here; set training.epochs or training.iterations"
        )
    typed = flattened(changed.model_dump(mode="json"))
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
        if (key := full_key(typed, value)) in settings:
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
