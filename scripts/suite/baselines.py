"""Run centralised AdamW and FedAvg over each task's rates and seeds.

    python -m scripts.suite.baselines --results suite.jsonl [--tasks NAME ...]

Each run appends one JSON line, with a null score if it diverged. Runs already in the file are
skipped, and processes given different tasks or methods can share one file.
"""

import math
import time
from copy import deepcopy
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from .results import Results, parser_for
from .tasks import NODES, TASKS, Task, score, shards

LOSSES = {"cross_entropy": functional.cross_entropy, "mse": functional.mse_loss}


def train_adamw(task: Task, model: nn.Module, train: TensorDataset, rate: float, seed: int) -> None:
    """Train on the pooled shards, with the batch that all nodes together would see."""
    columns = zip(*(shard.tensors for shard in shards(train, seed)), strict=True)
    pooled = TensorDataset(*map(torch.cat, columns))
    optimiser = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    for epoch in range(task.epochs):
        _train_epoch(task, model, optimiser, pooled, NODES * task.batch_size, rate, epoch)


def train_fedavg(
    task: Task, model: nn.Module, train: TensorDataset, rate: float, seed: int
) -> None:
    """Each round, train one local epoch a shard, then average weights and buffers."""
    clients = [(deepcopy(model), shard) for shard in shards(train, seed)]
    for epoch in range(task.epochs):
        for local, shard in clients:
            local.load_state_dict(model.state_dict())
            # Momentum restarts each round, as usual: it belongs to the weights just replaced.
            optimiser = torch.optim.SGD(local.parameters(), lr=rate, momentum=0.9, fused=True)
            _train_epoch(task, local, optimiser, shard, task.batch_size, rate, epoch)
        states = [local.state_dict() for local, _ in clients]
        model.load_state_dict(
            {name: sum(state[name] for state in states) / NODES for name in states[0]}
        )


METHODS = {"adamw": train_adamw, "fedavg": train_fedavg}


def _train_epoch(
    task: Task,
    model: nn.Module,
    optimiser: torch.optim.Optimizer,
    train: TensorDataset,
    batch_size: int,
    peak_rate: float,
    epoch: int,
) -> None:
    batches = torch.randperm(len(train)).split(batch_size)
    for step, rows in enumerate(batches):
        progress = (epoch + step / len(batches)) / task.epochs
        optimiser.param_groups[0]["lr"] = peak_rate * (1 + math.cos(math.pi * progress)) / 2
        inputs, targets = train[rows]
        optimiser.zero_grad()
        LOSSES[task.loss](model(inputs), targets).backward()
        optimiser.step()


class _RawUnits(nn.Module):
    """Maps predictions of standardised targets back to the units that are scored."""

    def __init__(self, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.mean, self.std = mean, std

    def forward(self, predictions: Tensor) -> Tensor:
        return predictions * self.std + self.mean


def run(task: Task, method: str, rate: float, seed: int) -> tuple[float, float]:
    """Return one run's test score and the seconds its training took."""
    train, test = task.load()
    torch.manual_seed(seed)
    model = scored = task.build_model()
    if task.loss == "mse":
        inputs, targets = train.tensors
        std, mean = torch.std_mean(targets)
        train = TensorDataset(inputs, (targets - mean) / std)
        scored = nn.Sequential(model, _RawUnits(mean, std))
    start = time.perf_counter()
    METHODS[method](task, model, train, rate, seed)
    seconds = time.perf_counter() - start
    return score(scored, test), seconds


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    args = parser.parse_args()

    torch.set_num_threads(1)
    results = Results(args.results)
    for name, seed, method in product(args.tasks, args.seeds, args.methods):
        task = TASKS[name]
        for rate in task.adamw_rates if method == "adamw" else task.fedavg_rates:
            key = {"task": name, "method": method, "rate": rate, "seed": seed}
            key["epochs"] = task.epochs
            if key in results:
                continue
            result, seconds = run(task, method, rate, seed)
            recorded = result if math.isfinite(result) else None  # JSON has no NaN
            results.add(key | {"score": recorded, "seconds": round(seconds, 2)})


if __name__ == "__main__":
    main()
