"""model.json: what it takes, beside the weights, to use a trained model."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from dasgd_node.errors import InputError
from dasgd_node.topology.model import is_hub_name

MODEL = "model.safetensors"
CARD = "model.json"
SUMMARY = "summary.json"
# What this site calls the classes whose names privacy has withheld. It is no part of the model.
OWN_CLASSES = "classes.json"
# The folder of the model factory's source files.
CODE = "code"
# The folder of a Hugging Face or timm model's settings and tokenizer.
PRETRAINED = "pretrained"
# Format 2 adds hashed categories, clipped inputs, and pictures' depth and a choice of filter,
# which a reader of format 1 would pass over.
# Format 3 adds Hugging Face and timm models, survival, anomaly scores and targets by name.
FORMATS = (1, 2, 3)
# The losses of survival and of anomaly detection, which the task fixes.
COX, RECONSTRUCTION = "cox", "reconstruction"


def finished_folders(run: Path, own: str = "") -> list[Path]:
    """`run` if it holds a model, and then each peer's folder in it that does, `own` first."""
    peers = sorted(weights.parent for weights in run.glob(f"*/{MODEL}"))
    return [folder for folder in (run, run / own, *peers) if (folder / MODEL).is_file()]


def format_for(inputs: dict[str, Any] | None, name: str | None = None, plain: bool = True) -> int:
    """The oldest format that holds this encoding and a model of this name.

    A `plain` model predicts one column or array.
    """
    if is_hub_name(name) or not plain:
        return 3
    parts = [inputs, *inputs.get("columns", [])] if inputs else []
    added = any(part.get(key) for part in parts for key in ("limit", "spare", "bits"))
    return 2 if added or (inputs or {}).get("resize") == "bicubic" else 1


class Card(BaseModel):
    """`inputs` is the encoding of rows, arrays or text, and None if the user's code made them."""

    format: int
    name: str | None
    factory: str | None
    shape: list[int] | None
    outputs: int | None
    loss: str
    regression: bool
    classes: list[str] | None
    inputs: dict[str, Any] | None
    # The column or array that was predicted. Older files do not say.
    target: str | None = None
    # In its place, several columns in the order of the outputs.
    targets: list[str] | None = None
    # For survival, the column that says whether the time under `target` ended in the event.
    event: str | None = None

    @property
    def generates(self) -> bool:
        """Whether it is a language model, which continues a text."""
        return bool(self.inputs and self.inputs.get("causal"))

    @classmethod
    def read(cls, folder: Path) -> "Card":
        try:
            content = json.loads((folder / CARD).read_bytes())
            if (version := content["format"]) not in FORMATS:
                raise InputError(
                    f"{folder / CARD} has format {version}; this release reads up to {FORMATS[-1]}"
                )
            return cls.model_validate(content)
        except OSError as error:
            raise InputError(f"cannot read {folder / CARD}: {error.strerror}") from None
        except (ValueError, ValidationError, KeyError, TypeError):
            raise InputError(f"{folder / CARD} is damaged; copy it again from any peer") from None

    def with_own_classes(self, folder: Path) -> "Card":
        """For predictions at the site whose folder this is."""
        if not (self.classes and (path := folder / OWN_CLASSES).is_file()):
            return self
        try:
            own = TypeAdapter(dict[str, str]).validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise InputError(f"{path} must be a JSON object from names to names") from None
        return self.model_copy(update={"classes": [own.get(name, name) for name in self.classes]})
