"""The finished run that a new one starts from, and what its inputs and classes become."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dasgd_node.data.card import CARD
from dasgd_node.errors import InputError


class EarlierRun(BaseModel):
    """What a peer that holds the run's model tells of it. All of it is in `model.json`."""

    inputs: dict[str, Any] | None
    classes: list[str] | None
    # Whether the new model is sized to the data, and so can gain inputs and outputs.
    grows: bool


def finished_folder(run: Path, peer_id: str, private: bool) -> Path:
    """A folder with the model of `run`, which is one peer's folder or holds several peers'."""
    folders = [run, run / peer_id, *sorted(card.parent for card in run.glob(f"*/{CARD}"))]
    folder = next((f for f in folders if (f / "model.safetensors").is_file()), None)
    if folder is None or not (folder / CARD).is_file():
        raise InputError(
            f"{run} holds no finished run to start from, with model.safetensors and {CARD}; "
            "only a device that has them needs --from"
        )
    if private and not _was_private(folder):
        raise InputError(
            f"the summary.json in {folder} shows no private run, so its model could give people "
            "away; start afresh or, if it was trained on public data, name it in model.weights"
        )
    return folder


def continued_classes(earlier: EarlierRun, classes: list[str], places: Sequence[int]) -> list[str]:
    """The earlier classes in their order, then the new ones. `places` are those among the former.

    With no class in common it is another task, which keeps its own.
    """
    new = [name for name, place in zip(classes, places, strict=True) if place < 0]
    if not earlier.classes or new == classes or (new and not earlier.grows):
        return classes
    return earlier.classes + new


def _was_private(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return "epsilon" in json.loads((folder / "summary.json").read_bytes())
    return False
