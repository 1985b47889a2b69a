"""Models that are legitimate but unusual either train as written or are refused by name."""

import pytest
import scipy.sparse
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import dasgd_node
from dasgd_node.data.catalogue import given_source
from dasgd_node.errors import InputError
from dasgd_node.objective.task import Given
from tests.harness import ring, simulated


def trained(out, build, rows, iterations=250):
    """The saved model in plain PyTorch, and the run's summary."""
    torch.manual_seed(0)
    data = [TensorDataset(*rows(600)) for _ in range(2)]
    document = ring(2, training={"iterations": iterations, "batch_size": 16})
    result = simulated(document, out, lambda index: Given(build(), given_source(data[index])))
    model = build()
    model.load_state_dict(load_file(out / "n0" / "model.safetensors"))
    return model.eval(), result


def quadrants(count):
    inputs = torch.randn(count, 2)
    return inputs, (inputs.prod(1) > 0).long()


class NormThenActivate(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.tower(x[:, :1]) * self.tower(x[:, 1:]))


def without_beta():
    norm = nn.BatchNorm1d(32)
    norm.bias = None
    return nn.Sequential(nn.Linear(2, 32), norm, nn.ReLU(), nn.Linear(32, 2))


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.Sequential(nn.Linear(2, 32), NormThenActivate(32), nn.Linear(32, 2)),
        Twice,
        without_beta,
    ],
    ids=["a subclass", "called twice", "without beta"],
)
def test_unusual_batchnorm_trains_as_written(tmp_path, build):
    model, _ = trained(tmp_path, build, quadrants)
    inputs, labels = quadrants(1000)
    assert (model(inputs).argmax(1) == labels).float().mean() > 0.93
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


