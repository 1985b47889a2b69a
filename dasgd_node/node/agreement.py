"""The settings that every peer of a run, and every checkpoint of it, must share."""

import hashlib
import json

from dasgd_node.topology.schema import Topology

# The rest of `model` and `data`, such as paths, may differ from device to device.
_MODEL_KEYS = {"name", "freeze", "lora"}
_DATA_KEYS = {
    *("name", "partition", "alpha", "limit"),
    *("task", "categorical", "match_case", "image_size", "channels", "augment"),
    *("group", "classes", "max_length"),
}


def shared_settings(topology: Topology) -> dict[str, str]:
    """What neighbours compare. The quorum is not the run's, so a resume may lower it."""
    return run_settings(topology) | {"network.quorum": str(topology.quorum)}


def run_settings(topology: Topology) -> dict[str, str]:
    """Dotted keys and their values as text. Addresses and deadlines are each device's own."""
    edges = sorted(
        (a, b, f"{weight:.12g}")
        for a, row in topology.weights.rows.items()
        for b, weight in row.items()
    )
    settings = {
        "the topology's list of peers": _brief(topology.ids),
        "the topology's weight matrix": _brief(edges),
    }
    for section, values in (
        ("algorithm", topology.algorithm.model_dump()),
        ("training", topology.training.model_dump()),
        ("model", topology.model.model_dump(include=_MODEL_KEYS)),
        ("data", topology.data.model_dump(include=_DATA_KEYS)),
        ("privacy", topology.budget.model_dump() if topology.budget else {}),
    ):
        # Leaving unset keys out lets a later release add one without disowning checkpoints.
        settings |= {f"{section}.{k}": str(v) for k, v in values.items() if v is not None}
    if topology.model.names_a_path:
        settings["model.name"] = "a folder"
    return settings


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 70 else f"sha256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"
