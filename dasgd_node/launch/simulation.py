"""Every peer as a thread of this process: the same nodes, with no sockets."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dasgd_node.errors import DasgdError
from dasgd_node.launch.outcome import first_cause, refuse_finished, write_summary
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.relay import Relay
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh

WATCH_SECONDS = 0.25


def simulate(
    setups: Sequence[Setup],
    leaving: threading.Event | None = None,
    watch: Callable[[list[pb.StatusReply]], None] | None = None,
) -> dict[str, Any]:
    """Run all peers to the end and return the run's summary. Setting `leaving` interrupts."""
    topology, out, began = setups[0].topology, setups[0].out, time.monotonic()
    refuse_finished(topology, out)
    board, leave = Switchboard(), leaving or threading.Event()
    # Peers take turns here, so none can be told from a hung one by how long it waits.
    everyone = {
        peer: Mesh(peer, topology.links, float("inf"), leave.is_set, board.lock)
        for peer in topology.ids
    }
    # A relay needs no thread, since its mesh does all its work.
    for relay in topology.links.relays:
        Relay(topology, out, everyone[relay])
    setups = [setup for setup in setups if setup.peer_id in topology.sites]
    meshes = [everyone[setup.peer_id] for setup in setups]
    nodes = [
        Node(replace(setup, emulated=True), mesh)
        for setup, mesh in zip(setups, meshes, strict=True)
    ]
    errors: dict[str, DasgdError] = {}
    crashes: list[BaseException] = []
    loaded = threading.Condition(board.lock)
    ready: list[Mesh] = []

    def live(node: Node, mesh: Mesh) -> None:
        def connect(_: object) -> None:
            # No deadline may run while the other peers still load their data.
            ready.append(mesh)
            if len(ready) == len(meshes):
                board.plug_all(everyone.values())
                loaded.notify_all()
            loaded.wait_for(lambda: len(ready) == len(meshes) or errors or crashes)

        with board.lock:
            try:
                node.run(connect)
            except DasgdError as error:
                errors[mesh.me] = error
                leave.set()
            except BaseException as error:
                crashes.append(error)
                leave.set()
            if errors or crashes:
                # Each closed link sends the next peer home, so no news needs to travel.
                board.silent = True
                board.unplug(mesh)
                loaded.notify_all()

    pairs = zip(nodes, meshes, strict=True)
    threads = [threading.Thread(target=live, args=pair, daemon=True) for pair in pairs]
    for thread in threads:
        thread.start()
    try:
        for thread in threads:
            while thread.is_alive():
                thread.join(WATCH_SECONDS)
                if watch:
                    watch([node.status() for node in nodes])
    finally:
        leave.set()
        for thread in threads:
            thread.join()
    if failure := (crashes[0] if crashes else first_cause(errors)):
        raise failure
    return write_summary(topology, out, time.monotonic() - began)
