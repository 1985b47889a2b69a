"""Parcels as protobuf frames, and back."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from google.protobuf.message import DecodeError

from dasgd_node.transport import node_pb2 as pb

# Small enough that a slow link still shows life well within the liveness timeout.
CHUNK_BYTES = 256 * 1024
MAX_FRAME_BYTES = 4 * 1024 * 1024
HEARTBEAT = b""
_CHUNK_TAG = 0x0A


class Misbehaviour(Exception):
    """A peer broke the protocol. The text completes "it ..."."""


@dataclass(frozen=True)
class Parcel:
    """What one peer sends a neighbour in one step of a collective call."""

    header: pb.Header
    data: np.ndarray


def parcel_frames(header: pb.Header, data: memoryview) -> list[bytes]:
    """Frames that carry `data`. Each chunk is written by hand, to copy it only once."""
    frames, tail = [], pb.Frame(header=header).SerializeToString()
    for start in range(0, max(len(data), 1), CHUNK_BYTES):
        chunk = data[start : start + CHUNK_BYTES]
        frames.append(b"".join((_chunk_prefix(len(chunk)), chunk, tail)))
        tail = b""
    return frames


def report_frame(reports: Iterable[pb.Report]) -> bytes:
    return pb.Frame(reports=reports).SerializeToString()


def parse(raw: bytes) -> tuple[pb.Frame, memoryview]:
    """A frame and its chunk. A chunk that leads the frame is not copied."""
    view, start, size = memoryview(raw), 0, 0
    if raw and raw[0] == _CHUNK_TAG:
        for place, byte in enumerate(raw[1:5]):
            size |= (byte & 0x7F) << (7 * place)
            if byte < 0x80:
                start = place + 2
                break
    try:
        if not start or start + size > len(raw):
            frame = pb.Frame.FromString(raw)
            return frame, memoryview(frame.chunk)
        return pb.Frame.FromString(raw[start + size :]), view[start : start + size]
    except DecodeError:
        raise Misbehaviour("sent a frame that is not protobuf") from None


def _chunk_prefix(size: int) -> bytes:
    prefix = [_CHUNK_TAG]
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes((*prefix, size))


class Assembler:
    """Joins one connection's chunks. A parcel that is cut short is never handed on."""

    def __init__(self) -> None:
        self._parcel: Parcel | None = None
        self._filled = 0

    def add(self, frame: pb.Frame, chunk: memoryview, limit: int) -> Parcel | None:
        """Take a frame, and return the parcel that it completes, if any."""
        if frame.HasField("header"):
            size = frame.header.size
            if self._parcel is not None:
                raise Misbehaviour("began a parcel inside another")
            if size > limit:
                raise Misbehaviour(f"announced {size:,} bytes where at most {limit:,} can be due")
            self._parcel, self._filled = Parcel(frame.header, np.empty(size, np.uint8)), 0
        elif not chunk:
            return None
        parcel, end = self._parcel, self._filled + len(chunk)
        if parcel is None or end > len(parcel.data):
            raise Misbehaviour("sent more bytes than it announced")
        parcel.data.data[self._filled : end] = chunk
        self._filled = end
        if end < len(parcel.data):
            return None
        self._parcel = None
        return parcel
