"""Training from Python."""

import copy
import os
import random
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

import dasgd_node
from dasgd_node import InputError
from dasgd_node.deploy.certificates import make_certificates
from tests.data.sites import patients, write_csv
from tests.harness import free_ports, ring, summary


def points(seed, count=200):
    x = torch.randn(count, 2, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] > x[:, 1]).long()


def accuracy(model):
    x, y = points(99, 1000)
    return (model(x).argmax(1) == y).float().mean()


def same(first, second):
    return all(map(torch.equal, first.state_dict().values(), second.state_dict().values()))


def test_simulate_returns_a_trained_copy_and_leaves_the_caller_as_it_was():
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    before, rows, summaries = copy.deepcopy(model), [], []
    datasets = [TensorDataset(*points(0)), points(1), tuple(part.numpy() for part in points(2))]
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1]
    trained = dasgd_node.simulate(
        model, datasets, iterations=80, on_metrics=rows.append, on_finish=summaries.append
    )
    assert accuracy(trained) > 0.95 and not trained.training
    assert same(model, before)
    assert [row["iteration"] for row in rows if row["peer"] == "n2"] == list(range(81))
    assert [s["iterations"] for s in summaries] == [80]
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()
    assert (states[2] == np.random.get_state()[1]).all()


def test_dict_samples_train_under_a_custom_loss_and_metric(tmp_path):
    class Sum(nn.Module):
        def __init__(self):
            super().__init__()
            self.level = nn.Parameter(torch.zeros(()))

        def forward(self, left, right):
            return left + right + self.level

    def pinball(output, target):
        return torch.maximum(0.9 * (target - output), 0.1 * (output - target)).mean()

    def covered(output, target):
        return (output > target).float().mean()

    noise = torch.rand(2, 500, generator=torch.Generator().manual_seed(0))
    datasets = [[{"right": 1.0, "left": 2.0, "y": 3 + e} for e in own] for own in noise]
    trained = dasgd_node.simulate(
        Sum(), datasets, loss=pinball, metric=covered, epochs=10, out=tmp_path
    )
    assert trained.level.item() == pytest.approx(0.9, abs=0.04)
    assert summary(tmp_path)["test_metric"] == pytest.approx(0.9, abs=0.1)


def test_a_named_model_trains_on_a_list_of_files(tmp_path):
    paths = [write_csv(tmp_path / f"{n}.csv", patients(200, n)) for n in range(2)]
    model = dasgd_node.simulate("linear", paths, target="outcome", epochs=5, out=tmp_path / "out")
    assert summary(tmp_path / "out")["test_accuracy"] > 0.7
    assert torch.equal(
        model[1].weight, load_file(tmp_path / "out/n1/model.safetensors")["1.weight"]
    )


def test_a_script_without_a_main_guard_joins_a_command_line_peer(devices, tmp_path):
    task = """
        import torch

        def build_model():
            return torch.nn.Linear(2, 2)

        def load(index, count):
            x = torch.randn(200, 2, generator=torch.Generator().manual_seed(index))
            return list(zip(x, (x[:, 0] > x[:, 1]).long()))
    """
    script = """
        import os, torch, dasgd_node, task

        print("started")
        loader = torch.utils.data.DataLoader(task.load(1, 2), num_workers=1)
        model = dasgd_node.join(torch.nn.Linear(2, 2), loader, id="n1", topology="topology.yaml")
        torch.save(model.state_dict(), "mine.pt")
        print(os.environ["GRPC_VERBOSITY"])
    """
    (tmp_path / "task.py").write_text(textwrap.dedent(task))
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    factories = {"model": {"factory": "task:build_model"}, "data": {"factory": "task:load"}}
    pair = devices(ring(2, training={"epochs": 4}, **factories))
    pair.start("n0")
    environment = {key: value for key, value in os.environ.items() if key != "GRPC_VERBOSITY"}
    ran = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert ran.stdout.split() == ["started", "NONE"], ran.stderr
    assert pair.wait("n0") == [0]
    theirs = dasgd_node.load_model(pair.out / "n0")
    assert torch.equal(theirs.weight, torch.load(tmp_path / "mine.pt")["weight"])
    assert accuracy(theirs) > 0.95


def test_ctrl_c_in_a_notebook_saves_and_the_same_call_resumes_bit_for_bit(tmp_path):
    make_certificates(tmp_path / "certs", ["me"])
    model = nn.Linear(2, 2)
    keywords = {"peers": {"me": f"127.0.0.1:{free_ports(1)[0]}"}, "certs": tmp_path / "certs"}

    def join(out, on_metrics=None):
        return dasgd_node.join(
            model, points(0), id="me", out=out, on_metrics=on_metrics, iterations=400, **keywords
        )

    def interrupt(row):
        if row["iteration"] == 5:
            os.kill(os.getpid(), signal.SIGINT)

    # A shell starts its background jobs with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        join(tmp_path / "broken", interrupt)
    assert summary(tmp_path / "broken/me")["stop_reason"] == "interrupted"
    assert same(join(tmp_path / "broken"), join(None))


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ((nn.Linear(2, 2), [points(0)]), {"epoch": 1}, "did you mean 'epochs'"),
        ((nn.Linear(2, 2), [points(0)]), {"peers": ["a", "b"]}, "1 entries for 2 peers"),
        ((nn.Linear(2, 2), TensorDataset(*points(0))), {}, "one data set a peer"),
        ((nn.Linear(2, 2), points(0)), {}, "data must be a Dataset"),
        (("mlp", ["absent.csv"]), {}, "neither a file"),
        ((nn.Linear, [points(0)]), {}, "must be an nn.Module"),
        ((nn.Linear(3, 2), [points(0)]), {}, "the model cannot take a batch"),
    ],
)
def test_a_wrong_call_says_what_to_change(arguments, settings, message):
    with pytest.raises(InputError, match=message):
        dasgd_node.simulate(*arguments, **settings)


@pytest.mark.parametrize("norm", [nn.Identity, nn.BatchNorm1d])
def test_simulate_under_privacy_returns_a_working_model(norm):
    torch.manual_seed(0)
    model, told = nn.Sequential(nn.Linear(2, 16), norm(16), nn.ReLU(), nn.Linear(16, 2)), []
    datasets = [points(seed, 600) for seed in range(3)]
    trained = dasgd_node.simulate(model, datasets, privacy={"epsilon": 3}, on_finish=told.append)
    assert accuracy(trained) > 0.9
    assert 2.9 < told[0]["epsilon"] <= 3
    assert isinstance(model[1], norm)


def test_a_private_run_leaves_the_callers_logging_alone():
    code = """
        import logging, dasgd_node
        dasgd_node.simulate("linear", "digits", peers=["a"], privacy={"epsilon": 3}, iterations=2)
        print(logging.root.handlers, logging.root.level, logging.getLogger("dasgd").propagate)
    """
    ran = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True)
    assert ran.stdout.split() == [b"[]", b"30", b"True"], ran.stderr
