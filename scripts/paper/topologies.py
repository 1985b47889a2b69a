"""The paper's network on each of its data sets."""

import io
from pathlib import Path
from typing import Any

import numpy as np

from dasgd_node.data.catalogue import read_source
from dasgd_node.node.folder import replace_file
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.schema import Topology
from scripts.paper.sizes import FULL, Size

PEERS = 5
RING = {
    "peers": [{"id": f"n{i}"} for i in range(PEERS)],
    "edges": [{"between": [f"n{i}", f"n{(i + 1) % PEERS}"], "weight": 0.3} for i in range(PEERS)],
}
ONE_PEER: dict[str, Any] = {"peers": [{"id": "pooled"}], "graph": "ring"}
# The paper gives no value.
L2 = 0.01
MUSHROOM_ITERATIONS = 250


def mushrooms(data: Path) -> Topology:
    training = {"batch_size": "full", "dtype": "float64", "l2": L2, "evaluate_every": 5}
    sections = {
        "model": "logistic",
        "data": {"name": "mushrooms", "path": str(data / "mushroom"), "partition": "by-class"},
        "training": training | {"iterations": MUSHROOM_ITERATIONS},
    }
    return parse_topology(RING | sections, data)


def images(name: str, size: Size, data: Path, out: Path) -> Topology:
    source = {"name": name, "path": str(data / name)}
    if size != FULL[name]:
        subset = out / f"{name}-{size.train}-{size.test}.npz"
        if not subset.exists():
            _cut(source, size, subset)
        source = {"name": "npz", "path": subset.name}
    sections = {
        "model": f"{name}-cnn",
        "data": source | {"partition": "paper"},
        "training": {"epochs": size.epochs, "batch_size": size.batch, "evaluate_every": size.every},
    }
    return parse_topology(RING | sections, out)


def _cut(source: dict[str, str], size: Size, subset: Path) -> None:
    """`data.limit` would leave the test set whole, and scoring it would outlast the training."""
    document = ONE_PEER | {"model": "linear", "data": source | {"limit": size.train}}
    topology = parse_topology(document, subset.parent)
    local = read_source(topology, topology.ids[0]).open({})
    x, y = local.train.tensors
    x_test, y_test = (part[:: len(part) // size.test] for part in local.test.tensors)
    packed = io.BytesIO()
    np.savez(packed, x_train=x, y_train=y, x_test=x_test, y_test=y_test)
    replace_file(subset, packed.getvalue())
