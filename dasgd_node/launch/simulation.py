"""Every peer as a thread of this process: the same nodes, with no sockets."""

import gc
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dasgd_node.errors import DasgdError
from dasgd_node.launch.outcome import first_cause, refuse_finished, write_summary
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.relay import Relay
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh

# The pause between looks at the nodes: at least the first, and the second for each node.
WATCH_SECONDS, WATCH_SECONDS_A_NODE = 0.25, 0.01
# New objects between two of Python's garbage collections, for each node. It is Python's default.
OBJECTS_A_NODE = 700


@contextmanager
def _collecting_as_for_one(nodes: int) -> Iterator[None]:
    """A full collection walks every node's objects, so together they would spend most on that."""
    before = gc.get_threshold()
    gc.set_threshold(max(before[0], OBJECTS_A_NODE * nodes) if before[0] else 0)
    try:
        yield
    finally:
        gc.set_threshold(*before)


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
        with _collecting_as_for_one(len(nodes)):
            for thread in threads:
                while thread.is_alive():
                    thread.join(max(WATCH_SECONDS, WATCH_SECONDS_A_NODE * len(nodes)))
                    if watch:
                        watch([node.status() for node in nodes])
    finally:
        leave.set()
        for thread in threads:
            thread.join()
    if failure := (crashes[0] if crashes else first_cause(errors)):
        raise failure
    return write_summary(topology, out, time.monotonic() - began)
