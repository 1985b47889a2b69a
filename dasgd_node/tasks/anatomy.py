"""What one trial pass shows about a model."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from dasgd_node.tasks.batches import Batch


@dataclass(frozen=True)
class Anatomy:
    """`hidden` are the trained matrices and filters but for embeddings and the last layer."""

    hidden: list[nn.Parameter]
    # The layer whose result the model returns, if that is a Linear one.
    output_layer: nn.Linear | None
    multiplications: int


def matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), math.prod(parameter.shape[1:])


def examine(model: nn.Module, batch: Batch) -> Anatomy:
    """Run the model once, in evaluation mode so that it learns nothing from the trial."""
    calls: list[tuple[Any, int]] = []
    last: list[Tensor] = []

    def record(layer: Any, _: Any, result: Tensor) -> None:
        calls.append((layer, result.numel() * matrix_shape(layer.weight)[1]))
        last[:] = [result.detach().clone()]

    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | _ConvNd)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        output = batch.through(model.eval())
    finally:
        for hook in hooks:
            hook.remove()
    final = calls[-1][0] if calls else None
    returns_it = (
        isinstance(final, nn.Linear)
        and isinstance(output, Tensor)
        and torch.equal(output.flatten(), last[0].flatten())
    )
    tables = [m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    outer = {id(weight) for weight in tables} | ({id(final.weight)} if final else set())
    owners = nn.Linear | _ConvNd | nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
    hidden = {
        id(parameter): parameter
        for module in model.modules()
        if isinstance(module, owners)
        for parameter in module.parameters(recurse=False)
        if parameter.requires_grad and parameter.ndim >= 2 and id(parameter) not in outer
    }
    return Anatomy(
        sorted(hidden.values(), key=matrix_shape),
        final if returns_it else None,
        sum(work for _, work in calls),
    )


def prefer_channels_last(model: nn.Module, batch: Batch) -> None:
    """Lay filters out channels-last, unless the model's own code (a `view`) cannot take it."""
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return
    try:
        batch.through(model.to(memory_format=torch.channels_last).eval())
    except RuntimeError:
        model.to(memory_format=torch.contiguous_format)
