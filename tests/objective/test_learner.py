"""What happens to a model's state between the first gradient and the saved file."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import Dataset, TensorDataset

from dasgd_node import load_model, simulate
from dasgd_node.data.catalogue import given_source
from dasgd_node.models import built_in
from dasgd_node.objective.task import Given
from dasgd_node.topology.model import PAPER_MODEL_SIZES
from tests import problems
from tests.harness import metrics, real_data, ring, simulated, summary


def train(out, build, algorithm="auto", count=3, data=None, **training):
    """Train `build()` on the line's data, and return the saved weights."""
    settings = {"batch_size": 8, "iterations": 20, "dtype": None, "l2": 0} | training

    def given(index):
        torch.manual_seed(0)
        model = build()
        torch.manual_seed(index)
        return Given(model, data and given_source(data(index)))

    simulated(ring(count, **problems.line(algorithm, **settings)), out, given)
    assert len({path.read_bytes() for path in out.glob("*/model.safetensors")}) == 1
    return load_file(out / "n1" / "model.safetensors")


@pytest.mark.parametrize("algorithm", ["auto", "paper", {"name": "paper", "mixing_rounds": 1}])
def test_batchnorm_ends_with_the_networks_statistics_updated_once_an_iteration(tmp_path, algorithm):
    """The peers' inputs lie apart, so their variances would not average."""

    def data(index):
        inputs = torch.randn(2000, 4) * torch.tensor([1, 1, 0, 0.01]) + 5 * index
        inputs[:, 2:] += 40 - 5 * index
        return TensorDataset(inputs, torch.randn(2000))

    def build():
        return nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))

    saved = train(tmp_path, build, algorithm, count=5, data=data, batch_size=64, iterations=150)
    counter = saved["0.num_batches_tracked"]
    assert (counter.shape, counter.dtype, counter.item()) == ((), torch.int64, 150)
    assert saved["0.running_mean"].tolist() == pytest.approx([10, 10, 40, 40], rel=0.02)
    variance = saved["0.running_var"]
    assert variance[[0, 1, 3]].tolist() == pytest.approx([51, 51, 1e-4], rel=0.1)
    assert 0 < variance[2] < 1e-6


