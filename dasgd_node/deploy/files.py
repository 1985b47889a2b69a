"""Writing files that may hold secrets."""

import os
from pathlib import Path


def write_private(path: Path, content: bytes) -> None:
    """Make a file that only its owner can ever have read. An existing one is an error."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
