"""Files of revoked keys: one beside the certificates, and one that each device keeps for itself."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from dasgd_node.errors import InputError

REVOKED = "revoked.json"
FORMAT = 1
# The SHA-256 digest of a public key.
Key = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _Revoked(BaseModel):
    format: int = Field(ge=1, le=FORMAT)
    keys: list[Key]


def read_revoked(path: Path) -> set[str]:
    """Without the file, no key is revoked."""
    try:
        return set(_Revoked.model_validate_json(path.read_bytes()).keys)
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValidationError:
        raise InputError(
            f"{path} is damaged or from a later release, and it lists revoked keys; restore it, "
            "or move it away if they may be let in again"
        ) from None


def revoked_file(keys: Iterable[str]) -> bytes:
    return _Revoked(format=FORMAT, keys=sorted(keys)).model_dump_json(indent=2).encode() + b"\n"
