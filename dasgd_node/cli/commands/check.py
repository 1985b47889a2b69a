"""Validate a topology, and show its mixing, its traffic and a private run's plan.

With --data, on a device: show how each column is read, and all that would leave the device.
With --connect, on a device: test its certificate, port, data, model, memory and neighbours.
With --link: load the model and one peer's data, and forecast the run's bytes and hours.
"""

import re
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

from dasgd_node.cli.arguments import add_topology, between
from dasgd_node.errors import InputError, NetworkError
from dasgd_node.report.wording import printable

if TYPE_CHECKING:
    from dasgd_node.topology.peers import Peer
    from dasgd_node.topology.schema import Topology

BITS_A_SECOND = {"k": 1e3, "m": 1e6, "g": 1e9}
USUAL_ROUND_TRIP_MS = 20
_NUMBER = r"(\d{1,9}(?:\.\d+)?)"
_UNIT = r"(?i:([kmg])(?:bits?(?:/s)?|(?-i:b)(?:ps|/s)))"
_LINK = re.compile(rf"{_NUMBER} *{_UNIT}(?:[ ,]+{_NUMBER} *ms)?")


def link(typed: str) -> tuple[float, float]:
    """Bytes a second, and the round trip in seconds. `MB/s` could mean bytes, so it is refused."""
    if not (found := _LINK.fullmatch(typed.strip())) or not float(found[1]):
        raise ArgumentTypeError(
            f"'{typed}' is not a rate in kbit/s, Mbit/s or Gbit/s, with a round trip if you like, "
            "such as 20Mbit/s or 10Mbit/s,100ms"
        )
    rate = float(found[1]) * BITS_A_SECOND[found[2].lower()] / 8
    return rate, float(found[3] or USUAL_ROUND_TRIP_MS) / 1e3


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    parser.add_argument("--connect", action="store_true", help="test this device and its links")
    parser.add_argument(
        "--data", action="store_true", help="show how this device's data is read, and what leaves"
    )
    parser.add_argument(
        "--link",
        type=link,
        metavar="RATE[,ROUND_TRIP]",
        help="forecast bytes and hours on such links, as in 10Mbit/s,100ms (default: 20ms)",
    )
    parser.add_argument("--id", help="with --connect, --data or --link: which peer this device is")
    parser.add_argument(
        "--wait",
        type=between(float, 0.0, 86_400.0),
        default=30.0,
        metavar="SECONDS",
        help="with --connect: how long to keep trying neighbours (default: 30)",
    )


def run(arguments: Namespace) -> None:
    from dasgd_node.topology.overview import overview
    from dasgd_node.topology.reading import load_topology

    needs_id, has_id = arguments.connect or arguments.data, arguments.id is not None
    if needs_id != has_id and (needs_id or not arguments.link):
        option = "--data" if arguments.data else "--connect" if arguments.connect else None
        raise InputError(
            f"{option or '--data or --connect'} and --id go together: say which peer this device is"
        )
    topology = load_topology(arguments.topology)
    me = None if arguments.id is None else topology.peer(arguments.id)
    if arguments.connect:
        topology.require_privacy_choice()
    print(f"{arguments.topology} is valid.")
    for heading, fact in overview(topology).items():
        print(f"  {heading:<13} {fact}")
    if arguments.link:
        sys.stdout.flush()

        from dasgd_node.deploy.preflight.forecast import Link, forecast_lines

        peer = me.id if me else topology.sites[0]
        for heading, fact in forecast_lines(topology, peer, Link(*arguments.link)):
            print(f"  {heading:<13} {fact}", flush=True)
    if me and arguments.data:
        sys.stdout.flush()

        from dasgd_node.deploy.preflight.disclosure import data_lines

        for line in data_lines(topology, me.id):
            print(printable(line), flush=True)
    if me and arguments.connect:
        _connect(topology, me, arguments.wait)
    if topology.budget and not me:
        sys.stdout.flush()

        from dasgd_node.deploy.preflight.budget import plan_lines

        for heading, fact in plan_lines(topology, topology.budget):
            print(f"  {heading:<13} {printable(fact)}", flush=True)


def _connect(topology: "Topology", me: "Peer", wait: float) -> None:
    print(f"This device as {me.id}:", flush=True)

    from dasgd_node.deploy.preflight.checks import preflight

    failures = {}
    for finding in preflight(topology, me, wait):
        print(f"  {finding.verdict:<4}  {finding.subject}: {printable(finding.text)}", flush=True)
        if finding.mend:
            print(f"        mend: {finding.mend}", flush=True)
        if finding.failure:
            failures[finding.subject] = finding.failure
    if failures:
        # What this device can mend outranks a neighbour that may only be late.
        worst = min(failures.values(), key=lambda kind: (kind is NetworkError, kind.exit_code))
        raise worst(f"{me.id} is not ready: see {', '.join(failures)}")
    print(f"{me.id} is ready.")
