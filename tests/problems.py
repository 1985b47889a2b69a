"""Small problems whose answers are known. Nodes import these as `tests.problems:...`."""

import contextlib
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES = 4
L2 = 0.1


def line_model():
    return nn.Linear(FEATURES, 1)


def line_rows(index):
    """Each peer has its own number of rows and its own slope, so every subset has its optimum."""
    random = np.random.RandomState(index)
    inputs = random.normal(size=(24 + 4 * index, FEATURES)) + 0.3 * index
    return inputs, inputs @ random.normal(size=FEATURES) + random.normal(size=len(inputs)) + index


def line_data(index, count):
    return TensorDataset(*map(torch.from_numpy, line_rows(index)))


def line_gradient(index, x, rows=slice(None)):
    """The gradient of the mean squared error plus L2 / 2 |x|^2, with the bias last in x."""
    inputs, targets = (part[rows] for part in line_rows(index))
    design = np.column_stack([inputs, np.ones(len(inputs))])
    return 2 * design.T @ (design @ x - targets) / len(targets) + L2 * x


def line_optimum(indices, by_samples=True):
    shares = [len(line_rows(index)[1]) if by_samples else 1 for index in indices]

    def gradient(x):
        return np.average([line_gradient(index, x) for index in indices], axis=0, weights=shares)

    at_zero = gradient(np.zeros(FEATURES + 1))
    hessian = np.array([gradient(unit) - at_zero for unit in np.eye(FEATURES + 1)])
    return np.linalg.solve(hessian, -at_zero)


def line_vector(weights):
    return np.append(weights["weight"].numpy(), weights["bias"].numpy())


def line(algorithm="auto", **training):
    """The sections of a topology for the line, at full batch unless `training` says otherwise."""
    defaults = {"batch_size": "full", "dtype": "float64", "l2": L2, "loss": "mse"}
    return {
        "model": {"factory": "tests.problems:line_model"},
        "data": {"factory": "tests.problems:line_data"},
        "algorithm": algorithm,
        "training": defaults | training,
    }


def noisy_model():
    """Has every kind of state that a resume must restore."""
    return nn.Sequential(
        nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.2), nn.Linear(16, 1)
    )


def scripted_mse(output, target):
    """The mean squared error, with troubles that the environment schedules by call number."""
    scripted_mse.calls = calls = getattr(scripted_mse, "calls", 0) + 1
    if calls == int(os.environ.get("SIGNAL_CALL", 0)):
        os.kill(os.getpid(), getattr(signal, os.environ["SIGNAL"]))
    # A test holds a run back, however fast the machine, by the seconds in this file.
    with contextlib.suppress(KeyError, FileNotFoundError, ValueError):
        time.sleep(float(Path(os.environ["BRAKE"]).read_text()))
    return nn.functional.mse_loss(output.flatten(), target)


def blobs_model():
    return nn.Sequential(
        *(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.ReLU()),
        *(nn.Linear(24, 16), nn.ReLU(), nn.Linear(16, 3)),
    )


def blobs_data(index, count):
    """Three classes that are easy to tell apart, and a little shifted at each peer."""
    generator = torch.Generator().manual_seed(index)
    labels = torch.arange(160 + 8 * index) % 3
    inputs = torch.randn(len(labels), 8, generator=generator) + 0.2 * index
    return TensorDataset(inputs + 4 * torch.eye(8)[labels], labels)


def blobs(**training):
    """The sections of a topology for the default method, with minibatches and BatchNorm."""
    return {
        "model": {"factory": "tests.problems:blobs_model"},
        "data": {"factory": "tests.problems:blobs_data"},
        "training": {"batch_size": 8, "iterations": 64} | training,
    }
