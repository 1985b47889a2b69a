"""Building blocks shared by the sections of the topology file."""

import difflib
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator


def suggestion(word: str, known: Iterable[str]) -> str:
    """The mend for a misspelt word: the nearest known one, or else all of them."""
    choices = list(known)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(choices)}"


def _folded(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


AnyCase = BeforeValidator(_folded)
Positive = Annotated[float, Field(gt=0)]
Count = Annotated[int, Field(ge=1)]


class Section(BaseModel):
    """A mapping whose keys may be typed in any case, and must all be known."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @classmethod
    def shorthand(cls) -> str | None:
        """The key that a bare word stands for, so that `graph: ring` is `{name: ring}`."""
        return "name" if "name" in cls.model_fields else None

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, str) and (key := cls.shorthand()):
            return {key: given}
        if not isinstance(given, dict):
            return given
        tidy: dict[str, Any] = {}
        for typed, value in given.items():
            key = str(typed).strip().lower().replace("-", "_").replace(" ", "_")
            if key.isdigit():
                raise ValueError(f"stray '{typed}': write decimals with a point, as in 0.3")
            if ":" in key:
                raise ValueError(f"write a space after the colon in '{typed}'")
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{typed}'; {suggestion(key, cls.model_fields)}")
            if key in tidy:
                raise ValueError(f"'{key}' is given twice; keep one")
            tidy[key] = value
        return {key: value for key, value in tidy.items() if value is not None}
