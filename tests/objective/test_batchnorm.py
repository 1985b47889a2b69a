import copy

import pytest
import torch
from torch import nn

from dasgd_node.objective.batchnorm import NetworkNorms, batch_norms


def model():
    torch.manual_seed(0)
    layers = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten(), nn.Linear(36, 5)
    return nn.Sequential(*layers, nn.BatchNorm1d(5, affine=False), nn.Linear(5, 2)).double()


def gradient(net, inputs, labels):
    loss = nn.functional.cross_entropy(net(inputs), labels)
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(net.parameters()))])


@pytest.mark.parametrize("shifted", [True, False])
def test_shifted_nodes_of_one_class_each_give_the_gradient_of_the_pooled_batch(shifted):
    pooled = model()
    inputs = torch.randn(2, 16, 2, 3, 3).double() + torch.arange(2).view(2, 1, 1, 1, 1)
    labels = torch.arange(2)[:, None].expand(2, 16)
    nodes = [copy.deepcopy(pooled) for _ in range(2)]
    norms = [NetworkNorms(list(batch_norms(net)), inputs, shifted) for net in nodes]
    for _ in range(500):
        found = sum(map(gradient, nodes, inputs, labels)) / 2
        network = sum(norm.moments() for norm in norms) / 2
        for norm in norms:
            norm.absorb(network, 0)
    expected = gradient(pooled, inputs.flatten(0, 1), labels.flatten())
    error = (found - expected).norm() / expected.norm()
    assert error < 1e-4 if shifted else error > 0.3


def test_unshifted_layers_are_plain_batchnorm():
    plain, taken_over = model(), model()
    inputs, labels = torch.randn(8, 2, 3, 3).double(), torch.arange(8) % 2
    NetworkNorms(list(batch_norms(taken_over)), inputs, shifted=False)
    assert torch.allclose(gradient(taken_over, inputs, labels), gradient(plain, inputs, labels))
