"""Normalisation that looks at one sample at a time and remembers none, for private training."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from dasgd_node.errors import InputError

MAX_GROUPS = 32
# Fewer values than this keep little but their order once they are normalised.
MIN_GROUP_WIDTH = 4
# The buffer that marks a replaced layer in the saved weights, and holds its number of groups.
GROUPS = "groups"


def normalise_by_sample(model: nn.Module) -> None:
    """Turn BatchNorm into GroupNorm where it is in training mode or always uses the batch."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            if not name or type(layer).forward not in (
                _BatchNorm.forward,
                nn.SyncBatchNorm.forward,
            ):
                raise InputError(
                    f"private training cannot replace '{name}', a {type(layer).__name__} that "
                    "normalises over the batch in its own way; use nn.GroupNorm or nn.LayerNorm "
                    "there, or freeze the layer"
                )
            _replace(model, layer, _groups(layer))
        elif isinstance(layer, _InstanceNorm):
            frozen = layer.weight is not None and not layer.weight.requires_grad
            if not frozen:
                _drop_statistics(layer)


def match_saved_norms(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Change the layers that a private run changed, so that its weights fit."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, _BatchNorm) and f"{name}.{GROUPS}" in saved:
            _replace(model, layer, int(saved[f"{name}.{GROUPS}"]))
        elif isinstance(layer, _InstanceNorm) and f"{name}.running_mean" not in saved:
            _drop_statistics(layer)


def _groups(layer: _BatchNorm) -> int:
    # A table's features have no positions to normalise over, and no order to group by.
    width = layer.num_features
    most = 1 if isinstance(layer, nn.BatchNorm1d) else min(MAX_GROUPS, width // MIN_GROUP_WIDTH)
    return max((count for count in range(1, most + 1) if width % count == 0), default=1)


def _replace(model: nn.Module, layer: _BatchNorm, groups: int) -> None:
    norm = nn.GroupNorm(groups, layer.num_features, layer.eps, affine=False)
    norm.affine, norm.weight, norm.bias = layer.affine, layer.weight, layer.bias
    norm.register_buffer(GROUPS, torch.tensor(groups))
    norm.train(layer.training)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module is layer:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, norm)


def _drop_statistics(layer: _InstanceNorm) -> None:
    layer.track_running_stats = False
    layer.running_mean = layer.running_var = layer.num_batches_tracked = None
