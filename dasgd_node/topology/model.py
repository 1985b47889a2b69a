"""The `model` section: what is trained."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from dasgd_node.topology.fields import AnyCase, Section, suggestion

# The name of a model or data that a Python program passes in.
GIVEN = "given"
# Trained values in the paper's networks on their own data, so that `check` can state traffic
# without importing torch.
PAPER_MODEL_SIZES = {"mnist-cnn": 76_170, "cifar10-cnn": 391_946, "cifar100-cnn": 1_679_876}
BUILT_IN_MODELS = ("linear", "logistic", "mlp", "cnn", "small-cnn", *PAPER_MODEL_SIZES)
# Listed for the same reason. A test compares them with the installed torchvision's.
_FAMILIES = {
    "": "alexnet googlenet inception_v3 maxvit_t",
    "convnext_": "tiny small base large",
    "densenet": "121 161 169 201",
    "efficientnet_": "b0 b1 b2 b3 b4 b5 b6 b7 v2_s v2_m v2_l",
    "mnasnet": "0_5 0_75 1_0 1_3",
    "mobilenet_": "v2 v3_small v3_large",
    "regnet_x_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf",
    "regnet_y_": "400mf 800mf 1_6gf 3_2gf 8gf 16gf 32gf 128gf",
    "resnet": "18 34 50 101 152",
    "resnext": "50_32x4d 101_32x8d 101_64x4d",
    "shufflenet_v2_": "x0_5 x1_0 x1_5 x2_0",
    "squeezenet": "1_0 1_1",
    "swin_": "t s b v2_t v2_s v2_b",
    "vgg": "11 13 16 19 11_bn 13_bn 16_bn 19_bn",
    "vit_": "b_16 b_32 l_16 l_32 h_14",
    "wide_resnet": "50_2 101_2",
}
TORCHVISION_MODELS = tuple(stem + end for stem, ends in _FAMILIES.items() for end in ends.split())


def _listed(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


Words = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | list[str])]


class Model(Section):
    """A built-in model by name, or the user's own."""

    name: Annotated[str, AnyCase] | None = Field(
        None, description="A built-in model, or a torchvision classifier."
    )
    factory: str | None = Field(None, description="`module:function`, () -> nn.Module.")
    pretrained: bool = Field(False, description="Start from torchvision's ImageNet weights.")
    weights: str | None = Field(None, description="Start from this .safetensors or .pt file.")
    freeze: Words | None = Field(
        None, description="Layers not to train, or `backbone` for all but the last."
    )

    @field_validator("name")
    @classmethod
    def _known(cls, given: str) -> str:
        known = (*BUILT_IN_MODELS, *TORCHVISION_MODELS, GIVEN)
        if given in known:
            return given
        mend = suggestion(given, known)
        if not mend.endswith("?"):
            mend = f"choose from {', '.join(BUILT_IN_MODELS)}, or torchvision's, such as resnet18"
        raise ValueError(f"unknown model '{given}'; {mend}")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.factory is None):
            raise ValueError("give either `name` or `factory`")
        if self.pretrained and self.name not in TORCHVISION_MODELS:
            raise ValueError("only torchvision's models are `pretrained`; give a `weights` file")
        if self.pretrained and self.weights:
            raise ValueError("give either `pretrained` or `weights`")
        return self
