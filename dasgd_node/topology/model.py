"""The `model` section: what is trained."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from dasgd_node.topology.fields import AnyCase, Section

# Trained values in the paper's networks on their own data, so that `check` can state traffic
# without importing torch.
PAPER_MODEL_SIZES = {"mnist-cnn": 76_170, "cifar10-cnn": 391_946, "cifar100-cnn": 1_679_876}


class Model(Section):
    """A built-in model by name, or the user's own."""

    name: Annotated[str, AnyCase] | None = Field(None, description="A built-in model.")
    factory: str | None = Field(None, description="`module:function`, () -> nn.Module.")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.factory is None):
            raise ValueError("give either `name` or `factory`")
        return self
