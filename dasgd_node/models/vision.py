"""torchvision's classifiers. It is slow to import, so each function does that itself."""

from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn

from dasgd_node.errors import InputError

# Without auxiliary heads these give plain logits. Their weights expect the input transform.
_INCEPTIONS = ("googlenet", "inception_v3")
_INCEPTION_OPTIONS = {"aux_logits": False, "transform_input": True, "init_weights": True}


def vision_model(name: str, channels: int, outputs: int) -> nn.Module:
    from torchvision.models import get_model

    options = _INCEPTION_OPTIONS if name in _INCEPTIONS else {}
    model: nn.Module = get_model(name, num_classes=outputs, **options)
    if channels != 3:
        first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
        first.in_channels = channels
        first.weight = nn.Parameter(torch.empty(first.out_channels, channels, *first.kernel_size))
        first.reset_parameters()
        if name in _INCEPTIONS:
            vars(model)["transform_input"] = False
    return model


def pretrained_weights(name: str) -> dict[str, Tensor]:
    """The default ImageNet weights, which torchvision downloads once and keeps."""
    from torchvision.models import get_model

    try:
        (cache := Path(torch.hub.get_dir())).mkdir(parents=True, exist_ok=True)
        # Local peers start together, and only one of them should download.
        with FileLock(cache / ".download.lock", timeout=3600):
            return dict(get_model(name, weights="DEFAULT", progress=False).state_dict())
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"cannot get the pretrained weights of {name} ({error}); "
            "fetch them on another machine and name the file in model.weights"
        ) from None
