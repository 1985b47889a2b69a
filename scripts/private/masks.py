"""What masks add to an iteration of the paper's CIFAR-10 network."""

import time
from unittest.mock import patch

import torch

import dasgd_node
from dasgd_node.privacy.masks import Masks
from scripts.private.accuracy import PEERS, data_folder
from scripts.suite.results import Results

STEPS = 4
# A plan for all of CIFAR-10 samples about this share of it a step.
RATE = 0.08


def overhead(results: Results) -> None:
    """Simulated peers take turns on one thread, so the times of all five add up."""
    if (key := {"case": "masks"}) in results:
        return
    torch.set_num_threads(1)
    masking, add = [], Masks._add

    def timed(*arguments: object) -> None:
        began = time.perf_counter()
        add(*arguments)
        masking.append(time.perf_counter() - began)

    def seconds_an_iteration(**settings: object) -> float:
        ends = {}
        dasgd_node.simulate(
            "cifar10-cnn",
            {"name": "cifar10", "path": data_folder("cifar10")},
            peers=PEERS,
            on_metrics=lambda row: ends.setdefault(row["iteration"], time.perf_counter()),
            **settings,
        )
        return (ends[max(ends) - 1] - ends[max(ends) - STEPS + 1]) / (STEPS - 2)

    with patch.object(Masks, "_add", timed):
        private = seconds_an_iteration(
            privacy={"epsilon": 3}, iterations=STEPS, epochs=STEPS * RATE
        )
    found = {
        "masks_seconds": sum(masking) / STEPS,
        "private_seconds": private,
        "trusted_seconds": seconds_an_iteration(iterations=3 * STEPS),
    }
    results.add(key | found)
