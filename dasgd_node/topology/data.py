"""The `data` section: where a peer's samples come from."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator
from typing_extensions import Self

from dasgd_node.topology.fields import AnyCase, Count, Positive, Section
from dasgd_node.topology.model import GIVEN, Words

DataName = Literal[
    "csv",
    "text",
    "image-folder",
    "npz",
    "digits",
    "mnist",
    "fashion-mnist",
    "cifar10",
    "cifar100",
    "mushrooms",
    "given",
]
Partition = Literal["iid", "dirichlet", "by-class", "paper"]
TaskKind = Literal["classification", "regression", "survival", "anomaly"]
Decimal = Literal["point", "comma"]
Augmentation = Literal["none", "crop", "flip", "standard"]
Side = Annotated[int, Field(ge=1, le=4096)]

ROW_KINDS = ("csv", "text")
FILE_KINDS = (*ROW_KINDS, "image-folder", "npz")
_IMAGE_SETS = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")
# The kinds of data that read each key. Any other would ignore it without a word.
_READERS = {
    **dict.fromkeys(("columns", "categorical", "ignore", "event"), ("csv",)),
    **dict.fromkeys(("missing", "decimal", "text", "max_length"), ROW_KINDS),
    **dict.fromkeys(("header", "encoding", "accept", "time"), ROW_KINDS),
    **dict.fromkeys(("target", "task", "group"), (*ROW_KINDS, "npz")),
    **dict.fromkeys(("test", "match_case"), FILE_KINDS),
    **dict.fromkeys(("image_size", "channels"), ("image-folder",)),
    "classes": (*FILE_KINDS, "factory", GIVEN),
    "augment": ("image-folder", "npz", *_IMAGE_SETS),
    "workers": ("image-folder", "factory", GIVEN),
}


class DataOptions(Section):
    """The keys of `data`. A peer may override any of them."""

    name: Annotated[DataName, AnyCase] | None = Field(None, description="A built-in kind of data.")
    factory: str | None = Field(
        None, description="`module:function`, (index, count) -> Dataset or (train, test)."
    )
    path: str | None = Field(None, description="A file or folder, from the topology's folder.")
    test: str | None = Field(None, description="A file or folder like `path`, only for scoring.")
    target: str | list[str] | None = Field(
        None, description="The column or array to predict, or several columns of a table."
    )
    event: str | None = Field(
        None, description="For survival, the column that says whether `target` ended in the event."
    )
    time: str | None = Field(None, description="The column by which the latest rows are held out.")
    text: Words | None = Field(
        None, min_length=1, max_length=2, description="The column of text, or a pair of them."
    )
    max_length: int | None = Field(None, ge=4, description="Tokens a text. Default: 128.")
    task: Annotated[TaskKind, AnyCase] | None = Field(None, description="Default: from the target.")
    classes: Words | None = Field(None, description="The classes. Default: from the data.")
    group: str | None = Field(
        None, description="The column or array that identifies a person, or `none`."
    )
    header: bool | None = Field(None, description="False numbers a file's columns from 1.")
    encoding: str | None = Field(None, description="Of a text file. Default: from its bytes.")
    columns: Words | None = Field(None, min_length=1, description="The only columns to use.")
    accept: Words | None = Field(
        None, description="Columns whose values are right, however they differ or look."
    )
    categorical: Words | None = Field(None, description="Columns to read as categories.")
    ignore: Words | None = Field(None, description="Columns to leave out.")
    missing: Words | None = Field(None, description="What stands for a missing value.")
    decimal: Annotated[Decimal, AnyCase] | None = Field(None, description="The decimal mark.")
    match_case: bool | None = Field(None, description="Whether `A` and `a` are two categories.")
    image_size: tuple[Side, Side] | None = Field(None, description="A side, or [height, width].")
    channels: int | None = Field(None, description="1 reads images as grey. Default: 3.")
    augment: Annotated[Augmentation, AnyCase] | None = Field(
        None, description="Random changes to training images; `standard` is crop and flip."
    )
    workers: int | None = Field(None, ge=0, le=64, description="Readers beside the training.")
    partition: Annotated[Partition, AnyCase] | None = Field(
        None, description="How peers that hold the same data split it. Default: iid."
    )
    alpha: Positive = Field(0.5, description="The concentration of the dirichlet partition.")
    limit: Count | None = Field(None, description="Use only this many training samples.")

    @field_validator("target", mode="wrap")
    @classmethod
    def _one_or_several(cls, given: Any, check: Any) -> Any:
        try:
            target = check(given)
        except ValueError:
            raise ValueError("give a name, or a list of names") from None
        return target if isinstance(target, str) or len(target) > 1 else next(iter(target), None)

    @field_validator("image_size", mode="before", json_schema_input_type=Side | list[Side])
    @classmethod
    def _square(cls, given: Any) -> Any:
        return given if isinstance(given, list | tuple) else (given, given)

    @field_validator("augment", mode="before", json_schema_input_type=Augmentation | bool)
    @classmethod
    def _switch(cls, given: Any) -> Any:
        return {"true": "standard", "false": "none"}.get(str(given).lower(), given)

    @field_validator("classes", mode="before", json_schema_input_type=str | list[str | int])
    @classmethod
    def _no_switches(cls, given: Any) -> Any:
        if isinstance(given, list) and any(isinstance(name, bool) for name in given):
            raise ValueError('put quotes around words such as "yes" and "true"')
        return given

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, given: str) -> str:
        try:
            "text".encode(given)
        except (LookupError, ValueError):
            raise ValueError(f"unknown encoding '{given}'; try utf-8 or windows-1252") from None
        return given

    @field_validator("channels")
    @classmethod
    def _grey_or_colour(cls, given: int) -> int:
        if given not in (1, 3):
            raise ValueError(f"must be 1 (grey) or 3 (colour), not {given}")
        return given


class Data(DataOptions):
    """A peer's complete data settings."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.name is None) == (self.factory is None):
            raise ValueError("give either `name` or `factory`")
        kind = self.name or "factory"
        for key, readers in _READERS.items():
            if getattr(self, key) is not None and kind not in readers:
                raise ValueError(f"`{key}` is for {', '.join(readers)} data, not {kind}; drop it")
        self._require_whole_task(kind)
        targets = list(map(str.lower, self.targets))
        if any(text.lower() in targets for text in self.text or []):
            raise ValueError("`target` cannot be the `text`; drop it to train a language model")
        if self.classes is not None and self.task == "regression":
            raise ValueError("a regression has no `classes`; drop one of the two keys")
        if self.classes is not None and not 2 <= len(set(self.classes)) == len(self.classes):
            raise ValueError("`classes` must name two or more classes, each once")
        if self.group and self.group.lower() in targets:
            raise ValueError("`group` identifies a person, so it cannot be the `target`")
        named = [name.lower() for name in self.named_columns]
        if twice := next((name for name in named if named.count(name) > 1), None):
            raise ValueError(
                f"the column '{twice}' comes twice under `target`, `event`, `time` and `group`; "
                "give it one use"
            )
        return self

    def _require_whole_task(self, kind: str) -> None:
        several = len(self.targets) > 1
        if kind != "csv" and (several or self.task in ("survival", "anomaly")):
            what = "several targets are" if several else f"`task: {self.task}` is"
            raise ValueError(f"{what} for csv data, not {kind}")
        if self.event or self.task == "survival":
            if not self.event or len(self.targets) != 1:
                raise ValueError(
                    "survival needs `target`, the one column with the time until the event or the "
                    "end of follow-up, and `event`, the column that says which of the two it was"
                )
            if self.classes or self.task not in (None, "survival"):
                raise ValueError("`event` makes the task survival; drop `task` and `classes`")
        elif self.task == "anomaly":
            if self.target or self.classes or self.partition not in (None, "iid"):
                raise ValueError(
                    "`task: anomaly` takes no `target`, `classes` or uneven `partition`; "
                    "list a column of known anomalies under `ignore`"
                )
        elif kind == "csv" and not (self.target or self.text):
            raise ValueError(
                "csv data needs `target`, the column to predict, "
                "or `task: anomaly` to score how unusual each row is"
            )
        if several and self.classes:
            raise ValueError("several targets are quantities or yes/no columns; drop `classes`")

    @property
    def targets(self) -> list[str]:
        return self.target if isinstance(self.target, list) else list(filter(None, [self.target]))

    @property
    def named_columns(self) -> list[str]:
        """Those that have another use than as an input."""
        return [*self.targets, *filter(None, [self.event, self.time, self.group_name])]

    @property
    def own_loss_key(self) -> str | None:
        """The key that fixes the loss, if one does, as messages name it."""
        return "`event`" if self.event else "`task: anomaly`" if self.task == "anomaly" else None

    @property
    def group_name(self) -> str | None:
        """The column or array that `group` names, if it names one."""
        return None if (self.group or "none").lower() == "none" else self.group

    @property
    def is_public(self) -> bool:
        return self.name not in (None, GIVEN, *FILE_KINDS)

    def overridden(self, own: DataOptions | None) -> "Data":
        """These settings with a peer's own on top. Only here is it known that a path is lacking."""
        changes = own.model_dump(exclude_unset=True) if own else {}
        common = self.model_dump(exclude_unset=True)
        if "name" in changes or "factory" in changes:
            kind = changes.get("name", "factory")
            common = {key: v for key, v in common.items() if kind in _READERS.get(key, (kind,))}
            changes = {"name": None, "factory": None} | changes
        return _Complete.model_validate(common | changes)


class _Complete(Data):
    @model_validator(mode="after")
    def _has_a_path(self) -> Self:
        if self.name in FILE_KINDS and not self.path:
            raise ValueError(f"{self.name} data needs `path`, under `data` or under each peer")
        if self.name in ROW_KINDS and not self.target and self.task != "anomaly":
            uneven = self.partition not in (None, "iid")
            if self.task or self.classes or uneven or len(self.text or []) > 1:
                raise ValueError(
                    "without `target` a language model is trained, which takes one `text` column "
                    "and no `task`, `classes` or uneven `partition`; name the column to predict"
                )
        return self
