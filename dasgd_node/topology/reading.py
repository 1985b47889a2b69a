"""Reading a topology file, with errors that name the field and the mend."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

from dasgd_node.errors import InputError
from dasgd_node.topology.fields import suggestion
from dasgd_node.topology.schema import Topology

MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_VALUES = 200_000
_NO_BREAK_SPACES = re.compile(rb"(?<![^\s:,-])(\xc2\xa0)+")


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type, so `id: no` and `id: 010` mean themselves."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith(("null", "merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_document(self, node: yaml.Node) -> Any:
        pending, seen = [(node, 0)], 0
        while pending:
            inner, depth = pending.pop()
            seen += 1
            if depth > MAX_DEPTH or seen > MAX_VALUES:
                raise RecursionError
            if isinstance(inner, yaml.MappingNode):
                _refuse_repeated_keys(inner)
                pending += [(part, depth + 1) for pair in inner.value for part in pair]
            elif isinstance(inner, yaml.SequenceNode):
                pending += [(item, depth + 1) for item in inner.value]
        return super().construct_document(node)


def _refuse_repeated_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode):
            if key.value in seen:
                problem = f"'{key.value}' is given twice; keep one"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)


def load_topology(path: str | Path) -> Topology:
    """Read and validate a topology file."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is larger than the 1 MiB that a topology file may be")
        # Text that is copied from a web page has no-break spaces where YAML needs plain ones.
        content = _NO_BREAK_SPACES.sub(lambda found: b" " * (len(found[0]) // 2), content)
        document = yaml.load(content, _Loader)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except RecursionError:
        raise InputError(
            f"{path} nests deeper than {MAX_DEPTH} levels or holds over {MAX_VALUES:,} values"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise InputError(f"{path}, {_syntax(error, content)}") from None
    except yaml.YAMLError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not isinstance(document, dict):
        raise InputError(f"{path} must hold the keys peers, graph (or edges), model and data")
    return parse_topology(document, path.absolute().parent, str(path))


def parse_topology(document: Mapping[str, Any], folder: Path, name: str = "topology") -> Topology:
    """Validate a topology given as plain data, whose paths resolve from `folder`."""
    try:
        return Topology.model_validate(dict(document), context={"folder": folder})
    except ValidationError as error:
        problems = [_problem(detail) for detail in error.errors()[:10]]
        raise InputError(f"{name}: " + "\n  ".join(problems)) from None


def _syntax(error: yaml.MarkedYAMLError, content: bytes) -> str:
    line = error.problem_mark.line + 1 if error.problem_mark else 1
    if "'\\t'" in str(error.problem):
        return f"line {line}: YAML allows no tabs here; use spaces"
    first = next((text for text in content.splitlines() if re.match(rb"\s*[^#\s]", text)), b":")
    if b":" not in first and not first.startswith(b"---"):
        return f"line {line}: the text above is not `key: value`; start a title with #"
    return f"line {line}: {error.problem}"


def _problem(detail: Mapping[str, Any]) -> str:
    field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in detail["loc"])
    given = detail["input"]
    match detail["type"]:
        case "value_error":
            reason = str(detail["ctx"]["error"])
        case "missing":
            reason = "is missing; add it"
        case "literal_error":
            known = re.findall(r"'([^']+)'", detail["ctx"]["expected"])
            reason = f"unknown value '{given}'; {suggestion(str(given), known)}"
        case "model_type":
            reason = "should be a mapping of `key: value`"
        case _:
            reason = detail["msg"].removeprefix("Input ")
            if isinstance(given, str | int | float):
                reason += f", not '{given}'"
            if re.fullmatch(r"\d+,\d+", str(given)):
                reason += "; write numbers without commas, as in 0.3 or 1000"
    return f"{field[1:]}: {reason}" if field else reason