class Odd(nn.Module):
    """A frozen backbone, tied weights and a parameter that is never used."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 5000), nn.BatchNorm1d(5000), nn.Linear(5000, 6))
        self.backbone.requires_grad_(False)
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        return self.head(self.second(self.first(self.backbone(x)).relu()))


def test_frozen_tied_and_unused_parameters_work_and_only_trained_ones_travel(tmp_path):
    saved = train(tmp_path, Odd, iterations=40)
    torch.manual_seed(0)
    initial = Odd().state_dict()
    assert initial.keys() - saved.keys() == {"second.weight"}
    loaded = load_model(tmp_path / "n0", model=Odd())
    assert torch.equal(loaded.second.weight, saved["first.weight"])
    for name in saved:
        kept = name.startswith(("backbone", "unused"))
        assert torch.equal(saved[name], initial[name]) == kept, name
    sent = [row["bytes_sent"] for row in metrics(tmp_path / "n1")]
    trained = sum(p.numel() for p in Odd().parameters() if p.requires_grad)
    assert sent[0] < 20 * 4 * trained + 3 * 2 * 4 * 5000
    assert sent[25] - sent[24] < 2 * (2 * 4 * trained + 50)


class Mixed(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.scale = nn.Parameter(torch.rand(4, 4).t().to(dtype), requires_grad=False)
        self.layer = nn.Linear(4, 1, dtype=dtype)
        self.register_buffer("exact", torch.rand(3, 2, dtype=torch.float64).t())
        self.register_buffer("coarse", torch.rand(3).bfloat16())
        self.register_buffer("mask", torch.rand(3) > 0.5)

    def forward(self, x):
        return self.layer(x @ self.scale)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_tensors_come_back_exact_and_at_their_own_width(tmp_path, dtype):
    saved = train(tmp_path, lambda: Mixed(dtype))
    torch.manual_seed(0)
    for name, tensor in Mixed(dtype).state_dict().items():
        assert saved[name].dtype == tensor.dtype
        assert torch.equal(saved[name], tensor) != name.startswith("layer"), name


def test_both_gradients_of_an_iteration_see_the_same_masks_and_crops(tmp_path):
    seen = []

    class Jittered(Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, row):
            return torch.rand(4), 0.0

    def build():
        model = nn.Sequential(nn.Dropout(0.5), nn.Linear(4, 1))
        model[0].register_forward_hook(
            lambda layer, _, out: seen.append(out) if layer.training else None
        )
        return model

    train(tmp_path / "n", build, "paper", count=2, data=lambda index: Jittered(), iterations=6)
    times = [sum(torch.equal(one, other) for other in seen) for one in seen]
    # A batch serves both points. The first also serves Line 1, and the last the final score.
    assert sorted(times) == [1] * 2 + [2] * 20 + [3] * 6


def test_a_model_that_views_its_feature_maps_trains(tmp_path):
    class Viewing(nn.Module):
        def __init__(self):
            super().__init__()
            self.filters, self.head = nn.Conv2d(2, 3, 3), nn.Linear(12, 1)

        def forward(self, x):
            return self.head(self.filters(x).view(len(x), -1))

    def data(index):
        images = torch.randn(200, 2, 4, 4)
        return TensorDataset(images, images[:, 0, 1, 1])

    train(tmp_path, Viewing, data=data, iterations=300)
    assert summary(tmp_path / "n0")["test_loss"] < 0.01


@pytest.mark.parametrize(
    ("name", "shape", "classes"),
    [
        ("mnist-cnn", (1, 28, 28), 10),
        ("cifar10-cnn", (3, 32, 32), 10),
        ("cifar100-cnn", (3, 32, 32), 100),
    ],
)
def test_the_papers_networks_have_the_sizes_that_check_states(name, shape, classes):
    model = built_in.named_model(name, shape, classes)
    assert model(torch.zeros(2, *shape)).shape == (2, classes)
    assert sum(parameter.numel() for parameter in model.parameters()) == PAPER_MODEL_SIZES[name]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 8, 8), (3, 33, 31), (3, 224, 100), (2, 5, 90)])
def test_the_small_cnn_stays_small_on_any_image(shape):
    model = built_in.named_model("small-cnn", shape, 4)
    assert model(torch.zeros(2, *shape)).isfinite().all()
    assert sum(parameter.numel() for parameter in model.parameters()) < 30_000


@pytest.mark.long
def test_the_papers_cnn_learns_real_mnist(tmp_path):
    data = {"name": "mnist", "path": str(real_data("mnist")), "partition": "paper", "limit": 4000}
    training = {"iterations": 150, "batch_size": 8, "evaluate_every": 1000}
    result = simulated(ring(model="mnist-cnn", data=data, training=training), tmp_path)
    assert result["test_accuracy"] > 0.75


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_node_and_a_cpu_node_end_with_the_same_model(tmp_path):
    peers = [{"id": "n0", "device": "cuda"}, {"id": "n1", "device": "cpu"}]
    result = simulated(ring(peers=peers, model="cnn", training={"epochs": 5}), tmp_path)
    assert result["test_accuracy"] > 0.95
    assert summary(tmp_path / "n0")["device"] == "cuda:0"
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1


def test_a_loss_that_holds_weights_follows_the_model_and_is_left_as_it_was():
    loss, inputs = nn.CrossEntropyLoss(torch.tensor([1.0, 3.0])), torch.randn(200, 2)
    data = [(inputs, (inputs[:, 0] > 0).long())]
    model = simulate(nn.Linear(2, 2), data, loss=loss, dtype="float64", batch_size="full", l2=1e-3)
    assert (model.double()(inputs.double()).argmax(1) == data[0][1]).float().mean() > 0.85
    assert loss.weight.dtype == torch.float32
