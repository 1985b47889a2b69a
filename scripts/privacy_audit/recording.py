"""A simulated run, and the gradients that its best-placed member receives.

That member owns the shards, so all sums end there. Under `trusted` it reads each neighbour's
subtotal. Under privacy those are masked, and the most that it can unmask is the others' noisy sum.
"""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from torch import nn

from dasgd_node.collectives import sum as sums
from dasgd_node.collectives.trees import reduce_over_trees
from dasgd_node.launch.simulation import simulate
from dasgd_node.node.life import Node, Setup
from dasgd_node.node.replica import Replica
from dasgd_node.objective.task import Given
from dasgd_node.privacy.plan import Plan
from dasgd_node.topology.model import GIVEN
from dasgd_node.topology.reading import parse_topology
from dasgd_node.transport.group import Group

PEERS = [f"site{index}" for index in range(5)]
MEMBER = PEERS[0]


@dataclass(frozen=True)
class Recording:
    """What the member knows after a run."""

    # One vector like x for each sum of other sites' gradients that it could read.
    gradients: np.ndarray
    replica: Replica

    @property
    def plan(self) -> Plan:
        return self.replica.state.ledger.spec.allocation.training

    def of_first_layer(self, name: str) -> np.ndarray:
        """The gradients of the first linear layer's `weight` or `bias`, each in its shape."""
        learner = self.replica.learner
        layer = next(m for m in learner.model.module.modules() if isinstance(m, nn.Linear))
        wanted, parameters = getattr(layer, name), learner.flat.parameters
        place = [id(parameter) for parameter in parameters].index(id(wanted))
        start = sum(parameter.numel() for parameter in parameters[:place])
        return self.gradients[:, start : start + wanted.numel()].reshape(-1, *wanted.shape)


def record(settings: dict[str, Any], sites: Sequence[Given]) -> Recording:
    """Train on a ring with the topology's `settings`. The first of `sites` is the member."""
    gradients: list[np.ndarray] = []
    replicas: dict[str, Replica] = {}
    build = Node._build

    def building(node: Node, spec: Any) -> Replica:
        replicas[node._setup.peer_id] = replica = build(node, spec)
        return replica

    def reducing(group: Group, tag: str, reductions: Sequence[Any]) -> None:
        if group.me != MEMBER or tag != "gradients":
            return reduce_over_trees(group, tag, reductions)
        if [reduction.root for reduction in reductions] != [MEMBER]:
            raise RuntimeError(f"the audit needs {MEMBER} to own every shard")
        gradients.extend(_overheard(*reductions, lambda: reduce_over_trees(group, tag, reductions)))

    with (
        tempfile.TemporaryDirectory(prefix="dasgd-audit-") as name,
        # The runs must not add to the privacy tally of whoever makes them.
        mock.patch.dict(os.environ, XDG_STATE_HOME=name),
        mock.patch.object(sums, "reduce_over_trees", reducing),
        # Each sum is then one parcel. The integers in it are the same.
        mock.patch.object(sums, "PARCEL", sums.BUNDLE),
        mock.patch.object(Node, "_build", building),
    ):
        ring = {"peers": [{"id": peer} for peer in PEERS], "graph": "ring", "data": GIVEN}
        topology, out = parse_topology(ring | settings, Path(name)), Path(name, "out")
        simulate([Setup(topology, p, out, site) for p, site in zip(PEERS, sites, strict=True)])
    return Recording(np.stack(gradients), replicas[MEMBER])


def _overheard(parcel: sums._Parcel, reduce: Callable[[], None]) -> list[np.ndarray]:
    """Let one sum run at its owner, and return what the owner can read of the others' parts."""
    heard, add, bundle = [], parcel.add, parcel._bundle

    def receive(child: str, data: np.ndarray) -> None:
        add(child, data)
        # After an overflow the parcels hold only exponents, and the sum goes again.
        if not bundle.overflowed:
            totals = [bundle.total(place) for place in range(len(bundle.pieces))]
            parts = parcel._split(data.copy(), [total.nbytes for total in totals])
            heard.append([part.view(t.dtype) for part, t in zip(parts, totals, strict=True)])

    with mock.patch.object(parcel, "add", receive):
        reduce()
    if bundle._mask:
        heard = [_unmasked(bundle, heard)]
    return [_gradient(bundle, integers) for integers in heard]


def _unmasked(bundle: sums._Bundle, heard: list[list[np.ndarray]]) -> list[np.ndarray]:
    """The owner's masks cancel all others. Its own gradient and noise stay out of this sum."""
    pieces = [np.sum(parts, axis=0, dtype=parts[0].dtype) for parts in zip(*heard, strict=True)]
    for piece, integers in zip(bundle.pieces, pieces, strict=True):
        bundle._mask(piece.name, integers)
    return pieces


def _gradient(bundle: sums._Bundle, integers: list[np.ndarray]) -> np.ndarray:
    """The model's shards, decoded and laid end to end. Other pieces travel beside them."""
    parts = zip(bundle.pieces, bundle.codecs, integers, bundle._bounds, strict=True)
    shards = [codec.decode(v, bounds) for p, codec, v, bounds in parts if p.name.startswith("g ")]
    return np.concatenate(shards, dtype=np.float32)
