"""DistributedDataParallel over gloo: AdamW with one cycle, one forked process a shard."""

import argparse
import json
import math
from pathlib import Path

import torch
from torch import distributed, multiprocessing
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from dasgd_node.node.allocator import keep_freed_memory
from dasgd_node.node.networked import share_of_threads
from scripts.speed.programs.plain import BATCH_SIZE, Site


def _batches(rows: int):
    while True:
        yield from torch.randperm(rows)[: rows - rows % BATCH_SIZE].split(BATCH_SIZE)


def _train(rank: int, options: argparse.Namespace) -> None:
    count = len(options.shards)
    keep_freed_memory()
    torch.set_num_threads(share_of_threads(count))
    torch.manual_seed(options.seed + rank)
    meeting = (options.folder / "meeting").as_uri()
    distributed.init_process_group("gloo", meeting, world_size=count, rank=rank)
    site = Site(options.model, options.shards[rank])
    distributed.all_reduce(rows := torch.tensor(len(site.train)))
    steps = math.ceil(options.epochs * int(rows) / count / BATCH_SIZE)
    model = DistributedDataParallel(site.model, broadcast_buffers=False)
    optimiser = torch.optim.AdamW(model.parameters(), options.rate, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, options.rate, steps)
    for _, batch in zip(range(steps), _batches(len(site.train)), strict=False):
        images, labels = site.train[batch]
        optimiser.zero_grad()
        cross_entropy(site.logits(model, images), labels).backward()
        optimiser.step()
        schedule.step()
    # One process's BatchNorm statistics would favour its own classes.
    for buffer in filter(torch.is_floating_point, site.model.buffers()):
        distributed.all_reduce(buffer.div_(count))
    distributed.all_reduce(counts := torch.tensor([site.score()[1], len(site.test)]))
    if rank == 0:
        torch.save(site.model.state_dict(), options.folder / "model.pt")
        size = sum(parameter.nbytes for parameter in site.model.parameters())
        # A ring all-reduce sends this much. It is calculated, not counted.
        result = {"accuracy": float(counts[0] / counts[1]), "bytes": 2 * (count - 1) * size * steps}
        (options.folder / "result.json").write_text(json.dumps(result))
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"folder": Path, "model": str, "rate": float, "epochs": float, "seed": int}
    for name, kind in kinds.items():
        parser.add_argument(name, type=kind)
    parser.add_argument("shards", nargs="+")
    options = parser.parse_args()
    # An optimiser imports this, which each process would otherwise do for itself.
    import torch._dynamo  # noqa: F401

    multiprocessing.start_processes(_train, (options,), len(options.shards), start_method="fork")


if __name__ == "__main__":
    main()
