"""Each person adds their own scaled gradient to the sum, and nothing else of theirs stays."""

import copy

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from dasgd_node import load_model, predict
from dasgd_node.data.batches import Samples, in_chunks
from dasgd_node.data.card import CARD, Card
from dasgd_node.data.catalogue import given_source
from dasgd_node.data.seeds import seed_everything
from dasgd_node.data.spec import DataSpec
from dasgd_node.errors import InputError
from dasgd_node.models.blueprint import freeze, load_weights
from dasgd_node.models.built_in import named_model
from dasgd_node.objective import private
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.losses import measures
from dasgd_node.objective.preparation import PRIVATE
from dasgd_node.objective.private import PrivateGradients
from dasgd_node.topology.settings import Training

ROWS = 24
SINGLES = list(np.arange(ROWS)[:, None])
FAMILIES = np.split(np.arange(ROWS)[::-1].copy(), [1, 2, 3, 5, 7, 10, 13])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Site:
    def __init__(self, model, data, loss="cross_entropy", metric=None, mean=(), scale=1.0):
        local = given_source(data).open({})
        spec = DataSpec(
            preprocessing={},
            samples={"a": ROWS},
            shape=None,
            outputs=None,
            loss=loss if isinstance(loss, str) else "given",
            batch_size=8,
            target_mean=list(mean),
            target_scale=scale,
        )
        samples, scores = Samples(local, 8, np.zeros(ROWS, bool), 0), measures(loss, metric, None)
        cpu = torch.device("cpu")
        self.learner = Learner(model, samples, scores, spec, Training(l2=0.1), cpu, PRIVATE, 0)
        self.learner.weight = 3.0
        self.private, self.x = PrivateGradients(self.learner), self.learner.flat.read()
        self.fetch = lambda rows: next(in_chunks(local.train, rows, len(rows)))

    def sum(self, people):
        return self.private.sum(self.x, people, self.fetch)

    def scores(self, people):
        return self.private.scores(self.x, people, self.fetch)

    def by_definition(self, people):
        """The sum and the mean loss, from one plain backward pass a row."""
        model, total, losses = self.learner.model.module, 0, []
        for rows in people:
            batches = map(self.fetch, rows[:, None])
            loss = sum(functional.cross_entropy(b.through(model), b.target) for b in batches)
            loss = loss / len(rows)
            parts = torch.autograd.grad(loss, self.learner.flat.parameters, materialize_grads=True)
            gradient = torch.cat([part.to_dense().reshape(-1) for part in parts])
            total = total + gradient / (gradient.double().norm() + self.private.stability)
            losses.append(loss.item())
        return total, np.mean(losses)


