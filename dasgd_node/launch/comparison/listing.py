"""comparison.json: the cases of a comparison, and the folder of every planned run."""

from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Literal

from pydantic import BaseModel, Field, JsonValue, ValidationError, field_validator
from typing_extensions import Self

from dasgd_node.errors import StorageError
from dasgd_node.node.folder import replace_json, storing

LISTING = "comparison.json"
MAX_RUNS = 1000
MAX_BYTES = 16 << 20


class ListedRun(BaseModel):
    """The folder is missing until the run starts, and has a summary.json once it has finished."""

    seed: int
    folder: str

    @field_validator("folder")
    @classmethod
    def _inside(cls, given: str) -> str:
        for path in (PurePosixPath(given), PureWindowsPath(given)):
            if path.anchor or ".." in path.parts or not path.parts or "\0" in given:
                raise ValueError("must be a folder inside the comparison's")
        return given


class ListedCase(BaseModel):
    """`settings` holds the dotted keys in which the case departs from the topology file."""

    label: str
    settings: dict[str, JsonValue]
    runs: list[ListedRun] = Field(max_length=MAX_RUNS)


class Listing(BaseModel):
    """Two cases with the same settings list the same folders."""

    format: Literal[1] = 1
    cases: list[ListedCase] = Field(max_length=MAX_RUNS)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / LISTING
        with storing(path, "read"), path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise StorageError(f"{path} is larger than the 16 MiB that it may be")
        try:
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}".removeprefix(": ")
            raise StorageError(f"{path} is not a list of compared runs ({why})") from None

    def write(self, folder: Path) -> None:
        replace_json(folder / LISTING, self.model_dump())
