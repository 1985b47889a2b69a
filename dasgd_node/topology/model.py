"""The `model` section: what is trained."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator
from typing_extensions import Self

from dasgd_node.topology.fields import Count, Section, suggestion

# The name of a model or data that a Python program passes in.
GIVEN = "given"
# Trained values in the paper's networks on their own data, so that `check` can state traffic
# without importing torch.
PAPER_MODEL_SIZES = {"mnist-cnn": 76_170, "cifar10-cnn": 391_946, "cifar100-cnn": 1_679_876}
BUILT_IN_MODELS = ("linear", "logistic", "mlp", "tabular", "cnn", "small-cnn", *PAPER_MODEL_SIZES)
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


def is_hub_name(name: str | None) -> bool:
    """Whether it names a Hugging Face or timm model, on the Hub or in a folder."""
    return "/" in (name or "")


class Lora(Section):
    """Low-rank adapters, which are trained in place of a pretrained model's own weights."""

    rank: Count = Field(8, le=1024)
    alpha: Count | None = Field(None, description="The scale times the rank. Default: 2 x rank.")
    target_modules: Words | None = Field(
        None, description="The layers to adapt, or `all-linear`. Default: PEFT's for the model."
    )


class Model(Section):
    """A built-in or pretrained model by name, or the user's own."""

    name: str | None = Field(
        None,
        description="A built-in model, a torchvision classifier, or a Hugging Face or timm model "
        "as OWNER/NAME or ./FOLDER.",
    )
    factory: str | None = Field(None, description="`module:function`, () -> nn.Module.")
    pretrained: bool = Field(False, description="Start from torchvision's ImageNet weights.")
    weights: str | None = Field(None, description="Start from this .safetensors or .pt file.")
    freeze: Words | None = Field(
        None, description="Layers not to train, or `backbone` for all but the last."
    )

    lora: Lora | None = Field(None, description="Train adapters of this rank, and the head.")

    @property
    def from_hub(self) -> bool:
        return is_hub_name(self.name)

    @property
    def names_a_path(self) -> bool:
        """Whether the name can only be a folder's."""
        name = self.name or ""
        return self.from_hub and (name[0] in "./~" or name[-1] == "/" or name.count("/") > 1)

    def local_folder(self, base: Path) -> Path | None:
        """The folder that the name stands for, from `base`. One that exists outranks the Hub."""
        folder = base / Path(self.name or "").expanduser()
        return folder if self.names_a_path or (self.from_hub and folder.is_dir()) else None

    @field_validator("lora", mode="before", json_schema_input_type=Lora | int | bool)
    @classmethod
    def _rank_alone(cls, given: Any) -> Any:
        if str(given).lower() in ("true", "false"):
            return {} if str(given).lower() == "true" else None
        return given if isinstance(given, dict | Lora) else {"rank": given}

    @field_validator("name")
    @classmethod
    def _known(cls, given: str) -> str:
        if is_hub_name(given):
            return given
        known = (*BUILT_IN_MODELS, *TORCHVISION_MODELS, GIVEN)
        if (given := given.lower()) in known:
            return given
        mend = suggestion(given, known)
        if not mend.endswith("?"):
            mend = f"choose from {', '.join(BUILT_IN_MODELS)}, or torchvision's, such as resnet18"
        hub = "A Hugging Face or timm model is OWNER/NAME or ./FOLDER"
        raise ValueError(f"unknown model '{given}'; {mend}{'.' * (mend[-1] != '?')} {hub}")

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.name is None) == (self.factory is None):
            raise ValueError("give either `name` or `factory`")
        if self.lora and not self.from_hub:
            raise ValueError("`lora` is for a Hugging Face model, such as distilbert/distilgpt2")
        if self.from_hub and "pretrained" in self.model_fields_set and not self.pretrained:
            raise ValueError(f"{self.name} always starts from its weights; drop `pretrained`")
        if self.pretrained and not self.from_hub and self.name not in TORCHVISION_MODELS:
            raise ValueError("only torchvision's models are `pretrained`; give a `weights` file")
        if self.pretrained and self.weights:
            raise ValueError("give either `pretrained` or `weights`")
        return self
