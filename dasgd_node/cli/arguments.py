"""Arguments that commands share, and the reading of what people type for them.

Lists may be separated by commas or spaces. Errors say what was expected.
"""

import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from dasgd_node.errors import InputError

Number = TypeVar("Number", int, float)
# Keys whose values may hold spaces. Within one quoted argument only commas separate these.
_FREE_TEXT = {"path", "test", "target", "weights", "categorical", "ignore", "missing"}
_KEY = re.compile(r"\s*([\w.\[\]-]+)\s*=(.*)", re.DOTALL)


def add_topology(parser: ArgumentParser) -> None:
    parser.add_argument("topology", type=Path, metavar="TOPOLOGY", help="the topology file")


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help="where each peer's folder goes; an unfinished run there is resumed",
    )


def add_from(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="start_from",
        type=Path,
        metavar="DIR",
        help="start from the model of this finished run; one device is enough to hold it",
    )


def between(kind: type[Number], least: Number, most: Number) -> Callable[[str], Number]:
    def parse(typed: str) -> Number:
        try:
            if least <= (value := kind(typed)) <= most:
                return value
        except ValueError:
            pass
        whole = "whole " if kind is int else ""
        raise ArgumentTypeError(f"'{typed}' is not a {whole}number from {least:g} to {most:g}")

    return parse


def local_address(typed: str) -> str:
    """`host:port`, or a port alone for loopback."""
    from dasgd_node.topology.peers import split_address

    address = f"127.0.0.1:{typed}" if typed.isdigit() else typed
    try:
        split_address(address)
    except ValueError:
        raise ArgumentTypeError(f"'{typed}' is not a port, or host:port") from None
    return address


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
