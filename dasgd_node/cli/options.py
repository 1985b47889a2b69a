"""Arguments that several commands take."""

from argparse import ArgumentParser
from pathlib import Path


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
