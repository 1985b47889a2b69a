"""The result of a run whose peers all wrote under one folder."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dasgd_node.errors import DasgdError, Interrupted, StorageError
from dasgd_node.node.folder import MODEL, SUMMARY, replace_json
from dasgd_node.topology.schema import Topology

_SAME_EVERYWHERE = (
    "stop_reason",
    "verdict",
    "compared_with",
    "scored_on",
    "suspect_sites",
    "iterations",
    "epochs",
    "batch_size",
    "took_part",
    "missing",
    "removed",
    "epsilon",
    "delta",
)


def refuse_finished(topology: Topology, out: Path) -> None:
    if all((out / peer / MODEL).exists() for peer in topology.sites):
        raise StorageError(f"{out} holds a finished run; choose another --out, or delete it")


def first_cause(errors: Mapping[str, DasgdError]) -> DasgdError | None:
    """The earliest failure, named for its peer. The interruptions that it set off rank last."""
    for peer, error in errors.items():
        if not isinstance(error, Interrupted):
            return type(error)(f"{peer}: {error}")
    return next(iter(errors.values()), None)


def write_summary(topology: Topology, out: Path, seconds: float) -> dict[str, Any]:
    """Write and return the summary of the whole run."""
    nodes = [
        json.loads((out / peer / SUMMARY).read_bytes())
        for peer in topology.sites
        if (out / peer / MODEL).exists()
    ]
    first = nodes[0]
    summary = {
        "test_accuracy": None,
        **{key: first[key] for key in first if key.startswith("test_") or key in _SAME_EVERYWHERE},
        "seconds": round(seconds, 2),
        "bytes_sent": sum(node["bytes_sent"] for node in nodes),
        "finished_peers": [node["id"] for node in nodes],
    }
    if tallies := [node["tally"] for node in nodes if "tally" in node]:
        # Each site's data has its own history.
        summary["tally"] = max(tallies, key=lambda tally: tally["epsilon"])
    replace_json(out / SUMMARY, summary)
    return summary
