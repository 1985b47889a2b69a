"""Write a small, commented project that trains as it is."""

import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), metavar="DIR", help="default: here"
    )
    parser.add_argument(
        "--kind",
        choices=("csv", "images", "python"),
        default="csv",
        help="a CSV a peer (the default), an image folder a peer, or your own model and Dataset",
    )
    parser.add_argument(
        "--relay",
        action="append",
        default=[],
        type=_address,
        metavar="HOST:PORT",
        help="the sites only dial out, and meet at this machine; give it twice for a spare",
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.api.starter import NEW_INPUTS, write_project

    folder, kind = arguments.folder, arguments.kind
    names = write_project(folder, kind, list(dict.fromkeys(arguments.relay)))
    print(f"Wrote {', '.join(names)}, with made-up data to replace with yours. Next:\n")
    if folder.resolve() != Path.cwd():
        print(f"  cd {shlex.quote(str(folder))}")
    print("  dasgd launch topology.yaml --out runs/first")
    print(f"  dasgd predict runs/first/north {NEW_INPUTS[kind]}")


def _address(typed: str) -> str:
    from pydantic import ValidationError

    from dasgd_node.topology.peers import Peer

    try:
        return str(Peer.model_validate({"id": "hub", "address": typed}).address)
    except ValidationError as error:
        raise ArgumentTypeError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
