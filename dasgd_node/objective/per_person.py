"""Many people's gradients from one pass, in which no person's rows can meet another's.

The pass runs under `torch.vmap`, so the model sees one person at a time, however it lays out its
batch. Each person has a view of every trained parameter as their own, and autograd gives the
gradient of each view. That is slow for linear and convolutional layers. Their weight gradient is
a sum of outer products, of the layer's input and the gradient at its output, so these layers run
once for all people and only the two factors are kept (Goodfellow 2015).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode


def _norms(values: Tensor) -> Tensor:
    """Each person's norm. Double precision keeps long sums and products of norms exact enough."""
    wide = torch.float32 if values.is_mps else torch.float64
    if values.ndim > 2:
        values = torch.linalg.vector_norm(values, dim=tuple(range(2, values.ndim)))
    return torch.linalg.vector_norm(values.reshape(len(values), -1), dim=1, dtype=wide)


def _without(values: Tensor, dropped: Tensor | None) -> Tensor:
    """A factor of zero would not do, since zero times NaN is NaN."""
    return values if dropped is None else values.index_fill(0, dropped, 0)


@dataclass(frozen=True)
class Dense:
    """One parameter's gradient for each person."""

    values: Tensor

    def norms(self) -> Tensor:
        return _norms(self.values)

    def weighted_sum(self, factors: Tensor, dropped: Tensor | None) -> Tensor:
        values = _without(self.values, dropped)
        if values.ndim == 5 and not values.is_contiguous():
            # Filters lie channels-last, and would be copied.
            return torch.tensordot(factors, values.movedim(2, -1), 1).movedim(-1, 1)
        return torch.tensordot(factors, values, 1)


@dataclass(frozen=True)
class Outer:
    """A matrix's gradient for each person, as the outer product of two vectors."""

    left: Tensor
    right: Tensor

    @property
    def values(self) -> Tensor:
        return self.left[:, :, None] * self.right[:, None, :]

    def norms(self) -> Tensor:
        return _norms(self.left) * _norms(self.right)

    def weighted_sum(self, factors: Tensor, dropped: Tensor | None) -> Tensor:
        return (_without(self.left, dropped).T * factors) @ _without(self.right, dropped)


Gradients = Dense | Outer


class _Linear:
    """One run of a layer on all people's inputs. `weight` and `bias` are the model's own."""

    inputs: Tensor
    # Where the gradient of the result arrives, even if an activation overwrites the result.
    edge: GradientEdge

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def run(self, inputs: Tensor) -> Tensor:
        result = functional.linear(inputs.reshape(-1, inputs.shape[-1]), self.weight, self.bias)
        self.inputs, self.edge = inputs.detach(), get_gradient_edge(result)
        return result.view(*inputs.shape[:-1], -1)

    def gradients(self, upstream: Tensor) -> tuple[Gradients, Dense]:
        """The weight's and the bias's, given the gradient of the result."""
        right = self.inputs.reshape(len(self.inputs), -1, self.inputs.shape[-1])
        left = upstream.reshape(*right.shape[:2], -1)
        if right.shape[1] == 1:
            return Outer(left[:, 0], right[:, 0]), Dense(left[:, 0])
        return Dense(left.mT @ right), Dense(left.sum(1))


