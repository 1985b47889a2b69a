"""A Flower client with the PyTorch quickstart's choices: batches of 32, and SGD with momentum."""

import argparse
import time

import torch
from flwr.client import NumPyClient, start_client
from flwr.common import Config, Metrics, NDArrays
from torch.nn.functional import cross_entropy

from scripts.speed.programs.plain import BATCH_SIZE, Site

MOMENTUM = 0.9


class Client(NumPyClient):
    def __init__(self, site: Site, rate: float) -> None:
        self._site, self._model, self._rate = site, site.model, rate
        self._first_step = 0.0

    def get_parameters(self, config: Config) -> NDArrays:
        return [tensor.numpy() for tensor in self._model.state_dict().values()]

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, Metrics]:
        self._load(parameters)
        self._model.train()
        train = self._site.train
        optimiser = torch.optim.SGD(self._model.parameters(), self._rate, MOMENTUM)
        for rows in torch.randperm(len(train)).split(BATCH_SIZE):
            images, labels = train[rows]
            optimiser.zero_grad()
            cross_entropy(self._site.logits(self._model, images), labels).backward()
            optimiser.step()
            self._first_step = self._first_step or time.time()
        return self.get_parameters({}), len(train), {"first_step": self._first_step}

    def evaluate(self, parameters: NDArrays, config: Config) -> tuple[float, int, Metrics]:
        self._load(parameters)
        (loss, correct), count = self._site.score(), len(self._site.test)
        return loss / count, count, {"correct": correct}

    def _load(self, parameters: NDArrays) -> None:
        named = zip(self._model.state_dict(), parameters, strict=True)
        self._model.load_state_dict({name: torch.tensor(array) for name, array in named})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"server": str, "model": str, "shard": str, "rate": float, "threads": int, "seed": int}
    for name, kind in kinds.items():
        parser.add_argument(name, type=kind)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    client = Client(Site(options.model, options.shard), options.rate)
    start_client(server_address=options.server, client=client.to_client(), insecure=True)


if __name__ == "__main__":
    main()
