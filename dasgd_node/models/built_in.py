"""Built-in models and torchvision's classifiers, sized to the data."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import nn

from dasgd_node.errors import InputError
from dasgd_node.models import paper

Shape = Sequence[int]

# Without auxiliary heads these two give plain logits. Their weights expect the input transform.
_INCEPTIONS = ("googlenet", "inception_v3")
_INCEPTION_OPTIONS = {"aux_logits": False, "transform_input": True, "init_weights": True}


def linear(shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs))


def logistic(shape: Shape, outputs: int) -> nn.Module:
    """The paper's equation 82: one logit a class, and no bias."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(shape), outputs, bias=False))


def mlp(shape: Shape, outputs: int) -> nn.Module:
    width = 128
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(math.prod(shape), width),
        nn.ReLU(),
        nn.Linear(width, width),
        nn.ReLU(),
        nn.Linear(width, outputs),
    )


def cnn(shape: Shape, outputs: int) -> nn.Module:
    """Convolutions that halve the image until at most 4 pixels are left a side."""
    channels, side = shape[0], min(shape[1:])
    layers: list[nn.Module] = []
    while not layers or side > 2:
        width = min(256, 2 * channels) if layers else 32
        layers += [
            nn.Conv2d(channels, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.ReLU(),
        ]
        channels, side = width, math.ceil(side / 2)
    return nn.Sequential(
        *layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * channels, outputs)
    )


def vision_model(name: str, channels: int, outputs: int) -> nn.Module:
    # torchvision is slow to import.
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


_FOR_ANY_DATA: dict[str, Callable[[Shape, int], nn.Module]] = {
    "linear": linear,
    "logistic": logistic,
    "mlp": mlp,
}
_FOR_IMAGES: dict[str, Callable[[Shape, int], nn.Module]] = {
    "cnn": cnn,
    "mnist-cnn": lambda shape, outputs: paper.mnist_cnn(shape[0], outputs),
    "cifar10-cnn": lambda shape, outputs: paper.cifar10_cnn(shape[0], outputs),
    "cifar100-cnn": lambda shape, outputs: paper.Cifar100Cnn(shape[0], outputs),
}


def named_model(name: str, shape: Shape | None, outputs: int | None) -> nn.Module:
    """A built-in or torchvision model for samples of `shape`."""
    if shape is None or outputs is None:
        raise InputError(f"model.name: {name} needs samples that are (tensor, target) pairs")
    if name not in _FOR_ANY_DATA and len(shape) != 3:
        raise InputError(f"model.name: {name} needs images, not samples of shape {tuple(shape)}")
    if builder := (_FOR_ANY_DATA | _FOR_IMAGES).get(name):
        return builder(shape, outputs)
    return vision_model(name, shape[0], outputs)
