"""model.json: what it takes, beside the weights, to use a trained model."""

import json
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from dasgd_node.errors import InputError

CARD = "model.json"
# The folder of the model factory's source files.
CODE = "code"
FORMAT = 1


class Card(BaseModel):
    """`inputs` is a table's or an array's encoding, and None if the user's code made the inputs."""

    format: int = FORMAT
    name: str | None
    factory: str | None
    shape: list[int] | None
    outputs: int | None
    loss: str
    regression: bool
    classes: list[str] | None
    inputs: dict[str, Any] | None

    @classmethod
    def read(cls, folder: Path) -> "Card":
        try:
            content = json.loads((folder / CARD).read_bytes())
            if (version := content["format"]) != FORMAT:
                raise InputError(
                    f"{folder / CARD} has format {version}; this release reads {FORMAT}"
                )
            return cls.model_validate(content)
        except OSError as error:
            raise InputError(f"cannot read {folder / CARD}: {error.strerror}") from None
        except (ValueError, ValidationError, KeyError, TypeError):
            raise InputError(f"{folder / CARD} is damaged; copy it again from any peer") from None
