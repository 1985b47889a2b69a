"""Built-in models and torchvision's classifiers, sized to the data."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from dasgd_node.errors import InputError, blaming
from dasgd_node.models.tabular import Tabular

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


class Quarters(nn.Module):
    """`AdaptiveAvgPool2d(2)`, which MPS has only for even sides."""

    def forward(self, maps: Tensor) -> Tensor:
        for axis in (2, 3):
            if (side := maps.shape[axis]) != 2:
                halves = (maps.narrow(axis, start, side - side // 2) for start in (0, side // 2))
                maps = torch.stack([half.mean(axis) for half in halves], axis)
        return maps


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
    return nn.Sequential(*layers, Quarters(), nn.Flatten(), nn.Linear(4 * channels, outputs))


class EdgeMaps(nn.Module):
    """Fixed Gabor filters, pooled and normalised for each image, beside the pooled image itself.

    Private training adds noise to every trained value, and a first layer would only learn such
    filters. Tramer and Boneh (2021) fix theirs for the same reason.
    """

    filters: Tensor
    DIRECTIONS, PHASES = 4, 4

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        down, across = torch.meshgrid(torch.arange(-2.0, 3), torch.arange(-2.0, 3), indexing="ij")
        window = torch.exp(-(down**2 + across**2) / (2 * 1.1**2))
        angles = torch.arange(self.DIRECTIONS).view(-1, 1, 1, 1) * math.pi / self.DIRECTIONS
        phases = torch.arange(self.PHASES).view(-1, 1, 1) * 2 * math.pi / self.PHASES
        waves = torch.cos(1.6 * (across * angles.cos() + down * angles.sin()) + phases)
        filters = (waves * window).view(-1, 1, 5, 5)
        # A plain surface gives no response.
        filters -= window * filters.sum((2, 3), keepdim=True) / window.sum()
        filters /= torch.linalg.vector_norm(filters, dim=(2, 3), keepdim=True)
        self.register_buffer("filters", filters.repeat(channels, 1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        edges = functional.conv2d(images, self.filters, None, self.stride, 2, 1, images.shape[1])
        edges = functional.avg_pool2d(edges.relu_(), 2, ceil_mode=True)
        shades = functional.avg_pool2d(images, 2 * self.stride, ceil_mode=True)
        return torch.cat([functional.group_norm(edges, edges.shape[1]), shades], 1)


def small_cnn(shape: Shape, outputs: int) -> nn.Module:
    """Edge maps of 7 to 14 pixels a side, and two trained layers. It suits private training."""
    channels, *sides = shape
    width, stride = 32, 2 if min(sides) >= 16 else 1
    shrinking = max(1, sides[0] // 28), max(1, sides[1] // 28)
    sides = [math.ceil(n // by / (2 * stride)) for n, by in zip(sides, shrinking, strict=True)]
    padding = int(min(sides) < 5)
    return nn.Sequential(
        nn.AvgPool2d(shrinking) if max(shrinking) > 1 else nn.Identity(),
        EdgeMaps(channels, stride),
        nn.Conv2d(channels * (EdgeMaps.DIRECTIONS * EdgeMaps.PHASES + 1), width, 3, 1, padding),
        nn.ReLU(),
        nn.GroupNorm(1, width, affine=False),
        nn.Flatten(),
        nn.Linear(width * math.prod(side - 2 + 2 * padding for side in sides), outputs),
    )


def _block(inputs: int, outputs: int) -> nn.Sequential:
    """A block of the three networks in the paper's appendix C.2."""
    # LeakyReLU rises strictly, so pooling before it gives the paper's function and gradient
    # with a quarter of the activations.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.BatchNorm2d(outputs),
        nn.MaxPool2d(2),
        nn.LeakyReLU(),
    )


def _head(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, outputs))


def mnist_cnn(channels: int = 1, classes: int = 10) -> nn.Module:
    return nn.Sequential(_block(channels, 64), _block(64, 128), _head(128, classes))


def cifar10_cnn(channels: int = 3, classes: int = 10) -> nn.Module:
    blocks = _block(channels, 32), _block(32, 64), _block(64, 128), _block(128, 256)
    return nn.Sequential(*blocks, _head(256, classes))


class Cifar100Cnn(nn.Module):
    """Five blocks and three shortcuts.

    The paper gives each shortcut's source and kernel but not its end. Each here strides by its
    kernel and joins the block whose output has its size.
    """

    def __init__(self, channels: int = 3, classes: int = 100) -> None:
        super().__init__()
        widths = (channels, 32, 64, 128, 256, 512)
        self.blocks = nn.ModuleList(map(_block, widths[:-1], widths[1:]))
        self.input_to_first = nn.Conv2d(channels, 32, 2, stride=2)
        self.second_to_third = nn.Conv2d(64, 128, 2, stride=2)
        self.input_to_third = nn.Conv2d(channels, 128, 8, stride=8)
        self.head = _head(512, classes)

    def forward(self, images: Tensor) -> Tensor:
        second = self.blocks[1](self.blocks[0](images) + self.input_to_first(images))
        third = self.blocks[2](second) + self.second_to_third(second) + self.input_to_third(images)
        logits: Tensor = self.head(self.blocks[4](self.blocks[3](third)))
        return logits


def vision_model(name: str, shape: Shape, outputs: int) -> nn.Module:
    # torchvision is slow to import.
    from torchvision.models import get_model

    channels, options = shape[0], _INCEPTION_OPTIONS if name in _INCEPTIONS else {}
    # A transformer has weights for each patch's position, so it is built for one size.
    sizes = {"image_size": shape[1]} if name.startswith("vit_") else {}
    with blaming(f"model.name: {name} cannot take images of shape {tuple(shape)}"):
        model: nn.Module = get_model(name, num_classes=outputs, **options, **sizes)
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
    "tabular": lambda shape, outputs: Tabular(math.prod(shape), outputs),
}
_FOR_IMAGES: dict[str, Callable[[Shape, int], nn.Module]] = {
    "cnn": cnn,
    "small-cnn": small_cnn,
    "mnist-cnn": lambda shape, outputs: mnist_cnn(shape[0], outputs),
    "cifar10-cnn": lambda shape, outputs: cifar10_cnn(shape[0], outputs),
    "cifar100-cnn": lambda shape, outputs: Cifar100Cnn(shape[0], outputs),
}


def named_model(name: str, shape: Shape | None, outputs: int | None) -> nn.Module:
    """A built-in or torchvision model for samples of `shape`."""
    if shape is None or outputs is None:
        raise InputError(f"model.name: {name} needs samples that are (tensor, target) pairs")
    if name not in _FOR_ANY_DATA and len(shape) != 3:
        raise InputError(f"model.name: {name} needs images, not samples of shape {tuple(shape)}")
    if builder := (_FOR_ANY_DATA | _FOR_IMAGES).get(name):
        return builder(shape, outputs)
    return vision_model(name, shape, outputs)
