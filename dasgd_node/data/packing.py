"""Pickling for this node's own workers and spool files. Nothing pickled comes from a peer."""

import io
from typing import Any

import cloudpickle
import torch
from torch import Tensor


class _Pickler(cloudpickle.Pickler):
    """Takes classes defined in a notebook or script, and a view without the storage behind it."""

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is Tensor:
            try:
                return torch.from_numpy, (thing.numpy().copy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        return super().reducer_override(thing)


def pack(thing: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(thing)
    return buffer.getvalue()
