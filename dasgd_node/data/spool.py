"""A stream of samples, copied to disk once so that any of them can be read again."""

import itertools
import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Iterable
from typing import Any

from dasgd_node.data.packing import pack
from dasgd_node.errors import InputError

MAX_SAMPLES = 20_000_000
# The share of the free disk space that a stream may take.
DISK_SHARE = 0.5


class Spool:
    """Shuffling, holding out and resuming all need samples by number, which a stream lacks."""

    def __init__(self, stream: Iterable[Any], limit: int | None) -> None:
        self._file = tempfile.TemporaryFile(prefix="dasgd-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        room = DISK_SHARE * shutil.disk_usage(folder := tempfile.gettempdir()).free
        for sample in itertools.islice(stream, limit):
            self._starts.append(self._file.tell())
            self._file.write(pack(sample))
            if len(self._starts) > MAX_SAMPLES or self._starts[-1] > room:
                raise InputError(
                    f"the stream has over {MAX_SAMPLES:,} samples or would fill {folder}; "
                    "set data.limit, or point TMPDIR at a larger disk"
                )

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, row: int) -> Any:
        self._file.seek(self._starts[row])
        return pickle.load(self._file)