class Net(nn.Module):
    """`function(self, x)` over some named layers and buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def labelled(*shape):
    return torch.randn(ROWS, *shape), torch.arange(ROWS) % 3


def tokens():
    return torch.randint(6, (ROWS, 5)), torch.arange(ROWS) % 3


def mlp():
    return named_model("mlp", [4], 3)


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3))
    model[2].weight = model[0].weight
    return model


def tied_to_embedding():
    def run(net, x):
        return functional.linear(net.table(x).mean(1), net.table.weight)

    return Net(run, table=nn.Embedding(6, 4, padding_idx=0))


def reused_and_used_outside():
    def run(net, x):
        return net.layer(net.layer(x).relu_()) + x @ net.layer.weight + net.layer(net.layer.bias)

    return Net(run, layer=nn.Linear(4, 4), unused=nn.Linear(2, 2))


def batch_second():
    # As many steps as rows in the trial, so that shapes cannot tell the axes apart.
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, lambda x: x.relu_())
    return Net(lambda net, x: net.layer(x.transpose(0, 1))[0], layer=layer)


def lora():
    def run(net, x):
        return (net.base(x) + functional.linear(x @ net.down.T, net.up)).mean(1)

    down, up = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(3, 2))
    return Net(run, base=nn.Linear(4, 3).requires_grad_(False), down=down, up=up)


def convolutions():
    return nn.Sequential(
        nn.Conv2d(2, 4, (3, 2), stride=(2, 1), padding=(1, 2)),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, padding=1, groups=2),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2),
        nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect"),
        nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
        nn.Conv2d(4, 3, 3, padding="same"),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
    )


def frozen_backbone():
    model = named_model("cnn", [2, 6, 6], 3)
    freeze(model, ["backbone"])
    return model


def branching():
    return Net(lambda net, x: net.layer(x if x.sum() > -1e9 else -x), layer=nn.Linear(4, 3))


def recurrent():
    return Net(lambda net, x: net.rnn(x.transpose(0, 1))[0][-1], rnn=nn.LSTM(4, 3))


def checkpointed():
    return Net(lambda net, x: checkpoint(net.layers, x, use_reentrant=False), layers=mlp())


# Each model with its data, and whether it must share passes.
MODELS = [
    (mlp, lambda: labelled(4), True),
    (tied, lambda: labelled(4), True),
    (tied_to_embedding, tokens, True),
    (reused_and_used_outside, lambda: labelled(4), True),
    (batch_second, lambda: labelled(8, 4), True),
    (lora, lambda: labelled(5, 4), True),
    (convolutions, lambda: labelled(2, 7, 6), True),
    (lambda: named_model("cnn", [2, 6, 6], 3), lambda: labelled(2, 6, 6), True),
    (lambda: named_model("small-cnn", [2, 17, 20], 3), lambda: labelled(2, 17, 20), True),
    (frozen_backbone, lambda: labelled(2, 6, 6), True),
    (branching, lambda: labelled(4), False),
    (recurrent, lambda: labelled(5, 4), False),
    (checkpointed, lambda: labelled(4), False),
]


@pytest.mark.parametrize(("build", "data", "shares_passes"), MODELS)
def test_the_sum_is_that_of_each_persons_scaled_mean_gradient(build, data, shares_passes):
    site = Site(build(), data())
    assert site.private.vectorised or not shares_passes
    for people in (SINGLES, FAMILIES):
        (total, loss), (expected, mean) = site.sum(people), site.by_definition(people)
        assert (total - expected).norm() < 1e-3
        assert loss == pytest.approx(mean, rel=1e-4)


def test_no_pass_takes_more_rows_than_fit_even_for_one_person(monkeypatch):
    monkeypatch.setattr(private, "USUAL_ROWS", (4, 4))
    site, sizes = Site(mlp(), labelled(4)), []

    def fetch(rows):
        sizes.append(len(rows))
        return site.fetch(rows)

    total, _ = site.private.sum(site.x, FAMILIES + SINGLES, fetch)
    assert max(sizes) == 4
    assert (total - site.by_definition(FAMILIES + SINGLES)[0]).norm() < 1e-3


def test_nobody_gives_zero_and_no_loss():
    site = Site(mlp(), labelled(4))
    total, loss = site.sum([])
    assert (total.shape, total.any(), loss) == (site.x.shape, False, None)
    assert site.scores([])["accuracy"].shape == (0,)


@pytest.mark.parametrize("vectorised", [True, False])
@pytest.mark.parametrize("flaw", [float("nan"), float("inf"), 1e30, "label"])
def test_a_person_without_a_finite_gradient_adds_nothing(flaw, vectorised):
    inputs, labels = labelled(4)
    if flaw == "label":
        labels[0] = 7
    else:
        inputs[0], labels[0] = flaw, mlp()(inputs[0:1] * 0).argmin()
    site = Site(mlp(), (inputs, labels))
    site.private.vectorised = vectorised
    total, loss = site.sum(SINGLES)
    expected, mean = site.by_definition(SINGLES[1:])
    assert (total - expected).norm() < 1e-3
    assert loss == pytest.approx(mean, rel=1e-4)
    assert all(np.isfinite(values).all() for values in site.scores(SINGLES).values())


@pytest.mark.parametrize("vectorised", [True, False])
def test_one_person_adds_less_than_one_at_any_scale(vectorised):
    inputs, labels = labelled(4)
    inputs[8:] *= torch.logspace(-20, 37, ROWS - 8)[:, None]
    site = Site(tied(), (inputs, labels))
    site.private.vectorised = vectorised
    assert all(site.sum([row, row])[0].double().norm() < 2 for row in SINGLES)


def test_dropout_differs_between_people_and_whatever_the_seed():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(200, 3))
    site = Site(model, (torch.ones(ROWS, 200), torch.zeros(ROWS).long()))
    assert site.private.vectorised
    seen = []
    for people in (SINGLES[:1], SINGLES[:1], SINGLES[:2], SINGLES[:2], SINGLES):
        seed_everything(0)
        seen.append(site.sum(people)[0][:200] != 0)
    assert not torch.equal(*seen[:2]) and not torch.equal(*seen[2:4])
    assert seen[4].sum() > 190


def test_padding_to_anothers_length_does_not_reach_a_persons_gradient():
    def padded(samples):
        inputs, labels = zip(*samples, strict=True)
        return nn.utils.rnn.pad_sequence(inputs, batch_first=True), torch.tensor(labels)

    samples = [(torch.randn(2 + row // 8, 4), row % 3) for row in range(ROWS)]
    site = Site(lora(), DataLoader(samples, collate_fn=padded))
    assert (site.sum(SINGLES)[0] - site.by_definition(SINGLES)[0]).norm() < 1e-3


def remembering():
    def run(net, x):
        output = net.layers(x - net.centre - net.other)
        net.centre.lerp_(x.mean(0), 0.5)
        net.other = net.other + x.mean()
        return output

    layers = nn.Sequential(
        nn.InstanceNorm1d(2, track_running_stats=True),
        nn.BatchNorm1d(2).requires_grad_(False),
        nn.Flatten(),
        nn.BatchNorm1d(8),
        nn.Linear(8, 3),
    )
    return Net(run, layers=layers, centre=torch.zeros(2, 4), other=torch.zeros(()))


def test_nothing_in_the_saved_model_depends_on_the_rows():
    model, saved = remembering(), []
    for shift in (0, 50):
        inputs, labels = labelled(2, 4)
        site = Site(copy.deepcopy(model), (inputs + shift, labels))
        assert torch.allclose(site.sum(SINGLES)[0], site.sum(SINGLES[::-1])[0], atol=1e-5)
        site.scores(SINGLES)
        site.learner.gradient(site.x, 0)
        site.learner.calibrate(site.x, 0)
        site.learner.evaluate(site.x, [site.fetch(np.arange(ROWS))])
        saved.append(site.learner.state_dict(site.x))
    assert all(torch.equal(saved[0][name], saved[1][name]) for name in saved[0])
    assert [name for name in saved[0] if "running_mean" in name] == ["layers.1.running_mean"]


@pytest.mark.parametrize("trained", [False, True])
def test_a_regressions_start_is_told_from_the_model_and_not_from_the_targets(trained):
    model, inputs = nn.Linear(4, 1), torch.randn(ROWS, 4)
    model.bias.data += 100 * trained
    answers = model(inputs).detach()
    for targets in (answers, answers + 500):
        site = Site(copy.deepcopy(model), (inputs, targets), "mse", mean=[100], scale=10)
        start = site.learner.state_dict(site.x)["bias"]
        assert torch.allclose(start, model.bias if trained else 100 + 10 * model.bias)
        assert site.sum(SINGLES)[1] == pytest.approx(site.scores(SINGLES)["loss"].mean(), abs=0.1)


def cox(risk, target):
    ordered = risk[target.argsort(descending=True), 0]
    return (ordered.logcumsumexp(0) - ordered).mean()


def contrastive(output, target):
    return functional.cross_entropy(output @ output.T, torch.arange(len(output)))


def centring():
    return Net(lambda net, x: net.layer(x - x.mean(0) * net.training), layer=nn.Linear(4, 3))


def keeping_the_last_batch():
    def run(net, x):
        output, net.last = net.layer(x + net.last), x.mean().item() + net.last / 2
        return output

    return Net(run, layer=nn.Linear(4, 3), last=0.0)


def writing_its_bias():
    def run(net, x):
        net.layer.bias.data += x.mean()
        return net.layer(x)

    return Net(run, layer=nn.Linear(4, 3))


class NormAndActivation(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).relu()


@pytest.mark.parametrize(
    ("build", "loss", "cause"),
    [
        (mlp, cox, "not the mean of its rows' losses"),
        (mlp, contrastive, "not the mean of its rows' losses"),
        (mlp, lambda output, target: output.std(0).mean(), "each row on its own"),
        (centring, "cross_entropy", "depends on the other rows"),
        (keeping_the_last_batch, "cross_entropy", "remembers earlier batches"),
        (writing_its_bias, "cross_entropy", "changes its own parameters"),
        (lambda: nn.Sequential(NormAndActivation(4), mlp()), "cross_entropy", "cannot replace '0'"),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_what_couples_rows_is_refused_with_the_cause(build, loss, cause):
    with pytest.raises(InputError, match=cause):
        Site(build(), labelled(4), loss)


def test_an_embedding_that_rewrites_what_it_looks_up_is_refused():
    with pytest.raises(InputError, match="max_norm"):
        Site(nn.Sequential(nn.Embedding(6, 4, max_norm=1), nn.Flatten()), tokens())


def test_a_users_loss_is_taken_also_from_a_model_that_samples():
    model = Net(lambda net, x: net.layer(x + torch.randn_like(x)), layer=nn.Linear(4, 3))
    assert Site(model, labelled(4), nn.CrossEntropyLoss()).sum(SINGLES)[0].norm() > 0


def test_scores_are_each_persons_means_without_dropout():
    def error(output, target):
        return (output.argmax(1) != target).float().mean().item()

    (inputs, labels), model = labelled(4), nn.Sequential(nn.Dropout(), mlp())
    for metric in (None, error):
        scores = Site(model, (inputs, labels), metric=metric).scores(FAMILIES)
        assert model.training
        output = model[1](inputs).detach()
        rows = {
            "loss": functional.cross_entropy(output, labels, reduction="none").numpy(),
            "accuracy": (output.argmax(1) == labels).numpy(),
        }
        if metric:
            rows["metric"] = ~rows["accuracy"]
        assert scores.keys() == rows.keys()
        for name, values in rows.items():
            assert scores[name] == pytest.approx([values[p].mean() for p in FAMILIES], abs=1e-6)


def test_a_metric_that_is_no_mean_over_rows_is_left_out():
    def recall(output, target):
        return ((output.argmax(1) == 1) & (target == 1)).sum() / (target == 1).sum().clamp_min(1)

    assert Site(mlp(), labelled(4), metric=recall).scores(SINGLES).keys() == {"loss", "accuracy"}


def with_every_norm():
    shared = nn.BatchNorm2d(8, affine=False, track_running_stats=False)
    instance = nn.InstanceNorm2d(8, track_running_stats=True)
    body = nn.Conv2d(3, 8, 3), shared, nn.Tanh(), shared, instance, nn.AdaptiveMaxPool2d(1)
    return nn.Sequential(*body, nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 3))


@pytest.mark.parametrize("name", ["given", "cnn", "resnet18"])
def test_a_model_whose_batchnorm_was_replaced_loads_and_predicts(tmp_path, name):
    def build():
        return with_every_norm() if name == "given" else named_model(name, [3, 8, 8], 3)

    inputs, labels = labelled(3, 8, 8)
    site = Site(trained := build(), TensorDataset(inputs, labels))
    saved = site.learner.state_dict(site.x - 0.1 * site.sum(SINGLES[:2])[0])
    save_file(saved, tmp_path / "model.safetensors")
    facts = {"format": 1, "factory": None, "regression": False, "classes": None, "inputs": None}
    card = Card(name=name, shape=[3, 8, 8], outputs=3, loss="cross_entropy", **facts)
    (tmp_path / CARD).write_text(card.model_dump_json())
    like, expected = build() if name == "given" else None, trained.eval()(inputs)
    assert torch.allclose(load_model(tmp_path, model=like)(inputs), expected, atol=1e-3)
    assert predict(tmp_path, inputs.numpy(), model=like) == expected.argmax(1).tolist()
    load_weights(start := build(), saved, "the earlier run")
    assert torch.allclose(start.eval()(inputs), expected, atol=1e-3)
