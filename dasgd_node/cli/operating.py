"""What `status`, `stop` and `apply` share: finding a network and calling it as its operator."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from dasgd_node.cli.arguments import between
from dasgd_node.errors import InputError, NetworkError

if TYPE_CHECKING:
    from dasgd_node.topology.schema import Topology


def add_network(parser: ArgumentParser) -> None:
    parser.add_argument(
        "network",
        type=Path,
        metavar="TOPOLOGY|DIR",
        help="the topology file, or the --out of a running `dasgd launch`",
    )
    add_timeout(parser)


def add_timeout(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=between(float, 0.1, 600.0),
        default=5.0,
        metavar="SECONDS",
        help="how long each node gets to answer (default: 5)",
    )


def find_network(arguments: Namespace) -> "Topology":
    from dasgd_node.launch.local import LIVE_TOPOLOGY
    from dasgd_node.topology.reading import load_topology

    given: Path = arguments.network
    path = given / LIVE_TOPOLOGY if given.is_dir() else given
    if given.is_dir() and not path.exists():
        raise InputError(f"no launch is running in {given}; for devices, give the topology file")
    topology = load_topology(path)
    if not any(peer.address or peer.bind for peer in topology.peers):
        raise InputError(f"no peer in {path} has an address; for a launch, give its --out folder")
    return topology


def any_answer(replies: Mapping[str, object]) -> bool:
    """`replies` holds text, the reason, for each node that did not answer."""
    return not all(isinstance(reply, str) for reply in replies.values())


def require_an_answer(replies: Mapping[str, object]) -> None:
    if not any_answer(replies):
        named = [f"{peer} ({why})" for peer, why in replies.items()]
        more = f" and {len(named) - 5} more" if named[5:] else ""
        raise NetworkError(f"no node answered: {', '.join(named[:5])}{more}")
