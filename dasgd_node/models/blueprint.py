"""From the `model` section to a module."""

import inspect
from pathlib import Path

from torch import nn

from dasgd_node.data.factories import load_function
from dasgd_node.data.seeds import seed_everything
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.built_in import Shape, named_model
from dasgd_node.models.weights import freeze, load_weights, pretrained_weights, read_weights
from dasgd_node.topology.model import GIVEN, Model

_SIZES = ("shape", "outputs")


class Blueprint:
    """Reads all that the model needs at once, and builds it when the data's sizes are known."""

    def __init__(self, spec: Model, folder: Path, given: nn.Module | None = None) -> None:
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
        self._weights = None
        if spec.weights:
            self._weights = read_weights(folder / Path(spec.weights).expanduser())
        elif spec.pretrained:
            self._weights = pretrained_weights(str(spec.name))

    def build(self, seed: int, shape: Shape | None = None, outputs: int | None = None) -> nn.Module:
        spec, model = self._spec, self._given
        seed_everything(seed)
        if self._factory:
            sizes = {"shape": shape and tuple(shape), "outputs": outputs}
            with blaming(f"the model factory {spec.factory} failed"):
                model = self._factory(**{name: sizes[name] for name in self._asked})
            if not isinstance(model, nn.Module):
                raise InputError(f"{spec.factory} must return an nn.Module")
        elif model is None:
            model = named_model(str(spec.name), shape, outputs)
        if self._weights is not None:
            load_weights(model, self._weights, spec.weights or f"the pretrained {spec.name}")
        freeze(model, spec.freeze or [])
        return model