def test_batchnorm_that_the_model_keeps_in_evaluation_mode_keeps_its_statistics(tmp_path):
    class Keeping(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    def build():
        model = Keeping(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
        model[1].running_mean += 5
        return model

    model, _ = trained(tmp_path, build, quadrants, iterations=10)
    assert model[1].running_mean.tolist() == [5] * 4


def test_only_a_bias_that_batchnorm_cancels_is_held_at_zero(tmp_path):
    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.cancelled, self.shared, self.head = (
                nn.Linear(2, 8),
                nn.Linear(8, 8),
                nn.Linear(8, 2),
            )
            self.first, self.second = nn.BatchNorm1d(8), nn.BatchNorm1d(8)

        def forward(self, x):
            x = self.shared(self.first(self.cancelled(x)).relu())
            return self.head(x.relu() + self.second(x))

    model, _ = trained(tmp_path, Both, quadrants, iterations=20)
    assert not model.cancelled.bias.any()
    assert model.shared.bias.all()


@pytest.mark.parametrize("length", [9, 10])
def test_token_outputs_are_read_with_classes_last_also_where_length_equals_classes(
    tmp_path, length
):
    def tokens(count):
        inputs = torch.randint(10, (count, length))
        return inputs, (inputs + 1) % 10

    def build():
        return nn.Sequential(nn.Embedding(10, 16), nn.Linear(16, 10))

    assert trained(tmp_path, build, tokens, iterations=100)[1]["test_accuracy"] == 1


def test_batches_whose_labels_are_all_ignored_are_not_divergence(tmp_path):
    def mostly_unlabelled(count):
        inputs = torch.randn(count, 2)
        return inputs, torch.where(torch.rand(count) < 0.9, -100, (inputs[:, 0] > 0).long())

    model, _ = trained(tmp_path, lambda: nn.Linear(2, 2), mostly_unlabelled)
    assert model(torch.tensor([[-2.0, 0], [2, 0]])).argmax(1).tolist() == [0, 1]


@pytest.mark.parametrize("shape", [(5,), (5, 1)])
def test_targets_at_every_step_are_rescaled(tmp_path, shape):
    def prices(count):
        inputs = torch.randn(count, 5, 3)
        return inputs, (3e5 + 1e4 * inputs.sum(2)).view(count, *shape)

    model, _ = trained(tmp_path, lambda: nn.Linear(3, 1), prices)
    inputs, targets = prices(100)
    assert (model(inputs).view_as(targets) - targets).abs().mean() < 500


def test_a_last_layer_that_cannot_take_the_scale_is_saved_as_it_was_scored(tmp_path):
    def rows(count):
        inputs = torch.randn(count, 3)
        return inputs, 3 * inputs.sum(1)

    def build():
        return nn.Sequential(
            nn.Linear(3, 8), nn.utils.parametrizations.weight_norm(nn.Linear(8, 1))
        )

    model, result = trained(tmp_path, build, rows)
    inputs, targets = rows(1000)
    assert result["test_loss"] < 0.1
    assert (model(inputs).flatten() - targets).square().mean() < 0.1


def holding(name, tensor):
    model = nn.Linear(2, 2)
    model.register_buffer(name, tensor)
    return model


def layers(first=None):
    return nn.Sequential(first or nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))


class Checkpointed(nn.Sequential):
    """Nothing before the checkpoint is trained, so that no error would show a lost gradient."""

    def forward(self, x):
        return checkpoint(super().forward, x.detach().requires_grad_(), use_reentrant=True)


def halves(count=100):
    inputs = torch.randn(count, 2)
    return inputs, (inputs.sum(1) > 0).long()


def normed():
    return layers(nn.utils.weight_norm(nn.Linear(2, 8)))


def turning():
    return holding("turns", torch.polar(torch.ones(3), torch.arange(3.0)))


# Each model, and the plain one that must load what it saves.
WRAPPED = {
    "compiled": (lambda: torch.compile(layers(), backend="eager"), layers),
    "parallel inside": (lambda: layers(nn.DataParallel(nn.Linear(2, 8))), layers),
    "lazy": (lambda: layers(nn.LazyLinear(8)), layers),
    "checkpointed": (lambda: Checkpointed(*layers()), layers),
    "weight_norm": (normed, normed),
    "complex buffer": (turning, turning),
    "one logit": (lambda: nn.Linear(2, 1), lambda: nn.Linear(2, 1)),
}


@pytest.mark.filterwarnings("ignore:.*(weight_norm|None of the inputs)")
@pytest.mark.parametrize("kind", WRAPPED)
def test_what_a_plain_loop_trains_trains_and_saves_plain_keys(tmp_path, kind):
    torch.manual_seed(0)
    build, plain = WRAPPED[kind]
    dasgd_node.simulate(build(), [halves(), halves()], iterations=150, out=tmp_path)
    plain().load_state_dict(load_file(tmp_path / "n0" / "model.safetensors"))
    inputs, labels = halves()
    answers = torch.tensor(dasgd_node.predict(tmp_path, inputs, model=plain()))
    assert (answers == labels).float().mean() > 0.9


def test_sparse_matrices_train_as_their_dense_forms_do():
    model, dense = layers(), [halves(), halves()]
    sparse = [(scipy.sparse.coo_matrix(inputs.numpy()), labels.numpy()) for inputs, labels in dense]
    one, other = (dasgd_node.simulate(model, data, iterations=5) for data in (dense, sparse))
    assert torch.equal(one[0].weight, other[0].weight)


def test_one_logit_for_many_classes_is_refused():
    data = torch.randn(30, 2), torch.arange(30) % 3
    with pytest.raises(InputError, match="give it 3 outputs"):
        dasgd_node.simulate(nn.Linear(2, 1), [data, data])


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: holding("links", torch.eye(2).to_sparse()), "'links' is sparse"),
        (lambda: holding("phases", torch.ones(2, dtype=torch.cdouble)), "'phases' is complex"),
    ],
)
def test_state_that_cannot_travel_is_refused_by_name(tmp_path, build, words):
    with pytest.raises(InputError, match=words):
        trained(tmp_path, build, quadrants)
