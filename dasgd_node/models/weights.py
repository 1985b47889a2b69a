"""A model's tensors under the names that plain PyTorch gives them, and copies of a model."""

import copy
from collections.abc import Mapping

from torch import Tensor, nn


def _wrapped(module: nn.Module) -> str | None:
    """The name of the child for which `torch.compile` or a parallel wrapper stands in."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if "_orig_mod" in module._modules else None


def unwrapped(model: nn.Module) -> nn.Module:
    while child := _wrapped(model):
        model = model.get_submodule(child)
    return model


def plain_names(model: nn.Module) -> dict[str, str]:
    """For each key of the state_dict, the key that it would have without wrappers."""
    modules = model.named_modules(remove_duplicate=False)
    wrappers = {name for name, module in modules if _wrapped(module)}

    def plain(key: str) -> str:
        parts = key.split(".")
        return ".".join(p for at, p in enumerate(parts) if ".".join(parts[:at]) not in wrappers)

    return {key: plain(key) for key in model.state_dict(keep_vars=True)}


def saved_names(model: nn.Module) -> dict[str, str]:
    """The plain names of the keys that are saved. A tied parameter goes by its first."""
    every = dict(model.named_parameters(remove_duplicate=False))
    repeats = every.keys() - dict(model.named_parameters()).keys()
    return {key: name for key, name in plain_names(model).items() if key not in repeats}


def for_loading(model: nn.Module, saved: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Saved weights under the model's own keys, with a tied parameter under each of its keys."""
    keys = {name: key for key, name in plain_names(model).items()}
    found = {keys.get(name, name): tensor for name, tensor in saved.items()}
    own = model.state_dict(keep_vars=True)
    known = {id(own[key]): tensor for key, tensor in found.items() if key in own}
    return {key: known[id(tensor)] for key, tensor in own.items() if id(tensor) in known} | found


def copied(model: nn.Module) -> nn.Module:
    """A deep copy, also of a model that keeps computed tensors, as `weight_norm` does."""
    computed = {
        id(value): value.detach().clone()
        for module in model.modules()
        for value in (*vars(module).values(), *module.buffers(recurse=False))
        if isinstance(value, Tensor) and not value.is_leaf
    }
    return copy.deepcopy(model, computed)
