"""A node's state in the form that operators and launchers read."""

from collections.abc import Mapping
from typing import Any

from dasgd_node.node.replica import Replica
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.mesh import Mesh


def status_of(
    mesh: Mesh, phase: str, replica: Replica | None, latest: Mapping[str, Any], members: list[str]
) -> pb.StatusReply:
    """Safe to call from any thread. `latest` is the last row of metrics."""
    reply = pb.StatusReply(
        peer=mesh.me,
        state=phase,
        links=mesh.links(),
        members=members,
        hung=phase != "loading" and mesh.hung,
        bytes_sent=mesh.bytes_sent,
        stepsize=latest.get("stepsize"),
        loss=latest.get("loss"),
        seconds=latest.get("seconds"),
    )
    if replica:
        progress = replica.state.progress
        reply.iteration = progress.iteration
        reply.epoch = progress.iteration / replica.stopping.epoch
        reply.scores.update(replica.ledger.scores)
        if last := progress.settle_until or replica.stopping.budget:
            reply.last_iteration = max(last, progress.iteration)
        if phase == "training" and progress.stopped_at is not None:
            reply.state = "relaying"
        elif phase == "training" and progress.settle_from is not None:
            reply.state = "settling"
    return reply
