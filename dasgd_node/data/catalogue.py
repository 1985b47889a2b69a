"""From a `data` section to a source."""

from typing import Any

from dasgd_node.data.datasets import given_source
from dasgd_node.data.factories import load_function
from dasgd_node.data.public import public_source
from dasgd_node.data.seeds import seed_everything
from dasgd_node.data.source import Source
from dasgd_node.errors import InputError, blaming
from dasgd_node.topology.data import ROW_KINDS
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.schema import Topology

__all__ = ["given_source", "read_source"]


def read_source(topology: Topology, peer_id: str, frames: tuple[Any, Any] | None = None) -> Source:
    """Read one peer's data. Only the user's own files need Arrow, so it is imported for them.

    `frames` are DataFrames that take the place of a table's training and test files.
    """
    spec = topology.data_of(topology.peer(peer_id)).overridden(None)
    seed, (index, count) = topology.training.seed, topology.seat(peer_id)
    if spec.factory:
        factory = load_function(spec.factory, topology.folder)
        # The same seed at every peer, so that a factory's own random split is disjoint.
        seed_everything(seed)
        with blaming(f"the data factory {spec.factory} failed"):
            return given_source(factory(index, count), spec.workers, spec.limit)
    if spec.name == GIVEN:
        raise InputError("`data: given` is for the Python API; name a kind of data or a factory")
    if spec.name in ROW_KINDS and topology.model.from_hub:
        from dasgd_node.data.text import TextSource

        return TextSource(topology, peer_id, frames)
    if spec.name == "csv":
        from dasgd_node.data.table_tasks import table_source

        return table_source(topology, peer_id, frames)
    if spec.name == "image-folder":
        from dasgd_node.data.image_folders import ImageFolderSource

        return ImageFolderSource(topology, peer_id)
    if spec.name == "npz":
        from dasgd_node.data.npz import NpzSource

        return NpzSource(topology, peer_id)
    path = topology.resolve(spec.path or f"data/{spec.name}")
    return public_source(spec, path, seed, index, count)
