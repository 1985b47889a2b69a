"""Argument types whose errors say what was expected."""

from argparse import ArgumentTypeError
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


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
