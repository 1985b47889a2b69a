"""The settings that every peer of a run, and every checkpoint of it, must share."""

import hashlib
import json
from collections.abc import Mapping

from dasgd_node.topology.layout import Layout
from dasgd_node.topology.schema import Topology

# The rest of `model` and `data`, such as paths, may differ from device to device.
_MODEL_KEYS = {"name", "freeze", "lora"}
_DATA_KEYS = {
    *("name", "partition", "alpha", "limit"),
    *("task", "categorical", "match_case", "image_size", "channels", "augment"),
    *("group", "classes", "max_length"),
}


def layout_settings(layout: Layout) -> dict[str, str]:
    """What neighbours also compare, until the operator signs a list. It is not the run's."""
    links = layout.links
    edges = sorted(
        (a, b, f"{weight:.12g}") for a, row in links.rows.items() for b, weight in row.items()
    )
    names = [f"{peer} (no data)" if peer in links.relays else peer for peer in layout.ids]
    return {
        "the topology's list of peers": _brief(names),
        "the topology's weight matrix": _brief(edges),
    }


def run_settings(topology: Topology) -> dict[str, str]:
    """Dotted keys and their values as text. Addresses and deadlines are each device's own."""
    settings: dict[str, str] = {}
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


def differences(
    a: str, at_a: Mapping[str, str], b: str, at_b: Mapping[str, str], prefix: str = ""
) -> str | None:
    """The first few keys on which `a` and `b` differ, with both values."""
    keys = [key for key in sorted({*at_a, *at_b}) if at_a.get(key) != at_b.get(key)]
    told = [
        f"{prefix}{key:.80} differs: {at_a.get(key, 'absent'):.80} at {a}, "
        f"{at_b.get(key, 'absent'):.80} at {b}"
        for key in keys[:3]
    ]
    return "; ".join(told) or None


def _brief(value: object) -> str:
    text = json.dumps(value)
    return text if len(text) <= 70 else f"sha256 {hashlib.sha256(text.encode()).hexdigest()[:16]}"
