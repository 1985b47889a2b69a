"""A model's gradient as one vector."""

import torch
from torch import nn

from dasgd_node.objective.flat import LARGE, FlatModel

WIDTH = 512


class Large(nn.Module):
    """Every kind of tensor is large here: sparse, used twice, channels-last and unused."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WIDTH, WIDTH, sparse=True)
        self.twice = nn.Linear(WIDTH, WIDTH)
        self.filters = nn.Conv2d(WIDTH, 32, 3, padding=1).to(memory_format=torch.channels_last)
        self.unused = nn.Linear(WIDTH, WIDTH)

    def forward(self, words):
        features = self.twice(self.twice(self.words(words)).tanh())
        return self.filters(features.movedim(-1, 1)).square().mean()


def test_the_gradient_of_large_tensors_is_pytorchs_and_leaves_the_model_as_it_was():
    torch.manual_seed(0)
    model, words = Large(), torch.randint(WIDTH, (2, 3, 3))
    assert all(layer.weight.numel() >= LARGE for layer in model.children())
    gradient = FlatModel(model, []).gradient(model(words))
    kept = gradient.clone()
    model(words).backward()
    parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
    torch.testing.assert_close(gradient, torch.cat([part.to_dense().flatten() for part in parts]))
    model(words.flip(0) // 2).backward()
    assert torch.equal(gradient, kept)
