"""What one trial pass shows about a model."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, NonNegativeInt
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.utils._pytree import tree_leaves

_RECURRENT_OR_ATTENTION = nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention

# The outputs that a fingerprint keeps.
SAMPLED = 64

# Runs the model on a trial batch in evaluation mode, so that it learns nothing from the trial.
Trial = Callable[[], Any]


@dataclass(frozen=True)
class ModelTrace:
    """`hidden` are the trained matrices and filters but for embeddings and the last layer."""

    hidden: list[nn.Parameter]
    # The layer whose result the model returns, if it is a Linear one that serves nothing else.
    output_layer: nn.Linear | None
    # Whether the output's last axis comes from a Linear layer, as in (N, T, classes).
    features_last: bool
    # The BatchNorm layers that run exactly once, each with the bias that it cancels, if any.
    norms: dict[_BatchNorm, nn.Parameter | None]
    multiplications: int


class Fingerprint(BaseModel):
    """Some of a model's outputs for a made-up input, which tell its code from other code."""

    model_config = ConfigDict(allow_inf_nan=False)

    shapes: list[list[NonNegativeInt]]
    values: list[float]
    # The relative error that rounding may have caused where they were computed.
    tolerance: float

    @classmethod
    def of(cls, shapes: list[list[int]], output: Any, tolerance: float) -> "Fingerprint":
        leaves = [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
        values = torch.cat([leaf.flatten().float() for leaf in leaves if leaf.is_floating_point()])
        places = torch.randint(len(values), (SAMPLED,), generator=torch.Generator().manual_seed(0))
        values = values.cpu() if len(values) <= SAMPLED else values[places].cpu()
        return cls(shapes=shapes, values=values.nan_to_num(0, 0, 0).tolist(), tolerance=tolerance)

    def matches(self, other: "Fingerprint") -> bool:
        if len(self.values) != len(other.values):
            return False
        own, theirs = torch.tensor([self.values, other.values], dtype=torch.float64)
        scale = own.abs() + own.abs().quantile(0.75)
        return bool(((own - theirs).abs() <= max(self.tolerance, other.tolerance) * scale).all())


@dataclass(frozen=True)
class _Call:
    """A layer's run. `source` and `node` are the autograd nodes of its input and result."""

    layer: Any
    shape: torch.Size
    source: Any
    node: Any


def matrix_shape(parameter: Tensor) -> tuple[int, int]:
    return len(parameter), math.prod(parameter.shape[1:])


def _is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's kind of layer, whose weight is (inputs, outputs)."""
    return type(layer).__name__ == "Conv1D" and hasattr(layer, "nf")


def _is_weighted(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | _ConvNd) or _is_transposed_linear(layer)


def _inputs_a_value(layer: Any) -> int:
    return matrix_shape(layer.weight)[0 if _is_transposed_linear(layer) else 1]


def trace_model(model: nn.Module, trial: Trial) -> ModelTrace:
    output, calls, last_result = _run_with_hooks(model, trial)
    times = Counter(call.layer for call in calls)
    weighted = [call for call in calls if _is_weighted(call.layer)]
    final = weighted[-1].layer if weighted else None
    ends_linear = isinstance(final, nn.Linear) and isinstance(output, Tensor)
    holders = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    returns_it = (
        ends_linear
        and times[final] == holders[id(weighted[-1].layer.weight)] == 1
        and torch.equal(output.flatten(), last_result.flatten())
    )
    uses = _uses(output)
    # A bias that reaches only a BatchNorm is subtracted again, along with the mean.
    biases = {
        call.node: call.layer.bias
        for call in weighted
        if uses[call.node] == times[call.layer] == holders[id(call.layer.bias)] == 1
        and (len(call.shape) == 2 or isinstance(call.layer, _ConvNd))
    }
    return ModelTrace(
        hidden=_hidden_matrices(model, final),
        output_layer=final if returns_it else None,
        features_last=ends_linear and output.shape == last_result.shape and output.stride(-1) == 1,
        norms={
            call.layer: biases.get(call.source)
            for call in calls
            if isinstance(call.layer, _BatchNorm) and times[call.layer] == 1
        },
        multiplications=sum(c.shape.numel() * _inputs_a_value(c.layer) for c in weighted),
    )


def _run_with_hooks(model: nn.Module, trial: Trial) -> tuple[Any, list[_Call], Tensor]:
    """The output, the layers' runs in order, and the last weighted layer's result."""
    calls: list[_Call] = []
    last_result = torch.empty(0)

    def record(layer: nn.Module, inputs: tuple[Any, ...], result: Any) -> None:
        nonlocal last_result
        if not isinstance(result, Tensor):
            return
        source = getattr(inputs[0], "grad_fn", None) if inputs else None
        calls.append(_Call(layer, result.shape, source, result.grad_fn))
        if _is_weighted(layer):
            # A copy, since an activation may follow in place.
            last_result = result.detach().clone()

    layers = [m for m in model.modules() if _is_weighted(m) or isinstance(m, _BatchNorm)]
    hooks = [layer.register_forward_hook(record) for layer in layers]
    try:
        return trial(), calls, last_result
    finally:
        for hook in hooks:
            hook.remove()


def is_reentrant(loss: Tensor) -> bool:
    """Whether part of the pass will be run again by `checkpoint(..., use_reentrant=True)`."""
    return any(node.name() == "CheckpointFunctionBackward" for node in _uses(loss))


def _uses(output: Any) -> Counter[Any]:
    """For each autograd node behind the output, how many others take its result."""
    uses = Counter(leaf.grad_fn for leaf in tree_leaves(output) if isinstance(leaf, Tensor))
    pending = list(filter(None, uses))
    while pending:
        for earlier, _ in pending.pop().next_functions:
            uses[earlier] += 1
            if earlier is not None and uses[earlier] == 1:
                pending.append(earlier)
    del uses[None]
    return uses


def _hidden_matrices(model: nn.Module, final: Any) -> list[nn.Parameter]:
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    outer = {id(layer.weight) for layer in [*tables, final] if layer is not None}
    hidden = {
        id(parameter): parameter
        for module in model.modules()
        if _is_weighted(module) or isinstance(module, _RECURRENT_OR_ATTENTION)
        for parameter in module.parameters(recurse=False)
        if parameter.requires_grad and parameter.ndim >= 2 and id(parameter) not in outer
    }
    return sorted(hidden.values(), key=matrix_shape)
