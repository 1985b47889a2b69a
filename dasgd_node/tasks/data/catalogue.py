"""From a `data` section to a source."""

from typing import Any

from dasgd_node.errors import InputError, blaming
from dasgd_node.tasks.data.public import public_data
from dasgd_node.tasks.data.source import LocalData, Ready, Source, examples_of
from dasgd_node.tasks.factories import load_function
from dasgd_node.tasks.seeds import seed_everything
from dasgd_node.topology.schema import Topology


def read_source(topology: Topology, peer_id: str) -> Source:
    """Read one peer's data."""
    spec = topology.data_of(topology.peer(peer_id))
    seed, index, count = topology.training.seed, topology.ids.index(peer_id), len(topology.ids)
    if spec.factory:
        factory = load_function(spec.factory, topology.folder)
        # The same seed at every peer, so that a factory's own random split is disjoint.
        seed_everything(seed)
        with blaming(f"the data factory {spec.factory} failed"):
            return given_source(factory(index, count))
    path = topology.resolve(spec.path or f"data/{spec.name}")
    return Ready(public_data(spec, path, seed, index, count))


def given_source(given: Any) -> Source:
    """A source from the user's Dataset, or (train, test)."""
    train, test = given if isinstance(given, tuple) and len(given) == 2 else (given, None)
    if not hasattr(train, "__len__"):
        raise InputError(f"data must be a Dataset or (train, test), not {type(train).__name__}")
    return Ready(LocalData(examples_of(train), None if test is None else examples_of(test)))
