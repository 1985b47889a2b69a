"""Frozen weights and code are not sent or stored, so peers and resumes must bring the same."""

import os
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from dasgd_node.data.datasets import given_source
from dasgd_node.errors import InputError, Interrupted, StorageError
from dasgd_node.node.record import Record
from dasgd_node.objective.task import Given
from tests.harness import metrics, ring, simulated
from tests.objective.test_own_loss import each_word, gpt2, lora, signs, texts

CHECKPOINT = "checkpoint.safetensors"


def network(activation=nn.ReLU, seed=0, factor=1.0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 8).requires_grad_(False), activation(), nn.Linear(8, 2))
    model[0].weight.mul_(factor)
    return model


def train(out, build, stop_at=None, data=signs, **sections):
    """`build` takes a peer's place. Returns the bytes of the one model that all peers saved."""
    training = {"iterations": 30, "pace": "fixed"}
    document = ring(3, model="given", data="given", training=training, **sections)
    leaving = threading.Event()

    def given(index):
        model = build(index)
        torch.manual_seed(index)
        return Given(model, given_source(data()))

    def watch(row):
        if row["iteration"] == stop_at:
            leaving.set()

    if stop_at:
        with pytest.raises(Interrupted):
            simulated(document, out, given, watch, leaving)
        return None
    simulated(document, out, given)
    (model,) = {path.read_bytes() for path in out.glob("*/model.safetensors")}
    return model


@pytest.mark.parametrize("privacy", ["trusted", {"epsilon": 3}])
@pytest.mark.parametrize(
    ("odd", "change", "words"),
    [
        (0, {"seed": 1}, "the frozen weights at n0 differ from those at n1"),
        (2, {"factor": 1.001}, "the frozen weights at n2 differ .* '0.weight'"),
        (1, {"activation": nn.Sigmoid}, "other outputs at n1 than at n0, n2"),
    ],
)
def test_a_peer_with_another_model_is_named_and_no_run_begins(
    tmp_path, odd, change, words, privacy
):
    with pytest.raises(InputError, match=words):
        train(tmp_path, lambda i: network(**change if i == odd else {}), privacy=privacy)
    assert not list(tmp_path.glob(f"*/{CHECKPOINT}"))


@pytest.mark.parametrize(
    ("change", "words"),
    [({"seed": 1}, "other frozen weights"), ({"activation": nn.Sigmoid}, "the code has changed")],
)
def test_a_resume_with_another_model_is_refused_and_the_right_one_goes_on(tmp_path, change, words):
    train(tmp_path / "a", lambda i: network(), stop_at=10)
    with pytest.raises(StorageError, match=f"n1.{CHECKPOINT} .*{words}"):
        train(tmp_path / "a", lambda i: network(**change if i == 1 else {}))
    assert train(tmp_path / "a", lambda i: network()) == train(tmp_path / "b", lambda i: network())


def test_frozen_weights_that_differ_by_rounding_become_the_first_peers_for_good(tmp_path):
    def build(index):
        return network(factor=1 + 2e-7 * index)

    train(tmp_path / "a", build, stop_at=10)
    assert train(tmp_path / "a", build) == train(tmp_path / "b", lambda i: network())


def test_a_checkpoint_that_holds_all_frozen_weights_resumes_with_those(tmp_path):
    train(tmp_path / "a", lambda i: network(), stop_at=10)
    for path in tmp_path.glob(f"a/*/{CHECKPOINT}"):
        record = Record.unpack(path.read_bytes())
        del record.header["origin"]
        frozen = {f"frozen/0.{name}": t for name, t in network()[0].state_dict().items()}
        path.write_bytes(Record(record.header, record.tensors | frozen).pack())
    train(tmp_path / "a", lambda i: network(seed=i), stop_at=20)
    resumed = train(tmp_path / "a", lambda i: network(seed=i))
    assert resumed == train(tmp_path / "b", lambda i: network())


class Sampling(nn.Module):
    def forward(self, x):
        return x + torch.randn_like(x)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.passes = 1

    def forward(self, x):
        self.passes += self.training
        return x / self.passes


@pytest.mark.parametrize("layer", [Sampling, Annealed])
def test_a_model_whose_outputs_vary_by_themselves_still_resumes(tmp_path, layer):
    train(tmp_path, lambda i: network(layer), stop_at=10)
    assert train(tmp_path, lambda i: network(layer))


def test_a_lora_runs_checkpoint_follows_its_adapter_and_resumes_bit_for_bit(tmp_path):
    def build(index):
        torch.manual_seed(0)
        return lora(gpt2(width=128))

    def data():
        return texts(each_word)

    train(tmp_path / "a", build, stop_at=10, data=data)
    adapter = sum(p.nbytes for p in build(0).parameters() if p.requires_grad)
    assert (tmp_path / "a" / "n0" / CHECKPOINT).stat().st_size < 10 * adapter
    assert train(tmp_path / "a", build, data=data) == train(tmp_path / "b", build, data=data)
    assert not any("lm_head" in name for name in load_file(tmp_path / "a/n0/model.safetensors"))


def with_own_head():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2048), nn.ReLU(), nn.Linear(2048, 10))
    model[3].bias.data.add_(int.from_bytes(os.urandom(3), "big") / 2**24)
    return model


def test_a_new_run_sends_only_the_first_weights_that_differ(tmp_path):
    model = {"factory": "tests.objective.test_same_model:with_own_head"}
    keys = {"algorithm": "auto", "training": {"iterations": 2}, "network": {"traffic": "low"}}
    simulated(ring(2, model=model, data={"name": "digits"}, **keys), tmp_path)
    assert 4 * 2048 * 10 < metrics(tmp_path / "n0")[0]["bytes_sent"] < 4 * 2048 * 64 / 4
    assert len({(tmp_path / peer / "model.safetensors").read_bytes() for peer in ("n0", "n1")}) == 1
