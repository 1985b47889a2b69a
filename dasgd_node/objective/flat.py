"""A model's trained parameters as one vector."""

import hashlib
from collections.abc import Iterable
from contextlib import ExitStack
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from dasgd_node.errors import InputError
from dasgd_node.objective.tracing import matrix_shape

# The gradient of a tensor this large is moved as soon as it exists, so that all are not held twice.
LARGE = 2**17


def shapes_of(model: nn.Module) -> dict[str, str]:
    """Every tensor's shape and whether it is trained, for peers to compare."""
    for name, tensor in model.state_dict(keep_vars=True).items():
        if flaw := _flaw(tensor):
            raise InputError(f"the model's '{name}' {flaw}")
    return {
        name: f"{tuple(tensor.shape)}{'' if tensor.requires_grad else ' untrained'}"
        for name, tensor in model.state_dict(keep_vars=True).items()
    }


def _flaw(tensor: object) -> str | None:
    if not isinstance(tensor, Tensor):
        return "is not a tensor, and only tensors can be saved and exchanged"
    if nn.parameter.is_lazy(tensor):
        return "has no shape yet; call the model once on a sample before handing it over"
    if tensor.layout != torch.strided:
        return "is sparse; make it dense, or a buffer with persistent=False"
    return "is complex; store it with torch.view_as_real" if tensor.is_complex() else None


def digest(tensors: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def _moved(view: Tensor, part: Tensor | None) -> Tensor | None:
    return part if part is None or part.is_sparse else view.copy_(part)


class FlatModel:
    """The matrices `first` lead the vector; other trained parameters follow in their order."""

    def __init__(self, model: nn.Module, first: list[nn.Parameter]) -> None:
        leading = set(first)
        rest = [p for p in model.parameters() if p.requires_grad and p not in leading]
        self.parameters: list[Tensor] = [*first, *rest]
        if not self.parameters:
            raise InputError("the model has no parameter to train")
        self._sizes = [parameter.numel() for parameter in self.parameters]
        self.size = sum(self._sizes)
        self.matrices = [matrix_shape(matrix) for matrix in first]
        self.others = self._sizes[len(first) :]
        self._model = model
        self._held: list[slice] = []
        self.frozen = {name: p.data for name, p in model.named_parameters() if not p.requires_grad}

    def buffers(self) -> dict[str, Tensor]:
        tensors = self._model.state_dict(keep_vars=True).items()
        return {name: tensor for name, tensor in tensors if not isinstance(tensor, nn.Parameter)}

    def read(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.parameters])

    @torch.no_grad()
    def write(self, x: Tensor) -> None:
        torch._foreach_copy_(self.parameters, self._views(x))

    def gradient(self, loss: Tensor) -> Tensor:
        views = self._views(gradient := self.parameters[0].new_empty(self.size))
        with ExitStack() as hooks:
            for parameter, view in zip(self.parameters, views, strict=True):
                if view.numel() >= LARGE:
                    hooks.enter_context(parameter.register_hook(partial(_moved, view)))
            parts = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        torch._foreach_copy_(views, [part.to_dense() for part in parts])
        for held in self._held:
            gradient[held] = 0
        return gradient

    def hold(self, parameter: Tensor) -> None:
        """Report no gradient for a parameter from now on."""
        place = [id(other) for other in self.parameters].index(id(parameter))
        start = sum(self._sizes[:place])
        self._held.append(slice(start, start + self._sizes[place]))

    @cached_property
    def layout_digest(self) -> str:
        """The same at two peers only if their vectors and buffers mean the same."""
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        layout = [names[id(parameter)] for parameter in self.parameters], shapes_of(self._model)
        return hashlib.sha256(repr(layout).encode()).hexdigest()

    def forget_digest(self) -> None:
        vars(self).pop("frozen_digest", None)

    @cached_property
    def frozen_digest(self) -> str:
        """Lets peers skip sending frozen weights that they already share."""
        return digest(self.frozen.values())

    def _views(self, vector: Tensor) -> list[Tensor]:
        return list(torch._utils._unflatten_dense_tensors(vector, self.parameters))
