"""A batch that does not fit is split, and frozen layers stay as narrow as they came."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import dasgd_node
from dasgd_node import InputError
from tests.objective.test_own_loss import each_word, gpt2, learner_of, lora, run, signs, texts


class Cramped(nn.Sequential):
    """Runs out of memory on more than `room` rows."""

    room = 1000

    def forward(self, x):
        if len(x) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)


def with_room(model, room):
    model = copy.deepcopy(model)
    model.room = room
    return model


def padded(samples):
    """Lists cannot be cut, so the parts of such a batch are collated anew."""
    pad = nn.utils.rnn.pad_sequence
    return [row for row, _ in samples], pad([labels for _, labels in samples], True, -100)


class Padding(nn.Module):
    def forward(self, rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True)


@pytest.mark.parametrize("listed", [False, True])
def test_the_parts_gradient_and_scores_are_the_whole_batchs(listed):
    torch.manual_seed(0)
    data = [(torch.randn(n % 5 + 1, 4), torch.randint(2, (n % 5 + 1,))) for n in range(40)]
    data = DataLoader(data, collate_fn=padded) if listed else signs(40)
    model = Cramped(*[Padding()] * listed, nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    found = []
    for room in (1000, 3):
        learner = learner_of(with_room(model, room), data, batch_size=13)
        x = learner.flat.read()
        learner.gradient(x, 0)
        found.append((learner.gradient(x, 1), learner.evaluate(x, learner.samples.held_out())))
    torch.testing.assert_close(*found, atol=1e-6, rtol=1e-5)


def test_a_split_with_dropout_does_not_depend_on_earlier_splits():
    model = with_room(Cramped(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 2)), 3)
    data = signs(40)
    old, new = (learner_of(copy.deepcopy(model), data, batch_size=13) for _ in range(2))
    x = old.flat.read()
    old.gradient(x, 0)
    assert torch.equal(old.gradient(x, 1)[0], new.gradient(x, 1)[0])


def test_a_regression_with_batchnorm_trains_in_parts():
    torch.manual_seed(0)
    model = with_room(Cramped(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)), 16)
    sites = [(inputs, inputs.sum(1)) for inputs in torch.randn(2, 200, 4)]
    assert run(model, sites, batch_size=32, iterations=100)[1]["test_loss"] < 0.4


def test_a_row_that_does_not_fit_is_named():
    def cramped(output, target):
        raise MemoryError

    with pytest.raises(InputError, match="a batch of only 1 does not fit in memory"):
        dasgd_node.simulate(nn.Linear(4, 2), [signs(), signs()], loss=cramped)


def frozen_below():
    model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)).bfloat16()
    model[0].requires_grad_(False)
    return model, signs()


@pytest.mark.parametrize(
    "build", [frozen_below, lambda: (lora(gpt2().bfloat16()), texts(each_word))]
)
def test_frozen_layers_train_at_their_own_width(build):
    model, data = build()
    learner = learner_of(model, data)
    assert learner.gradient(learner.flat.read(), 0)[0].norm() > 0
    widths = {(parameter.requires_grad, parameter.dtype) for parameter in model.parameters()}
    assert widths == {(True, torch.float32), (False, torch.bfloat16)}
