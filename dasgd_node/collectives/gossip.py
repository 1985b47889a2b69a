"""Lines 4-6 and 10-13: weighted averaging with the neighbours."""

import numpy as np
import torch
from torch import Tensor

from dasgd_node.topology.rounds import Plan
from dasgd_node.transport.group import Group

# The values that are mixed at a time, which bounds the memory that an exchange takes.
PIECE = 2**20


def swap(group: Group, tag: str, data: np.ndarray) -> dict[str, np.ndarray]:
    """One round: send bytes to every neighbour, and return theirs."""
    group.send(group.edge_weights, tag, data)
    received = {peer: group.receive(peer, tag) for peer in group.edge_weights}
    group.hops += 1
    return received


def gossip(group: Group, tag: str, plan: Plan, vector: Tensor) -> Tensor:
    """The plan's polynomial of W, applied to all members' vectors. The result is a new tensor."""
    mixed = vector.to("cpu", copy=True)
    for v in mixed.split(PIECE):
        blend = v * plan.shares[0] if plan.shares else v
        for done, step in enumerate(plan.steps, start=1):
            received = swap(group, tag, v.view(torch.uint8).numpy())
            gaps = {peer: _checked(group, peer, data, v).sub_(v) for peer, data in received.items()}
            for peer, gap in gaps.items():
                v.add_(gap, alpha=step * group.edge_weights[peer])
            if plan.shares:
                blend.add_(v, alpha=plan.shares[done])
        v.copy_(blend)
    return mixed.to(vector.device)


def _checked(group: Group, peer: str, data: np.ndarray, like: Tensor) -> Tensor:
    if len(data) != like.nbytes:
        group.reject(peer, f"sent {len(data):,} bytes where {like.nbytes:,} were due")
    theirs = torch.from_numpy(data).view(like.dtype)
    if not theirs.dot(theirs).isfinite():
        group.reject(peer, "sent values that are not finite")
    return theirs