class _Convolution(_Linear):
    """A linear layer on the patches of an image."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> None:
        super().__init__(weight, bias)
        self._stride, self._padding = stride, padding

    def run(self, inputs: Tensor) -> Tensor:
        images = inputs.flatten(0, 1)
        result = functional.conv2d(images, self.weight, self.bias, self._stride, self._padding)
        self.inputs, self.edge = inputs.detach(), get_gradient_edge(result)
        return result.unflatten(0, inputs.shape[:2])

    def gradients(self, upstream: Tensor) -> tuple[Gradients, Dense]:
        people, (filters, channels, height, width) = len(self.inputs), self.weight.shape
        (above, beside), (down, across) = self._padding, self._stride
        # With channels last, patches are copied in long runs.
        images = self.inputs.flatten(0, 1).permute(0, 2, 3, 1)
        if above or beside:
            images = functional.pad(images, (0, 0, beside, beside, above, above))
        patches = images.unfold(1, height, down).unfold(2, width, across).movedim(3, -1)
        left = upstream.permute(0, 2, 3, 1).reshape(people, -1, filters)
        values = left.mT @ patches.reshape(people, -1, height * width * channels)
        values = values.view(people, filters, height, width, channels).movedim(-1, 2)
        return Dense(values), Dense(left.sum(1))


class _ForAllPeople(torch.autograd.Function):
    """Steps out of `vmap` to run a layer. `own` differs by person, so `vmap` always calls this."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, axes: Any, inputs: Tensor, own: Tensor, layer: _Linear) -> Any:
        if axes[0] is None:
            return layer.run(inputs.expand(info.batch_size, *inputs.shape)), 0
        return layer.run(inputs.movedim(axes[0], 0)), 0


class _SharedLayers(TorchFunctionMode):
    """Catches the layers that use a trained weight as it is. Any other use is left to autograd."""

    def __init__(self) -> None:
        super().__init__()
        self.layers: list[_Linear] = []
        # The model's parameter behind each person's view, by the view's id.
        self.behind: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.embedding and (kwargs or {}).get("padding_idx") is not None:
            # `vmap` would spare the padding's entry in the first person's table only.
            vectors = func(*args, **(kwargs | {"padding_idx": None}))
            padding = args[0] == kwargs["padding_idx"] % len(args[1])
            return torch.where(padding[..., None], vectors.detach(), vectors)
        known = func in (functional.linear, functional.conv2d) and not kwargs
        if known and torch.is_grad_enabled() and (layer := self._layer(func, *args)):
            self.layers.append(layer)
            return _ForAllPeople.apply(args[0], args[1], layer)
        return func(*args, **(kwargs or {}))

    def _layer(
        self, func: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any
    ) -> _Linear | None:
        shared, shared_bias = self.behind.get(id(weight)), self.behind.get(id(bias))
        if shared is None or (bias is not None and shared_bias is None):
            return None
        if func is functional.linear:
            return _Linear(shared, shared_bias) if shared.ndim == 2 else None
        match options:
            case ((_, _) as stride, (_, _) as padding, (1, 1), 1) if inputs.ndim == 4:
                return _Convolution(shared, shared_bias, stride, padding)
        return None


def per_person(
    loss: Callable[[dict[Tensor, Tensor], list[Tensor]], Tensor],
    parameters: Sequence[Tensor],
    data: list[Tensor],
) -> tuple[Tensor, dict[Tensor, Gradients]]:
    """Each person's loss, and their gradients of the parameters that it depends on.

    `data` has a first axis of people. `loss` takes a stand-in for each parameter, and one
    person's part of the data.
    """
    shared = _SharedLayers()

    def one(own: list[Tensor], rows: list[Tensor]) -> Tensor:
        shared.behind = dict(zip(map(id, own), parameters, strict=True))
        with shared:
            return loss(dict(zip(parameters, own, strict=True)), rows)

    views = [p.detach().expand(len(data[0]), *p.shape).requires_grad_() for p in parameters]
    losses = torch.vmap(one, randomness="different")(views, data)
    wanted: list[Any] = [*views, *(layer.edge for layer in shared.layers)]
    found = torch.autograd.grad(losses.sum(), wanted, allow_unused=True)
    gradients: dict[Tensor, Gradients] = {
        parameter: Dense(values)
        for parameter, values in zip(parameters, found, strict=False)
        if values is not None
    }
    for layer, upstream in zip(shared.layers, found[len(views) :], strict=True):
        if upstream is None:
            continue
        for owner, part in zip((layer.weight, layer.bias), layer.gradients(upstream), strict=True):
            if owner is not None:
                # The uses of a tied weight add up before its norm is taken.
                earlier = gradients.get(owner)
                gradients[owner] = Dense(earlier.values + part.values) if earlier else part
    return losses.detach(), gradients
