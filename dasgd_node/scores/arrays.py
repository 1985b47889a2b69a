"""Arrays of numbers as fields of a message: compact in JSON, and checked as they are read."""

import base64
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, PlainSerializer, PlainValidator

_TYPES = ("<u1", "<u2", "<u4", "<f8")
# Products of a few such values stay finite.
LARGEST, LARGEST_COUNT = 1e140, 1e15


class Message(BaseModel):
    """What may come from a peer. It is never changed."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


def _read(given: Any) -> np.ndarray:
    if not isinstance(given, np.ndarray):
        try:
            kind, shape, data = given
            given = np.frombuffer(base64.b64decode(data), _TYPES[_TYPES.index(kind)])
            given = given.reshape([int(size) for size in shape])
        except (TypeError, OverflowError):
            raise ValueError("is no array") from None
    values = np.asarray(given, np.float64)
    if not (np.abs(values) <= LARGEST).all():
        raise ValueError("holds values that are not finite, or too large")
    return values


def _written(values: np.ndarray) -> tuple[str, tuple[int, ...], str]:
    """In the narrowest type that holds the values exactly."""
    with np.errstate(invalid="ignore"):
        narrow = next(kind for kind in _TYPES if (values.astype(kind) == values).all())
    return narrow, values.shape, base64.b64encode(values.astype(narrow).tobytes()).decode()


def _counted(values: np.ndarray) -> np.ndarray:
    if not ((values >= 0) & (values <= LARGEST_COUNT)).all():
        raise ValueError("holds counts that are negative, or too large")
    return values


Array = Annotated[np.ndarray, PlainValidator(_read), PlainSerializer(_written, when_used="json")]
CountArray = Annotated[Array, AfterValidator(_counted)]


def require_shape(values: np.ndarray, *shape: int) -> None:
    if values.shape != shape:
        raise ValueError(f"has counts of the shape {values.shape}, in place of {shape}")


def added(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The sum, which never broadcasts."""
    require_shape(other, *one.shape)
    return one + other
