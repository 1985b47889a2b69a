"""A node on gRPC."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import torch

from dasgd_node.errors import DasgdError, DivergedError, InputError
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.pacing import Timed
from dasgd_node.topology.peers import is_loopback, split_address
from dasgd_node.topology.schema import Topology
from dasgd_node.transport.endpoint import Endpoint
from dasgd_node.transport.mesh import Mesh

# All members reach some errors together. Leaving at once would void the exchange that tells them.
LAST_ROUND_SECONDS = 1.0


def local_peers(topology: Topology, peer_id: str) -> list[str]:
    """The peers whose addresses put them on this one's machine."""

    def machine(peer_id: str) -> str:
        address = topology.peer(peer_id).address
        if address is None:
            return f"peer {peer_id}"
        return "loopback" if is_loopback(address) else split_address(address)[0]

    own = machine(peer_id)
    return [other for other in topology.ids if machine(other) == own]


def share_of_threads(nodes: int) -> int:
    """Threads for each of `nodes` on this machine. More would only wait for one another."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(torch.get_num_threads(), (cores or 1) // nodes))


def run_networked(
    setup: Setup,
    leaving: Callable[[], bool],
    watch: Callable[[Node], None] = lambda node: None,
    on_failure: Callable[[DasgdError], None] = lambda error: None,
    timed: Timed = Timed.LINKS,
) -> Node:
    """Run one node to the end.

    `watch` is handed the node before it starts, and `on_failure` an error before the links close.
    """
    topology = setup.topology
    topology.peer(setup.peer_id)
    mesh = Mesh(setup.peer_id, topology.weights, topology.network.busy_timeout, leaving)
    with ExitStack() as stack:
        node = Node(setup, mesh, timed)
        try:
            endpoint = stack.enter_context(
                closing(Endpoint(topology, mesh, node.status, node.hurry))
            )
            watch(node)
            node.run(endpoint.open, endpoint.identity)
        except DasgdError as error:
            on_failure(error)
            if isinstance(error, InputError | DivergedError) and mesh.connections():
                time.sleep(LAST_ROUND_SECONDS)
            raise
    return node
