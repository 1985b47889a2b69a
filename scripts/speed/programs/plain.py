"""A shard and its model in plain PyTorch, for the rivals, in dasgd's format and precision."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from dasgd_node.models.built_in import named_model
from dasgd_node.models.devices import has_native_bfloat16

BATCH_SIZE = 32
CLASSES = 10


class Site:
    def __init__(self, model: str, shard: str) -> None:
        with np.load(shard) as arrays:
            self._mean, self._deviation = (
                torch.tensor(arrays[name]).float().view(-1, 1, 1) for name in ("mean", "deviation")
            )
            self.train, self.test = (
                TensorDataset(*(torch.from_numpy(arrays[f"{name}_{part}"]) for name in "xy"))
                for part in ("train", "test")
            )
        self.model = named_model(model, self.train[0][0].movedim(-1, 0).shape, CLASSES)
        self.model.to(memory_format=torch.channels_last)
        # A small dense network is quicker in float32.
        self._bfloat16 = "cnn" in model and has_native_bfloat16(torch.device("cpu"))

    def logits(self, model: torch.nn.Module, images: Tensor) -> Tensor:
        # A copy, because `contiguous` leaves a one-channel image in whichever format it has.
        inputs = images.movedim(-1, 1).to(torch.float32, memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16):
            return model(inputs.sub_(self._mean).div_(self._deviation)).float()

    @torch.no_grad()
    def score(self) -> tuple[float, int]:
        """The summed test loss, and the right answers."""
        self.model.eval()
        loss, correct = 0.0, 0
        for rows in torch.arange(len(self.test)).split(BATCH_SIZE):
            images, labels = self.test[rows]
            logits = self.logits(self.model, images)
            loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
            correct += int((logits.argmax(1) == labels).sum())
        return loss, correct
