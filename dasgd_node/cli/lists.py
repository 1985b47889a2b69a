"""Lists on the command line, separated by commas or spaces as people type them."""

import re
from collections.abc import Sequence
from typing import Any

from dasgd_node.errors import InputError

# Keys whose values may hold spaces. Within one quoted argument only commas separate these.
_FREE_TEXT = {"path", "test", "target", "weights", "categorical", "ignore", "missing"}
_KEY = re.compile(r"\s*([\w.\[\]-]+)\s*=(.*)", re.DOTALL)


def items(arguments: Sequence[str], spaces: bool = True) -> list[str]:
    """Each item once, in the order typed. Brackets hold an item together."""
    item = r"\[[^\]]*\]|[^,\s]+" if spaces else r"\[[^\]]*\]|[^,\s][^,]*"
    found = (text.strip() for argument in arguments for text in re.findall(item, argument))
    return list(dict.fromkeys(found))


def whole_numbers(option: str, arguments: Sequence[str]) -> list[int]:
    for text in (typed := items(arguments)):
        if not re.fullmatch(r"[0-9]{1,18}", text):
            raise InputError(f"{option}: '{text}' is not a whole number of 0 or more")
    return list(map(int, typed))


def keys_and_values(option: str, arguments: Sequence[str]) -> list[tuple[str, list[Any]]]:
    """`a=1,2 b=3 4` is two keys with two values each. Values stay text for the schema to type."""
    arguments = list(arguments)
    if arguments[1:] and "=" not in arguments[0]:
        # `a = 1,2` and `a 1 2` say the same.
        arguments[:2] = [f"{arguments[0]}={arguments[1].removeprefix('=')}"]
    groups: list[tuple[str, list[str]]] = []
    for argument in (part for whole in arguments for part in _cut_at_keys(whole)):
        if start := _KEY.fullmatch(argument):
            groups.append((start[1], [start[2]]))
        elif groups:
            groups[-1][1].append(argument)
        else:
            raise InputError(f"{option}: '{argument}' is not KEY=VALUES, as in algorithm.r=0.5,0.9")
    pairs = []
    for key, typed in groups:
        spaces = not _is_free_text(key)
        if not (values := [_value(text, spaces) for text in items(typed, spaces)]):
            raise InputError(f"{option}: {key} has no values; write them as in {key}=1,2")
        pairs.append((key, values))
    return pairs


def _is_free_text(key: str) -> bool:
    return key.strip().lower().split(".")[-1] in _FREE_TEXT


def _cut_at_keys(argument: str) -> list[str]:
    if _is_free_text(argument.partition("=")[0]):
        return [argument]
    return re.split(r"(?<=[^,\s])[,\s]+(?=[A-Za-z][\w.\[\]-]*\s*=)", argument)


def _value(text: str, spaces: bool) -> Any:
    if text.startswith("[") and text.endswith("]"):
        return items([text[1:-1]], spaces)
    return None if text.lower() == "null" else text
