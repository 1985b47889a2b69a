"""Opacus's MNIST recipe for epsilon 3, beside `dasgd launch`, on the same cores.

The network and the settings are those of the README of Opacus's MNIST example. Its images are
decoded beforehand here, which spares it the example's data loader.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dasgd_node
from scripts.private.accuracy import PEERS, data_folder, public_samples, score
from scripts.suite.results import Results

EPOCHS, RATE, LEARNING_RATE, SIGMA, CLIPPING = 60, 0.004, 0.15, 1.1, 1.0
DEADLINE = 3600


def race(results: Results) -> None:
    for system, run in (("dasgd", _ours), ("Opacus", _theirs)):
        if (key := {"case": "opacus", "system": system}) not in results:
            results.add(key | run())


def _ours() -> dict[str, float]:
    """Timed from the command's start to its end, with five processes over TLS."""
    data = {"name": "mnist", "path": str(data_folder("mnist"))}
    topology = {"peers": PEERS, "graph": "ring", "model": "small-cnn", "data": data}
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "topology.yaml"), Path(folder, "run")
        file.write_text(json.dumps(topology | {"privacy": {"epsilon": 3}}))
        began = time.monotonic()
        command = sys.executable, "-m", "dasgd_node", "launch", file, "--out", out
        subprocess.run(command, check=True, capture_output=True, timeout=DEADLINE)
        seconds, ended = time.monotonic() - began, json.loads((out / "summary.json").read_text())
        found = score(dasgd_node.load_model(out), *public_samples("mnist", "test"))
    return {
        "score": found,
        "seconds": seconds,
        "epsilon": ended["epsilon"],
        "epochs": ended["epochs"],
    }


def _theirs() -> dict[str, float]:
    """Only its training loop is timed."""
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    train, engine = TensorDataset(*public_samples("mnist", "train")), PrivacyEngine()
    private, optimizer, loader = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), LEARNING_RATE),
        data_loader=DataLoader(train, round(RATE * len(train))),
        noise_multiplier=SIGMA,
        max_grad_norm=CLIPPING,
    )
    began = time.monotonic()
    for _ in range(EPOCHS):
        for rows in loader.batch_sampler:
            inputs, labels = train[torch.tensor(rows)]
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(inputs), labels).backward()
            optimizer.step()
    seconds, found = time.monotonic() - began, score(model.eval(), *public_samples("mnist", "test"))
    return {
        "score": found,
        "seconds": seconds,
        "epsilon": engine.get_epsilon(1e-5),
        "epochs": EPOCHS,
    }
