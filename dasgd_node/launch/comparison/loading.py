"""A trial of what only later cases load, so that a wrong path fails now and not hours later."""

import threading
from collections.abc import Sequence

from dasgd_node.errors import InputError
from dasgd_node.launch.comparison.cases import Variant
from dasgd_node.topology.schema import Topology


def try_loading(cases: Sequence[Variant], leaving: threading.Event) -> None:
    """Each model, data, device and loss is tried once. The first case is about to try its own."""
    tried: set[str] = set()
    for case in cases:
        topology, training = case.topology, case.topology.training
        for peer in topology.peers:
            own = topology.data_of(peer), peer.device
            needs = repr((topology.model, training.loss, training.metric, *own))
            if not (needs in tried or case is cases[0] or leaving.is_set()):
                try:
                    _load(topology, peer.id)
                except InputError as error:
                    raise InputError(f"case '{case.label}': {peer.id}: {error}") from None
            tried.add(needs)


def _load(topology: Topology, peer_id: str) -> None:
    from dasgd_node.objective.losses import measures
    from dasgd_node.objective.task import Given, Task

    Task(topology, peer_id, Given(), local_index=0)
    # A loss that is left out is a built-in one, and any of them stands for it here.
    measures(topology.training.loss or "mse", topology.training.metric, topology.folder)
