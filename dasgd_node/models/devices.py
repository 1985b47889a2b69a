"""Where a node computes, and at what floating-point width."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dasgd_node.errors import InputError


def pick_device(wanted: str, dtype: torch.dtype, local_index: int) -> torch.device:
    """The best device for `auto`. Nodes on one machine take its GPUs in turn."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # MPS has no float64.
    has_mps = torch.backends.mps.is_available() and dtype != torch.float64
    if wanted == "auto":
        wanted = "cuda" if gpus else "mps" if has_mps else "cpu"
    if wanted == "cuda":
        wanted = f"cuda:{local_index % max(gpus, 1)}"
    device = torch.device(wanted)
    if (device.type == "cuda" and device.index >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"the device {wanted} is not available for {dtype}; use `device: auto`")
    return device


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()


def narrow_tensors(model: nn.Module) -> dict[str, torch.dtype]:
    """The 16-bit tensors, which are trained wider and saved as they came."""
    tensors = model.state_dict().items()
    return {name: t.dtype for name, t in tensors if t.is_floating_point() and t.itemsize < 4}


def widen(model: nn.Module, least: torch.dtype, frozen_too: bool = True) -> torch.dtype:
    """Raise the model to `least`, or to its widest trained parameter, and return that width.

    No tensor is ever narrowed, so what is not trained comes back exact. Without `frozen_too`, a
    layer whose parameters are all frozen stays as it is.
    """
    trained = [parameter.dtype for parameter in model.parameters() if parameter.requires_grad]
    dtype = max([least, *trained], key=lambda dtype: dtype.itemsize)
    for layer in model.modules():
        own = list(layer.parameters(recurse=False))
        if frozen_too or not own or any(parameter.requires_grad for parameter in own):
            for tensor in itertools.chain(own, layer.buffers(recurse=False)):
                if tensor.is_floating_point() and tensor.itemsize < dtype.itemsize:
                    tensor.data = tensor.data.to(dtype)
    return dtype


def has_narrow_layers(model: nn.Module) -> bool:
    return any(p.is_floating_point() and p.itemsize < 4 for p in model.parameters())


def join_widths(model: nn.Module, runs: Callable[[], bool], dtype: torch.dtype) -> None:
    """Make a model with narrow frozen layers run, by the least change after which it `runs`."""
    if runs():
        return
    layers = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in layers)
    hooks = [] if scripted else [layer.register_forward_pre_hook(_at_own_width) for layer in layers]
    if not runs():
        for hook in hooks:
            hook.remove()
        widen(model, dtype)


def _at_own_width(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    own = next(layer.parameters(recurse=False))
    return tuple(
        part.to(own.dtype)
        if isinstance(part, Tensor) and part.is_floating_point() and own.is_floating_point()
        else part
        for part in inputs
    )
