"""The finished run that a new one starts from, and what its inputs and classes become."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from dasgd_node.data.card import CARD, MODEL, SUMMARY, Card, finished_folders
from dasgd_node.errors import InputError


class EarlierRun(BaseModel):
    """What a peer that holds the run's model tells of it. All of it is in `model.json`."""

    inputs: dict[str, Any] | None
    classes: list[str] | None
    # Whether the new model is sized to the data, and so can gain inputs and outputs.
    grows: bool


def finished_folder(run: Path, peer_id: str, private: bool) -> Path:
    """A folder with the model of `run`, which is one peer's folder or holds several peers'."""
    folder = next((f for f in finished_folders(run, peer_id) if (f / CARD).is_file()), None)
    if folder is None:
        raise InputError(
            f"{run} holds no finished run to start from, with {MODEL} and {CARD}; "
            "only a device that has them needs --from"
        )
    if private and not _was_private(folder):
        raise InputError(
            f"the {SUMMARY} in {folder} shows no private run, so its model could give people "
            "away; start afresh or, if it was trained on public data, name it in model.weights"
        )
    return folder


def continued_classes(
    earlier: EarlierRun, classes: list[str], match_case: bool | None
) -> list[str]:
    """The earlier classes in their order, then the new ones.

    With no class in common it is another task, which keeps its own.
    """
    places = _class_places(classes, earlier.classes, match_case)
    new = [name for name, place in zip(classes, places, strict=True) if place < 0]
    if not earlier.classes or new == classes or (new and not earlier.grows):
        return classes
    return earlier.classes + new


def class_sources(earlier: Card, preprocessing: Mapping[str, Any], outputs: int) -> list[int]:
    """Each output's place in the earlier run's model or -1, if they have any in common."""
    classes, inputs = preprocessing.get("classes"), preprocessing.get("inputs") or {}
    if classes and earlier.classes:
        places = _class_places(classes, earlier.classes, inputs.get("match_case"))
    else:
        known = 0 if classes or earlier.classes else earlier.outputs or 0
        places = [place if place < known else -1 for place in range(outputs)]
    return places if max(places) >= 0 and not earlier.regression else []


def _class_places(
    classes: list[str], earlier: list[str] | None, match_case: bool | None
) -> list[int]:
    # Only named classes need Arrow.
    from dasgd_node.data.words import places_among

    return places_among(classes, earlier or [], match_case)


def _was_private(folder: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        return "epsilon" in json.loads((folder / SUMMARY).read_bytes())
    return False
