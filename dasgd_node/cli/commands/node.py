"""Run one device's node."""

import json
import logging
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from dasgd_node.cli.arguments import add_from, add_out, add_topology, local_address
from dasgd_node.cli.logs import start_json_logging

if TYPE_CHECKING:
    from dasgd_node.node.life import Node
    from dasgd_node.node.relay import Relay
    from dasgd_node.topology.schema import Topology
    from dasgd_node.transport.node_pb2 import StatusReply

log = logging.getLogger("dasgd")


def configure(parser: ArgumentParser) -> None:
    add_topology(parser)
    parser.add_argument("--id", required=True, help="which peer this device is")
    add_out(parser)
    add_from(parser)
    for option, what in (("--metrics", "Prometheus metrics"), ("--health", "/healthz and /readyz")):
        parser.add_argument(
            option,
            type=local_address,
            metavar="[HOST:]PORT",
            help=f"serve {what} over HTTP, on loopback unless HOST is given",
        )
    parser.add_argument("--log-format", choices=("text", "json"), default="text")


def run(arguments: Namespace) -> None:
    if arguments.log_format == "json":
        start_json_logging(arguments.id)

    from dasgd_node.cli.progress import print_outcome
    from dasgd_node.deploy.monitoring import health_page, metrics_page, serving
    from dasgd_node.node.folder import MODEL, SUMMARY
    from dasgd_node.topology.reading import load_topology
    from dasgd_node.transport.node_pb2 import StatusReply

    topology = load_topology(arguments.topology)
    peer_id = topology.peer(arguments.id).id
    topology.require_privacy_choice()
    started: list[Node | Relay] = []

    def status() -> StatusReply:
        return started[0].status() if started else StatusReply(peer=peer_id, state="loading")

    # These come up before torch, which a small device takes many seconds to import.
    with ExitStack() as stack:
        if arguments.health:
            stack.enter_context(serving(health_page(status), arguments.health, "health"))
        if arguments.metrics:
            stack.enter_context(serving(metrics_page(status), arguments.metrics, "metrics"))
        if topology.peer(peer_id).is_relay:
            return _relay(topology, arguments, started.append)
        _train(topology, arguments, status, started.append)
    folder = arguments.out / peer_id
    summary = json.loads((folder / SUMMARY).read_bytes())
    if arguments.log_format == "json":
        if topology.budget:
            # Logs are often collected elsewhere, and exact scores are for this site alone.
            summary = {key: v for key, v in summary.items() if not key.startswith("local_")}
        log.info("finished", extra={"fields": summary | {"model": str(folder / MODEL)}})
    else:
        print_outcome(summary, folder / MODEL)


def _relay(topology: "Topology", arguments: Namespace, watch: Callable[["Relay"], None]) -> None:
    from dasgd_node.cli.signals import leave_on_signals
    from dasgd_node.node.presence import run_on_grpc
    from dasgd_node.node.relay import Relay
    from dasgd_node.transport.mesh import Mesh

    leaving = leave_on_signals().is_set
    mesh = Mesh(arguments.id, topology.links, topology.network.busy_timeout, leaving)
    run_on_grpc(Relay(topology, arguments.out, mesh), topology, arguments.out, mesh, watch)
    log.info("finished: the sites have saved their model, and a relay keeps none")


def _train(
    topology: "Topology",
    arguments: Namespace,
    status: Callable[[], "StatusReply"],
    watch: Callable[["Node"], None],
) -> None:
    import torch

    from dasgd_node.cli.progress import LINE_SECONDS, fields_of, line
    from dasgd_node.cli.signals import leave_on_signals
    from dasgd_node.node.life import Setup
    from dasgd_node.node.networked import local_peers, run_networked, share_of_threads
    from dasgd_node.objective.task import Given

    nearby = local_peers(topology, arguments.id)
    torch.set_num_threads(share_of_threads(len(nearby)))
    logged = -LINE_SECONDS

    def log_progress(_: dict[str, Any]) -> None:
        nonlocal logged
        if time.monotonic() > logged + LINE_SECONDS:
            logged, now = time.monotonic(), status()
            log.info("%s", line(now), extra={"fields": fields_of(now)})

    index = nearby.index(arguments.id)
    given = Given(start_from=arguments.start_from)
    setup = Setup(topology, arguments.id, arguments.out, given, log_progress, index)
    run_networked(setup, leave_on_signals().is_set, watch)
