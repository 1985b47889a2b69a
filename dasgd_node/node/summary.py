"""What a node says of its run when it ends."""

from dataclasses import asdict
from typing import Any

from dasgd_node.algorithm.settling import current_stepsize
from dasgd_node.errors import DasgdError, DivergedError, Interrupted, NetworkError
from dasgd_node.node.record import Scores
from dasgd_node.node.replica import Replica

_FAILURES = {Interrupted: "interrupted", NetworkError: "no_quorum", DivergedError: "diverged"}


def summarise(replica: Replica, own_scores: Scores, error: DasgdError | None) -> dict[str, Any]:
    """The content of summary.json."""
    ledger, progress, own = replica.ledger, replica.state.progress, replica.own
    took_part = ledger.took_part(progress.iteration)
    summary: dict[str, Any] = {
        "id": own.peer,
        "run": ledger.run,
        "finished": error is None,
        "stop_reason": _FAILURES.get(type(error), "error") if error else progress.reason,
        "iterations": progress.iteration,
        "epochs": round(progress.iteration / replica.stopping.epoch, 2),
        "stopped_at": progress.stopped_at,
        "settled_from": progress.settle_from,
        "stepsize": current_stepsize(progress),
        "backoffs": progress.backoffs,
        "seconds": round(own.seconds, 2),
        "gradient_seconds": round(own.gradient_seconds, 2),
        "waiting_seconds": round(own.waiting_seconds, 2),
        "bytes_sent": own.bytes_sent,
        "device": str(replica.state.x.device),
        "precision": str(replica.learner.precision).removeprefix("torch."),
        "batch_size": ledger.terms.batch_size or "full",
        "pace": asdict(replica.pace) | {"batch_size": replica.learner.samples.batch_size},
        "took_part": {
            peer: {"iterations": took_part[peer], "samples": samples}
            for peer, samples in ledger.terms.samples.items()
        },
        "missing": [peer for peer in ledger.terms.samples if peer not in ledger.members],
    }
    if error:
        return summary | {"error": str(error)}
    tested = {name: score for name, score in ledger.scores.items() if name.startswith("test_")}
    return summary | {"train_loss": ledger.scores.get("train_loss")} | tested | own_scores
