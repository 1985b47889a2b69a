"""A Flower client with the PyTorch quickstart's choices: batches of 32, and SGD with momentum."""

import argparse
import time

import numpy as np
import torch
from flwr.client import NumPyClient, start_client
from flwr.common import Config, Metrics, NDArrays
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from dasgd_node.models import built_in
from dasgd_node.models.devices import has_native_bfloat16

BATCH_SIZE = 32
MOMENTUM = 0.9


class Client(NumPyClient):
    """A `tuned` client has dasgd's format and precision: channels-last, and bfloat16 if native."""

    def __init__(self, data: str, shard: str, rate: float, tuned: bool) -> None:
        self._rate, self._bfloat16 = rate, tuned and has_native_bfloat16(torch.device("cpu"))
        self._format = torch.channels_last if tuned else torch.contiguous_format
        self._model = getattr(built_in, f"{data}_cnn")().to(memory_format=self._format)
        with np.load(shard) as arrays:
            self._mean, self._deviation = (
                torch.tensor(arrays[name]).float().view(-1, 1, 1) for name in ("mean", "deviation")
            )
            self._train, self._test = (
                TensorDataset(*(torch.from_numpy(arrays[f"{name}_{part}"]) for name in "xy"))
                for part in ("train", "test")
            )
        self._first_step = 0.0

    def get_parameters(self, config: Config) -> NDArrays:
        return [tensor.numpy() for tensor in self._model.state_dict().values()]

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        self._load(parameters)
        self._model.train()
        optimiser = torch.optim.SGD(self._model.parameters(), self._rate, MOMENTUM)
        for images, labels in DataLoader(self._train, BATCH_SIZE, shuffle=True):
            optimiser.zero_grad()
            cross_entropy(self._logits(images), labels).backward()
            optimiser.step()
            self._first_step = self._first_step or time.time()
        return self.get_parameters({}), len(self._train), {"first_step": self._first_step}

    @torch.no_grad()
    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Metrics]:
        self._load(parameters)
        self._model.eval()
        loss = correct = 0.0
        for images, labels in DataLoader(self._test, BATCH_SIZE):
            logits = self._logits(images)
            loss += cross_entropy(logits, labels, reduction="sum").item()
            correct += (logits.argmax(1) == labels).sum().item()
        return loss / len(self._test), len(self._test), {"correct": correct}

    def _load(self, parameters: NDArrays) -> None:
        named = zip(self._model.state_dict(), parameters, strict=True)
        self._model.load_state_dict({name: torch.tensor(array) for name, array in named})

    def _logits(self, images: Tensor) -> Tensor:
        # A copy, because `contiguous` leaves a one-channel image in whichever format it has.
        inputs = images.movedim(-1, 1).to(torch.float32, memory_format=self._format)
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bfloat16):
            return self._model(inputs.sub_(self._mean).div_(self._deviation)).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("server", "data", "shard", "variant"):
        parser.add_argument(name)
    parser.add_argument("rate", type=float)
    parser.add_argument("threads", type=int)
    parser.add_argument("seed", type=int)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    client = Client(options.data, options.shard, options.rate, options.variant == "tuned")
    start_client(server_address=options.server, client=client.to_client(), insecure=True)


if __name__ == "__main__":
    main()
