"""All that a resume needs, as one safetensors file. A peer that is behind gets the same format."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from dasgd_node.node.upgrade import upgraded

FORMAT = 4


@dataclass(frozen=True)
class Record:
    """A JSON header, and tensors that are named `kind/name`."""

    header: dict[str, Any]
    tensors: dict[str, Tensor]

    def pack(self) -> bytes:
        return safetensors.torch.save(self._sealed())

    def write(self, path: Path) -> None:
        """Unlike `pack`, this holds no second copy of the record in memory."""
        try:
            safetensors.torch.save_file(self._sealed(), path)
        except SafetensorError as error:
            raise OSError(0, str(error).rpartition("I/O error: ")[2]) from None

    @classmethod
    def unpack(cls, data: bytes) -> "Record":
        """Raises ValueError, whose text completes "it ...", for anything but a whole record."""
        return cls._opened(safetensors.torch.load, data)

    @classmethod
    def read(cls, path: Path) -> "Record":
        """Like `unpack`. The tensors are mapped from the file."""
        return cls._opened(safetensors.torch.load_file, path)

    def of_kind(self, kind: str) -> dict[str, Tensor]:
        prefix = f"{kind}/"
        return {n.removeprefix(prefix): t for n, t in self.tensors.items() if n.startswith(prefix)}

    def _sealed(self) -> dict[str, Tensor]:
        tensors, seen = {}, set()
        for name, given in self.tensors.items():
            tensor = given.detach().cpu()
            memory = tensor.untyped_storage().data_ptr()
            # safetensors takes only plain tensors that share no memory.
            if memory in seen or 0 in tensor.stride() or not tensor.is_contiguous():
                tensor = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
            tensors[name] = tensor
            seen.add(memory)
        text = bytearray(json.dumps({"format": FORMAT} | self.header).encode())
        tensors["header"] = torch.frombuffer(text, dtype=torch.uint8)
        return tensors | {"crc32": torch.tensor(_crc32(tensors))}

    @classmethod
    def _opened(cls, load: Callable[[Any], dict[str, Tensor]], source: bytes | Path) -> "Record":
        try:
            tensors = load(source)
        except (SafetensorError, KeyError):
            raise ValueError("is cut short, or is not a safetensors file") from None
        if not {"header", "crc32"} <= tensors.keys():
            raise ValueError("is not a dasgd checkpoint")
        if tensors.pop("crc32").tolist() != _crc32(tensors):
            raise ValueError("is damaged: its checksum does not match")
        try:
            header = json.loads(tensors.pop("header").numpy().tobytes())
            if 1 <= (version := header["format"]) <= FORMAT:
                return cls(upgraded(header, tensors), tensors)
        except (ValueError, LookupError, TypeError, AttributeError, RuntimeError):
            raise ValueError("has a header that cannot be read") from None
        raise ValueError(f"has format {version}, and this release reads up to {FORMAT}")


def _crc32(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total
