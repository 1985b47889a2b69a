"""The three convolutional networks of the paper's appendix C.2."""

from torch import Tensor, nn


def _block(inputs: int, outputs: int) -> nn.Sequential:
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
