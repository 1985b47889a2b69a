"""The files of a Hugging Face or timm model, from the Hub or from a folder."""

import importlib.util
import json
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from dasgd_node.errors import InputError, blaming
from dasgd_node.topology.model import Model

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
# Settings, vocabularies and weights. No code and no pickle is downloaded.
_WANTED = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors", "model-*.safetensors"]
# transformers patches torch while it builds a model, so peers that are threads take turns.
_LOADING = threading.RLock()


def require_extra() -> None:
    for package in ("huggingface_hub", "transformers", "peft", "timm"):
        if importlib.util.find_spec(package) is None:
            raise InputError(
                f"Hugging Face and timm models need the package {package}; in dasgd-node's "
                "folder, run pip install '.[huggingface]'"
            )


@contextmanager
def loading(what: str) -> Iterator[None]:
    """Report a failure as `what`, and hold back the libraries' progress bars and advice."""
    with _LOADING:
        require_extra()
        from transformers.utils import logging

        level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        try:
            with warnings.catch_warnings(), blaming(what):
                warnings.simplefilter("ignore")
                logging.disable_progress_bar()
                yield
        finally:
            logging.set_verbosity(level)
            if bars:
                logging.enable_progress_bar()


class ModelFiles:
    """A folder that `save_pretrained` or timm wrote. `name` is what the user calls it."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder = name, folder
        if not (folder / CONFIG).is_file():
            raise InputError(f"{name} is no transformers or timm model: it has no {CONFIG}")
        with blaming(f"{folder / CONFIG} is damaged"):
            self.config: dict[str, Any] = dict(json.loads((folder / CONFIG).read_bytes()))

    @classmethod
    def find(cls, model: Model, base: Path) -> "ModelFiles":
        """The model that a topology in the folder `base` names. It is downloaded once."""
        name = str(model.name)
        require_extra()
        folder = model.local_folder(base) or _downloaded(name)
        if not folder.is_dir():
            raise InputError(f"cannot read the model {name}: there is no folder {folder}")
        if (folder / ADAPTER_CONFIG).exists():
            raise InputError(
                f"{name} is an adapter; name a whole model, as `dasgd export --merge` writes"
            )
        files = cls(name, folder)
        if not any((folder / weights).is_file() for weights in _WEIGHTS):
            raise InputError(
                f"{name} has no {_WEIGHTS[0]}, and other formats are not read, as they can hold "
                "code; if you trust it, load it yourself and name a copy from `save_pretrained`"
            )
        return files

    @property
    def is_timm(self) -> bool:
        return "architecture" in self.config

    def image_inputs(self) -> tuple[list[int], list[float], list[float]]:
        """A timm model's channels, height and width, and each channel's mean and deviation."""
        if not self.is_timm:
            raise InputError(
                f"{self.name} is no timm model; for pictures, name one such as "
                "timm/resnet18.a1_in1k"
            )
        with blaming(f"{self.name} does not say how it reads pictures"):
            stated = self.config.get("pretrained_cfg", self.config)
            return list(stated["input_size"]), list(stated["mean"]), list(stated["std"])

    def text_config(self) -> Any:
        if self.is_timm:
            raise InputError(f"{self.name} is a model for pictures, and cannot read text")
        with loading(f"cannot read the settings of {self.name}"):
            from transformers import CONFIG_MAPPING, AutoConfig

            if (kind := self.config.get("model_type")) not in CONFIG_MAPPING:
                raise InputError(
                    f"transformers has no model of the type '{kind}', and code that comes with "
                    f"{self.name} is never run; upgrade transformers, or use model.factory"
                )
            if self.config.get("quantization_config"):
                raise InputError(f"{self.name} is quantised; name the model that it was made from")
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)

    def tokenizer(self) -> Any:
        """It pads on the right, with the end-of-text token if it has no other for that."""
        with loading(f"cannot read the tokenizer of {self.name}"):
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(
                self.folder, trust_remote_code=False, padding_side="right"
            )
        # Without its files, a tokenizer comes out knowing only its special tokens.
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{self.name} has no tokenizer; save one into {self.folder}")
        if tokenizer.pad_token is None:
            if tokenizer.eos_token is None:
                raise InputError(f"the tokenizer of {self.name} has no token to pad with")
            tokenizer.pad_token = tokenizer.eos_token
        return tokenizer


@cache
def _downloaded(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    with loading(f"cannot download the model {name}"):
        try:
            return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns="*/*"))
        except errors.GatedRepoError:
            why = "accept its terms on its page, and set HF_TOKEN"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            why = "neither a folder nor the Hub has it; check the name, or set HF_TOKEN if private"
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            refusal = getattr(error, "response", getattr(error.__cause__, "response", None))
            if refusal is not None:
                why = f"the Hub answers {refusal.status_code}; check the name, and HF_TOKEN"
            else:
                offline = " (HF_HUB_OFFLINE is set)" * ("HF_HUB_OFFLINE" in os.environ)
                why = (
                    f"the Hub cannot be reached{offline}, and this device has no copy; "
                    "download it elsewhere and name its folder"
                )
    raise InputError(f"cannot get the model {name}: {why}")
