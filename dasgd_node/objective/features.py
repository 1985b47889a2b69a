"""What a model's last layer takes in, seen from beside its training pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd


@contextmanager
def last_layer_input(model: nn.Module) -> Iterator[list[Tensor]]:
    """A list that ends up holding that input as (rows, features), or nothing if none was seen.

    Only layers whose input has as many rows as the first one's count. That passes over a
    detector's heads, whose boxes are others after any step.
    """
    seen: list[Tensor] = []

    def note(layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        given = inputs[0] if inputs else None
        # Gradient checkpointing runs earlier layers again during the backward pass.
        if not isinstance(given, Tensor) or torch._C._current_graph_task_id() != -1:
            return
        usable = given.is_floating_point() and given.ndim > 1 and given.layout == torch.strided
        if usable and not given.is_nested and (not seen or len(given) == len(seen[0])):
            seen[:] = [given.detach().movedim(1 if isinstance(layer, _ConvNd) else -1, -1)]

    with ExitStack() as hooks:
        for layer in filter(_multiplies, model.modules()):
            hooks.enter_context(layer.register_forward_pre_hook(note))
        yield seen
    seen[:] = [features.flatten(0, -2).to(torch.float32, copy=True) for features in seen]


def _multiplies(layer: nn.Module) -> bool:
    if isinstance(layer, torch.jit.ScriptModule):
        return False
    weight = layer._parameters.get("weight")
    return isinstance(layer, nn.Linear | _ConvNd) or (weight is not None and weight.ndim > 1)
