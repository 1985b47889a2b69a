"""Floating-point widths. No tensor is ever narrowed, so what is not trained comes back exact."""

import itertools

import torch
from torch import nn


def narrow_tensors(model: nn.Module) -> dict[str, torch.dtype]:
    """The 16-bit tensors, which are trained wider and saved as they came."""
    tensors = model.state_dict().items()
    return {name: t.dtype for name, t in tensors if t.is_floating_point() and t.itemsize < 4}


def widen(model: nn.Module, least: torch.dtype) -> torch.dtype:
    """Raise the model to `least`, or to its widest trained parameter, and return that width."""
    trained = [parameter.dtype for parameter in model.parameters() if parameter.requires_grad]
    dtype = max([least, *trained], key=lambda dtype: dtype.itemsize)
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.is_floating_point() and tensor.itemsize < dtype.itemsize:
            tensor.data = tensor.data.to(dtype)
    return dtype
