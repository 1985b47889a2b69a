"""What a node says of itself: its status while it runs, and its summary when it ends."""

from collections.abc import Mapping
from typing import Any

from dasgd_node.errors import DasgdError, DivergedError, Interrupted, NetworkError
from dasgd_node.node.replica import Replica
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.mesh import Mesh

_FAILURES = {Interrupted: "interrupted", NetworkError: "no_quorum", DivergedError: "diverged"}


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
        # Under privacy the loss is exact and this site's own, so it stays in the folder.
        loss=None if "epsilon" in latest else latest.get("loss"),
        epsilon=latest.get("epsilon"),
        seconds=latest.get("seconds"),
    )
    if replica:
        state = replica.state
        progress = state.progress
        reply.iteration = progress.iteration
        reply.epoch = progress.iteration / replica.stopping.epoch
        reply.scores.update(state.ledger.scores)
        if last := progress.settle_until or replica.stopping.budget:
            reply.last_iteration = max(last, progress.iteration)
        if phase == "training" and state.halt.at is not None:
            reply.state = "relaying"
        elif phase == "training" and progress.settle_from is not None:
            reply.state = "settling"
    return reply


def summarise(
    peer_id: str, replica: Replica, totals: Mapping[str, float], error: DasgdError | None
) -> dict[str, Any]:
    """The content of summary.json."""
    state, learner = replica.state, replica.learner
    ledger, progress = state.ledger, state.progress
    took_part = ledger.took_part(progress.iteration)
    reason = state.halt.reason or progress.reason or "budget"
    summary: dict[str, Any] = {
        "id": peer_id,
        "run": ledger.run,
        "finished": error is None,
        "stop_reason": _FAILURES.get(type(error), "error") if error else reason,
        "iterations": progress.iteration,
        "epochs": round(progress.iteration / replica.stopping.epoch, 2),
        "stopped_at": state.halt.at,
        "settled_from": progress.settle_from,
        "stepsize": state.stepsize,
        "backoffs": state.recovery.backoffs,
        **totals,
        "device": str(state.iterate.x.device),
        "precision": str(learner.precision).removeprefix("torch."),
        "batch_size": ledger.spec.batch_size or "full",
        "pace": {
            "bits": state.pace.bits,
            "local_steps": state.pace.local_steps,
            "batch_size": learner.samples.batch_size,
        },
        "took_part": {
            peer: {"iterations": took_part[peer], "samples": samples}
            for peer, samples in ledger.spec.samples.items()
        },
        "missing": [peer for peer in ledger.sites if peer not in ledger.members],
        "removed": [peer for peer in ledger.spec.samples if peer not in ledger.sites],
    }
    if error:
        return summary | {"error": str(error)}
    tested = {name: score for name, score in ledger.scores.items() if name.startswith("test_")}
    trained = {"train_loss": ledger.scores.get("train_loss")}
    verdict = ledger.verdict
    judged = {"verdict": verdict and verdict.outcome, "compared_with": verdict and verdict.bar}
    found: dict[str, Any] = {}
    if findings := ledger.findings:
        found = {**findings.values(), "scored_on": findings.scored_on}
        if not ledger.spec.private:
            # A user's metric keeps its name, also where it has no value.
            found |= dict.fromkeys(f"test_{name}" for name in learner.metrics)
            found["suspect_sites"] = findings.suspects
    own: dict[str, Any] = state.site.values("local_test_") if state.site else {}
    if state.site:
        own["local_standing"] = state.site.standing
    return summary | trained | found | tested | judged | own
