"""A node on gRPC."""

import os
from collections.abc import Callable
from typing import Any

import torch

from dasgd_node.errors import DasgdError
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.pacing import Timed
from dasgd_node.node.presence import run_on_grpc
from dasgd_node.node.relay import Relay
from dasgd_node.topology.peers import is_loopback, split_address
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.mesh import Mesh


def local_peers(topology: Topology, peer_id: str) -> list[str]:
    """The sites whose addresses put them on this one's machine."""

    def machine(peer_id: str) -> str:
        address = topology.peer(peer_id).address
        if address is None:
            return f"peer {peer_id}"
        return "loopback" if is_loopback(address) else split_address(address)[0]

    own = machine(peer_id)
    return [other for other in dict.fromkeys([*topology.sites, peer_id]) if machine(other) == own]


def share_of_threads(nodes: int) -> int:
    """Threads for each of `nodes` on this machine. More would only wait for one another."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(torch.get_num_threads(), (cores or 1) // nodes))


def run_networked(
    setup: Setup,
    leaving: Callable[[], bool],
    watch: Callable[[Any], None] = lambda node: None,
    on_failure: Callable[[DasgdError], None] = lambda error: None,
    timed: Timed = Timed.LINKS,
) -> Node | Relay:
    """Run one node to the end.

    `watch` is handed the node before it starts, and `on_failure` an error before the links close.
    """
    topology, me = setup.topology, setup.topology.peer(setup.peer_id)
    mesh = Mesh(me.id, topology.links, topology.network.busy_timeout, leaving)
    node = Relay(topology, setup.out, mesh) if me.is_relay else Node(setup, mesh, timed)
    run_on_grpc(node, topology, setup.out, mesh, watch, on_failure)
    return node
