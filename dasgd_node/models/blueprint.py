"""From the `model` section to a module: building it, loading weights and freezing layers."""

import inspect
import logging
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock
from torch import Tensor, nn

from dasgd_node.data.card import CARD, MODEL, Card
from dasgd_node.data.earlier import class_sources
from dasgd_node.data.factories import load_function
from dasgd_node.data.seeds import seed_everything
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.built_in import Shape, named_model
from dasgd_node.models.growing import with_classes, with_inputs
from dasgd_node.models.normalisation import match_saved_norms
from dasgd_node.models.pretrained import Pretrained
from dasgd_node.topology.fields import suggestion
from dasgd_node.topology.model import GIVEN, Model

log = logging.getLogger("dasgd")

BACKBONE = "backbone"
_SIZES = ("shape", "outputs")


class Blueprint:
    """Reads all that the model needs at once, and builds it when the data's sizes are known."""

    def __init__(
        self,
        spec: Model,
        folder: Path,
        given: nn.Module | None = None,
        start_from: Path | None = None,
    ) -> None:
        """The model in the peer's folder `start_from` outranks the weights that `spec` names."""
        self._spec, self._given = spec, given
        if given is None and spec.name == GIVEN:
            raise InputError("`model: given` is for the Python API; name a model or a factory")
        self._factory = (
            load_function(spec.factory, folder) if spec.factory and given is None else None
        )
        asked = inspect.signature(self._factory).parameters if self._factory else {}
        self._asked = [
            n for n in _SIZES if n in asked and asked[n].default is inspect.Parameter.empty
        ]
        self.needs_sizes = given is None and (self._factory is None or bool(self._asked))
        self._pretrained = Pretrained(spec, folder) if spec.from_hub and given is None else None
        self._weights: Mapping[str, Tensor] | None = None
        self._origin = f"the pretrained {spec.name}"
        # The card of the run that the weights are from, if it lies beside them.
        self.earlier: Card | None = None
        if start_from or spec.weights:
            named = folder / Path(spec.weights or "").expanduser()
            path = start_from / MODEL if start_from else named
            self._weights, self._origin = read_weights(path), str(path)
            if (card := path.with_suffix(".json")).name == CARD and card.exists():
                self.earlier = Card.read(card.parent)
        elif spec.pretrained and not spec.from_hub:
            self._weights = pretrained_weights(str(spec.name))

    @property
    def grows(self) -> bool:
        """Whether the model is built to fit both the data's inputs and its classes."""
        return self.needs_sizes and (self._factory is None or len(self._asked) == len(_SIZES))

    @property
    def files(self) -> dict[str, bytes]:
        """What a run's folder must keep to rebuild a pretrained model, once that is built."""
        return self._pretrained.files if self._pretrained else {}

    def build(
        self,
        seed: int,
        shape: Shape | None = None,
        outputs: int | None = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> nn.Module:
        preprocessing = preprocessing or {}
        sources = self._input_sources(preprocessing)
        wider = self._fresh(seed, [len(sources) + 1], outputs, preprocessing) if sources else None
        model = self._fresh(seed, shape, outputs, preprocessing)
        if (saved := self._weights) is not None:
            own = model.state_dict(keep_vars=True)
            if wider:
                saved = with_inputs(saved, own, wider.state_dict(), sources)
            earlier = self.earlier if self.grows else None
            if earlier and outputs and (classes := class_sources(earlier, preprocessing, outputs)):
                head = _last_layer(model)
                saved = with_classes(saved, {n: t for n, t in own.items() if t in head}, classes)
            load_weights(model, saved, self._origin)
        freeze(model, self._spec.freeze or [])
        return model

    def named(
        self, name: str, shape: Shape | None, outputs: int | None, preprocessing: Mapping[str, Any]
    ) -> nn.Module:
        """What a built-in or torchvision model's name stands for. A task may have its own."""
        return named_model(name, shape, outputs)

    def _fresh(
        self, seed: int, shape: Shape | None, outputs: int | None, preprocessing: Mapping[str, Any]
    ) -> nn.Module:
        spec, model = self._spec, self._given
        seed_everything(seed)
        if self._factory:
            sizes = {"shape": shape and tuple(shape), "outputs": outputs}
            with blaming(f"the model factory {spec.factory} failed"):
                model = self._factory(**{name: sizes[name] for name in self._asked})
            if not isinstance(model, nn.Module):
                raise InputError(f"{spec.factory} must return an nn.Module")
        elif self._pretrained:
            model = self._pretrained.build(shape, outputs, preprocessing)
        elif model is None:
            model = self.named(str(spec.name), shape, outputs, preprocessing)
        return model

    def _input_sources(self, preprocessing: Mapping[str, Any]) -> list[int]:
        """Each input's place in the earlier run's model, if both read tables and they differ."""
        both = [preprocessing.get("inputs"), self.earlier and self.earlier.inputs]
        if not (self.grows and all(inputs and inputs.get("kind") == "table" for inputs in both)):
            return []
        # Only tables need Arrow.
        from dasgd_node.data.table_encoding import TableEncoding

        with blaming(f"the {CARD} beside {self._origin} is damaged"):
            now, then = map(TableEncoding.model_validate, both)
        sources = now.sources_in(then)
        return [] if sources == then.sources_in(then) else sources


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state_dict from a safetensors file or from `torch.save`. No code in the file is run."""
    if not path.is_file():
        raise InputError(f"cannot read the weights {path}: there is no such file")
    try:
        if path.suffix.lower() == ".safetensors":
            return safetensors.torch.load_file(path)
        saved = torch.load(path, map_location="cpu", weights_only=True)
        for key in ("state_dict", "model_state_dict", "model"):
            saved = saved[key] if isinstance(saved.get(key), Mapping) else saved
        return {name: tensor.detach() for name, tensor in saved.items()}
    except Exception:
        raise InputError(
            f"{path} is damaged or holds no plain state_dict; "
            "save one with torch.save(model.state_dict(), path)"
        ) from None


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """The default ImageNet weights, which torchvision downloads once and keeps."""
    from torchvision.models import get_model

    try:
        (cache := Path(torch.hub.get_dir())).mkdir(parents=True, exist_ok=True)
        # Local peers start together, and only one of them should download.
        with FileLock(cache / ".download.lock", timeout=3600):
            return dict(get_model(name, weights="DEFAULT", progress=False).state_dict())
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot get the pretrained weights of {name} ({error}); "
            "fetch them on another machine and name the file in model.weights"
        ) from None


def load_weights(model: nn.Module, saved: Mapping[str, Tensor], origin: str) -> None:
    """Load every tensor, but keep a new last layer if the saved one has other outputs."""
    for wrapper in ("module.", "_orig_mod."):
        if not any(name.startswith(wrapper) for name in model.state_dict()):
            saved = {name.removeprefix(wrapper): tensor for name, tensor in saved.items()}
    with blaming(f"{origin} does not fit the model"):
        match_saved_norms(model, saved)
    own = model.state_dict(keep_vars=True)
    head, first = _last_layer(model), next(iter(own), None)
    fitting = {}
    for name, tensor in own.items():
        if (found := saved.get(name)) is None:
            continue
        if name == first and found.ndim == tensor.ndim == 4 and tensor.shape[1] == 1:
            # Filters for colour answer a grey image as their sum does.
            found = found.sum(1, keepdim=True)
        if found.shape == tensor.shape:
            fitting[name] = found
        elif tensor not in head or found.shape[1:] != tensor.shape[1:]:
            shapes = f"{tuple(found.shape)} there, {tuple(tensor.shape)} in the model"
            raise InputError(f"{origin} does not fit the model: '{name}' is {shapes}")
    # Tied weights may be saved under only one of their names.
    loaded = {own[name] for name in fitting}
    new = [n for n, t in own.items() if t not in loaded and not n.endswith("num_batches_tracked")]
    # Some of torchvision's weights include auxiliary heads, which only their training used.
    spare = [name for name in saved if name not in own and not name.lower().startswith("aux")]
    if lacking := [name for name in new if own[name] not in head or not loaded]:
        raise InputError(f"{origin} does not fit the model: it has no '{lacking[0]}'")
    if spare and not new:
        raise InputError(f"{origin} does not fit the model, which has no '{spare[0]}'")
    if new:
        log.info("%s has another last layer, so %s start afresh", origin, " and ".join(new))
    model.load_state_dict(fitting, strict=False)


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Stop training the layers or parameters that `patterns` name."""
    named = dict(model.named_parameters(remove_duplicate=False))
    for pattern in patterns:
        chosen = [p for name, p in named.items() if fnmatchcase(f"{name}.", f"{pattern}.*")]
        if pattern == BACKBONE and not chosen:
            head = _last_layer(model)
            chosen = [parameter for parameter in named.values() if parameter not in head]
        elif not chosen:
            layers = [BACKBONE, *dict.fromkeys(name.partition(".")[0] for name in named)]
            raise InputError(
                f"model.freeze: no layer is '{pattern}'; {suggestion(pattern, layers)}"
            )
        for parameter in chosen:
            parameter.requires_grad_(False)


def _last_layer(model: nn.Module) -> set[Tensor]:
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    return set(layers[-1].parameters()) if layers else set()
