"""The `data` section: where a peer's samples come from."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from dasgd_node.topology.fields import AnyCase, Count, Positive, Section

DataName = Literal["digits", "mnist", "fashion-mnist", "cifar10", "cifar100", "mushrooms"]
Partition = Literal["iid", "dirichlet", "by-class", "paper"]


class DataOptions(Section):
    """The keys of `data`. A peer may override any of them."""

    name: Annotated[DataName, AnyCase] | None = Field(None, description="A built-in kind of data.")
    factory: str | None = Field(
        None, description="`module:function`, (index, count) -> Dataset or (train, test)."
    )
    path: str | None = Field(None, description="A file or folder, from the topology's folder.")
    partition: Annotated[Partition, AnyCase] | None = Field(
        None, description="How peers share one data set. Public data sets default to iid."
    )
    alpha: Positive = Field(0.5, description="The concentration of the dirichlet partition.")
    limit: Count | None = Field(None, description="Use only this many samples of a public set.")


class Data(DataOptions):
    """A peer's complete data settings."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.factory is None):
            raise ValueError("give either `name` or `factory`")
        return self

    def overridden(self, own: DataOptions) -> "Data":
        """These settings with a peer's own on top."""
        changes = own.model_dump(exclude_unset=True)
        if "name" in changes or "factory" in changes:
            changes = {"name": None, "factory": None} | changes
        return Data.model_validate(self.model_dump(exclude_unset=True) | changes)
