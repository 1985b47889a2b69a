"""All that a resume needs, as one safetensors file. A peer that is behind gets the same format."""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from pydantic import BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from dasgd_node.algorithm.state import Progress
from dasgd_node.data.spec import DataSpec

FORMAT = 2
Scores = dict[str, float]


class Ledger(BaseModel):
    """The run's history, which is the same at every peer that is up to date."""

    model_config = ConfigDict(allow_inf_nan=False)

    terms: DataSpec
    run: str = ""
    # Counts the changes of state. With the view of the last one, it names a state.
    commits: int = 0
    view: int = 0
    # The peers whose gradients the trackers have summed since iteration `since`.
    members: list[str] = []
    since: int = 0
    took_part_before: dict[str, int] = {}
    scores: Scores = {}
    finished: bool = False

    def took_part(self, iteration: int) -> dict[str, int]:
        """For each peer, the iterations in which its data counted."""
        return {
            peer: self.took_part_before.get(peer, 0)
            + (iteration - self.since) * (peer in self.members)
            for peer in self.terms.samples
        }


class Own(BaseModel):
    """What belongs to one peer alone."""

    peer: str
    settings: dict[str, str]
    # False from taking a neighbour's state until the trackers have been started again.
    tracking: bool = False
    seconds: float = 0
    gradient_seconds: float = 0
    waiting_seconds: float = 0
    bytes_sent: int = 0
    metrics_bytes: int = 0


class Header(BaseModel):
    format: int = FORMAT
    ledger: Ledger
    progress: Progress
    own: Own | None = None


@dataclass(frozen=True)
class Record:
    """Tensors are named `kind/name`."""

    header: Header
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
        text = bytearray(self.header.model_dump_json().encode())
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
        text = tensors.pop("header").numpy().tobytes()
        try:
            if not 1 <= (version := json.loads(text)["format"]) <= FORMAT:
                raise ValueError(f"has format {version}, and this release reads up to {FORMAT}")
            if version == 1 and "shared/momentum" in tensors:
                tensors["shared/average"] = tensors["shared/x"]
            return cls(Header.model_validate_json(text), tensors)
        except (ValidationError, KeyError, TypeError, RecursionError):
            raise ValueError("has a header that cannot be read") from None


def _crc32(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return total
