"""No faulty device is at hand, so layers stand in for kernels that are wrong in one layout."""

import copy
import logging
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from dasgd_node.data.batches import Samples
from dasgd_node.data.catalogue import given_source
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import InputError
from dasgd_node.models.devices import CPU, allow_tf32, pick_device
from dasgd_node.objective import proof
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.losses import measures
from dasgd_node.objective.preparation import (
    AS_WRITTEN,
    PRIVATE,
    TUNED,
    PreparedModel,
    place_measures,
)
from dasgd_node.objective.proof import PLAIN, Placement, placements, prove
from dasgd_node.topology.settings import Training
from tests import problems
from tests.harness import ring, simulated

CHANNELS_LAST = Placement(CPU, channels_last=True)
IMAGES = 5 + torch.rand(16, 3, 6, 6, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 2


def spoiled(x):
    """The same values, with a wrong gradient if they lie channels-last."""
    return x if x.is_contiguous() else 2 * x.detach() - x


class WrongBackwards(nn.Module):
    def forward(self, x):
        return spoiled(x)


class Viewing(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x)


class Sampling(nn.Module):
    def forward(self, x):
        return x * torch.randn_like(x)


def around(layer):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), layer, nn.Flatten(), nn.Linear(64, 2))


def learner(model, passes=AS_WRITTEN):
    data = given_source(TensorDataset(IMAGES, LABELS)).open({})
    sizes = {"samples": {"a": 16}, "shape": None, "outputs": 2, "batch_size": 16}
    spec = DataSpec(preprocessing={}, loss="cross_entropy", target_mean=[], target_scale=1, **sizes)
    samples, scores = Samples(data, 16, np.zeros(16, bool), 0), measures(spec.loss, None, None)
    return Learner(model, samples, scores, spec, Training(), CPU, passes, 0)


@pytest.mark.parametrize("layer", [WrongBackwards(), Viewing()])
def test_a_layout_that_spoils_the_gradient_is_given_up(layer):
    plain = copy.deepcopy(model := around(layer))
    prepared = learner(model)
    assert prepared.model.description().startswith("the CPU, in float32; the CPU, channels-last ")
    prepared.model.loss(prepared.samples.trial()).backward()
    functional.cross_entropy(plain(IMAGES), LABELS).backward()
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)


@pytest.mark.parametrize("passes", [AS_WRITTEN, TUNED, PRIVATE])
@pytest.mark.parametrize("layer", [nn.BatchNorm2d(4), nn.Dropout(), Sampling()])
def test_a_sound_model_keeps_the_fastest_placement(layer, passes):
    prepared = learner(around(copy.deepcopy(layer)), passes).model
    assert (prepared.placement, prepared.setbacks) == (CHANNELS_LAST, [])
    assert prepared.module[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_the_proof_leaves_no_trace_in_the_model():
    before = copy.deepcopy((model := around(nn.BatchNorm2d(4)).eval()).state_dict())
    assert prove(model, lambda _: model(IMAGES), 0, [CHANNELS_LAST, PLAIN]) == (CHANNELS_LAST, [])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=False)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(layer.training for layer in model.modules())


def test_under_privacy_the_proof_sees_no_true_row():
    seen, model = [], around(nn.ReLU())
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    learner(model, PRIVATE)
    assert [len(rows) for rows in seen].count(proof.PROOF_ROWS) == 2
    assert all(rows.max() < IMAGES.min() for rows in seen)


def test_the_plain_cpu_has_nothing_to_prove():
    assert prove(nn.Linear(2, 2), pytest.fail, 0, placements(CPU, False, True)) == (PLAIN, [])


@pytest.mark.parametrize("faulty", [None, "avg_pool2d", "batch_norm"])
def test_a_stand_in_takes_the_proof_for_a_large_model(monkeypatch, faulty):
    if faulty:
        sound = getattr(functional, faulty)
        monkeypatch.setattr(functional, faulty, lambda x, *rest: sound(spoiled(x), *rest))
    model, gradients = around(nn.ReLU()), []
    model[0].weight.register_hook(gradients.append)
    placement, _ = prove(model, lambda _: model(IMAGES), 1e12, [CHANNELS_LAST, PLAIN])
    assert (placement, gradients) == (PLAIN if faulty else CHANNELS_LAST, [])


def test_the_rounding_of_tf32_does_not_fail_a_deep_network():
    def rounded(layer, inputs):
        (x,) = inputs
        return x if x.is_contiguous() else x * (1 + 2**-11 * torch.randn(x.shape))

    torch.manual_seed(0)
    model, images = torchvision.models.resnet50().eval(), torch.rand(4, 3, 64, 64)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_pre_hook(rounded)
    assert prove(model, lambda _: model(images), 0, [CHANNELS_LAST, PLAIN]) == (CHANNELS_LAST, [])


def test_a_gpu_falls_back_one_step_at_a_time(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 7))
    gpu = torch.device("cuda:0")
    steps = [(gpu, True, True), (gpu, True), (gpu, False, True), (gpu,), (CPU, True), (CPU,)]
    assert placements(gpu, True, True) == [Placement(*step) for step in steps]
    assert not any(step.tf32 for step in placements(gpu, True, tf32=False))


def test_without_tf32_neither_kind_of_product_is_shortened():
    torch.backends.cuda.matmul.allow_tf32 = True
    allow_tf32(False)
    allowed = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    allow_tf32(True)
    assert allowed == (False, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a torch that cannot use a GPU")
def test_a_gpu_that_torch_offers_and_cannot_use_is_passed_over(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(logging.getLogger("dasgd"), "propagate", True)
    assert pick_device("auto", torch.float32, 0) == CPU
    assert "cannot compute on cuda:0" in caplog.text
    with pytest.raises(InputError, match="cannot compute on cuda:0"):
        pick_device("cuda", torch.float32, 0)


def test_every_node_logs_what_it_computes_on(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("dasgd"), "propagate", True)
    caplog.set_level(logging.INFO, "dasgd")
    simulated(ring(2, **problems.line(iterations=1)), tmp_path)
    told = [r.peer for r in caplog.records if r.message == "computing on the CPU, in float64"]
    assert sorted(told) == ["n0", "n1"]


class Margin(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("order", torch.arange(2), persistent=False)


def test_the_tensors_of_a_loss_or_metric_follow_the_model_and_the_users_stay():
    given = {
        "module": nn.CrossEntropyLoss(torch.ones(2)),
        "partial": partial(functional.cross_entropy, weight=torch.ones(2)),
        "unsaved": Margin(),
    }
    model = PreparedModel(nn.Identity(), given, torch.device("meta"))
    model.dtype = torch.float64
    place_measures(model, None)

    def held(found):
        tensors = (
            found["module"].weight,
            found["partial"].keywords["weight"],
            found["unsaved"].order,
        )
        return [(tensor.device.type, tensor.dtype) for tensor in tensors]

    assert held(model.measures) == [("meta", torch.float64)] * 2 + [("meta", torch.int64)]
    assert held(given) == [("cpu", torch.float32)] * 2 + [("cpu", torch.int64)]
