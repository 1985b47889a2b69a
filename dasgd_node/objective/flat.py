"""A model's trained parameters as one vector."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor, nn

from dasgd_node.errors import InputError
from dasgd_node.objective.tracing import is_reentrant, matrix_shape

# The gradient of a tensor this large is moved as soon as it exists, so that all are not held twice.
LARGE = 2**17
# PEFT keeps a frozen copy of each layer that it trains whole. Unseeded, peers draw theirs apart.
SPARE_COPY = ".original_module."
# The values of a frozen tensor that are watched for a change.
WATCHED = 16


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
        return "has no shape, as its lazy layer never runs; remove the layer"
    if tensor.layout != torch.strided:
        return "is sparse; make it dense, or a buffer with persistent=False"
    if tensor.is_complex() and (tensor.requires_grad or tensor.dtype != torch.complex64):
        return "is complex, and trained or not complex64; store it with torch.view_as_real"
    return None


def is_lazy(model: nn.Module) -> bool:
    """Whether some layers take their shapes from the first batch."""
    return any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()]))


def digest(tensors: Iterable[Tensor]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        total.update(tensor.cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return total.hexdigest()


def _moved(view: Tensor, part: Tensor | None) -> Tensor | None:
    return part if part is None or part.is_sparse else view.copy_(part)


class Frozen:
    """The weights that are not trained, which every start builds for itself.

    Only those that are `carried` go into checkpoints and to peers.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = {n: p for n, p in model.named_parameters() if not p.requires_grad}
        self._carried = {name for name in self._parameters if SPARE_COPY in f".{name}"}
        self._digests = {n: digest([t]) for n, t in self.tensors.items() if n not in self._carried}
        self._watched = self._samples()

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: parameter.data for name, parameter in self._parameters.items()}

    def carried(self) -> set[str]:
        """Those that are not as they were built: taken from a record, or written by the model."""
        now = self._samples()
        self._carried |= {name for name in now if now[name] != self._watched[name]}
        return set(self._carried)

    def take(self, found: Mapping[str, Tensor]) -> None:
        for name, tensor in found.items():
            own = self._parameters[name].data
            if not torch.equal(own, tensor := tensor.to(own)):
                own.copy_(tensor)
                self._carried.add(name)

    def digest(self, but: Iterable[str] = ()) -> str:
        """Of the weights as they were built."""
        names = sorted(self._digests.keys() - set(but))
        return hashlib.sha256("".join(self._digests[name] for name in names).encode()).hexdigest()

    def outlines(self) -> dict[str, tuple[str, float, float]]:
        """Each tensor's digest as built, norm, and sum under signs that all peers draw alike."""
        found, tensors = {}, self.tensors
        for name, built in self._digests.items():
            random, squares, signed = torch.Generator().manual_seed(0), 0.0, 0.0
            for part in tensors[name].reshape(-1).split(LARGE):
                values = part.cpu().real.double().nan_to_num(0, 0, 0)
                signs = torch.randint(2, values.shape, generator=random) * 2 - 1
                squares += float(values.square().sum())
                signed += float((values * signs).sum())
            found[name] = built[:16], squares**0.5, signed
        return found

    def _samples(self) -> dict[str, str]:
        found = {}
        for name, tensor in self.tensors.items():
            places = np.arange(min(WATCHED, tensor.numel())) * max(tensor.numel() // WATCHED, 1)
            found[name] = digest(
                [tensor[np.unravel_index(places, tensor.shape)] if tensor.ndim else tensor]
            )
        return found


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
        self.frozen = Frozen(model)
        self._reentrant: bool | None = None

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
        if self._reentrant is None:
            self._reentrant = is_reentrant(loss)
        parts = self._accumulated(loss) if self._reentrant else self._returned(loss, views)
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

    def _returned(self, loss: Tensor, views: list[Tensor]) -> Iterable[Tensor]:
        with ExitStack() as hooks:
            for parameter, view in zip(self.parameters, views, strict=True):
                if view.numel() >= LARGE:
                    hooks.enter_context(parameter.register_hook(partial(_moved, view)))
            return torch.autograd.grad(loss, self.parameters, materialize_grads=True)

    def _accumulated(self, loss: Tensor) -> Iterable[Tensor]:
        """Reentrant checkpointing gives its layers' gradients only to `backward`."""
        self._model.zero_grad()
        torch.autograd.backward(loss)
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in self.parameters]
        self._model.zero_grad()
        return parts

    def _views(self, vector: Tensor) -> list[Tensor]:
        return list(torch._utils._unflatten_dense_tensors(vector, self.parameters))
