"""Where a node computes, and at what floating-point width."""

import itertools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dasgd_node.errors import InputError

log = logging.getLogger("dasgd")

CPU = torch.device("cpu")


def pick_device(wanted: str, dtype: torch.dtype, local_index: int) -> torch.device:
    """For `auto`, the best device that works. Nodes on one machine take its GPUs in turn."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    # MPS has no float64.
    has_mps = torch.backends.mps.is_available() and dtype != torch.float64
    name = ("cuda" if gpus else "mps" if has_mps else "cpu") if wanted == "auto" else wanted
    device = torch.device(f"cuda:{local_index % max(gpus, 1)}" if name == "cuda" else name)
    if (device.type == "cuda" and device.index >= gpus) or (device.type == "mps" and not has_mps):
        raise InputError(f"the device {device} is not available for {dtype}; use `device: auto`")
    if device == CPU or not (fault := _fault(device, dtype)):
        return device
    fault = f"torch {torch.__version__} cannot compute on {device} ({fault})"
    if wanted != "auto":
        raise InputError(f"{fault}; install a build that suits it, or use `device: cpu`")
    log.warning("%s, so the CPU is used; install a build that suits it", fault)
    return CPU


def _fault(device: torch.device, dtype: torch.dtype) -> str | None:
    """Torch offers a GPU even if it has no kernels for it, or another program has all of it."""
    try:
        ones = torch.ones(2, 2, dtype=dtype, device=device)
        (ones @ ones).sum().item()
    except Exception as error:
        return first_line(error)
    return None


def first_line(error: Exception) -> str:
    """CUDA's errors go on with advice on debugging."""
    return f"{type(error).__name__}: {error}".splitlines()[0]


def name_of(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return "the CPU" if device == CPU else str(device)


def has_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8


def allow_tf32(allowed: bool) -> None:
    """For the whole process. By default cuDNN may use it, and matrix products may not."""
    torch.backends.cudnn.allow_tf32 = allowed
    if not allowed:
        torch.backends.cuda.matmul.allow_tf32 = False


def has_native_bfloat16(device: torch.device) -> bool:
    """The GPUs that brought TF32 brought bfloat16 too."""
    return torch.cpu._is_avx512_bf16_supported() if device == CPU else has_tf32(device)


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
