"""`paper` against the printed algorithm, written here with dense matrices."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax
from torch.utils.data import Dataset

from dasgd_node.data.catalogue import given_source
from dasgd_node.objective.task import Given
from tests import problems
from tests.harness import metrics, over_grpc, real_data, ring, simulated, summary

RING = [(0, 1, 0.3), (1, 2, 0.3), (2, 3, 0.3), (3, 4, 0.3), (4, 0, 0.3)]
IRREGULAR = [(0, 1, 0.2), (0, 2, 0.35), (1, 2, 0.15), (2, 3, 0.4), (3, 4, 0.25)]
BETA, R, ETA, BATCH, ITERATIONS = 1.3, 0.99, 0.01, 8, 30


class Recording(Dataset):
    """The line's rows, noting which are asked for."""

    def __init__(self, index):
        self.rows, self.asked = problems.line_data(index, 5), []

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        self.asked.append(row)
        return self.rows[row]


def algorithm_1(edges, rounds, x0, batches):
    """Each row of a matrix is one agent. Returns the last x and every stepsize."""
    w = np.zeros((5, 5))
    for i, j, weight in edges:
        w[i, j] = w[j, i] = weight
    mix = np.linalg.matrix_power(w + np.diag(1 - w.sum(axis=1)), rounds)

    def g(t, x):
        return np.array([problems.line_gradient(i, x[i], batches[i][t]) for i in range(5)])

    x, eta = np.tile(x0, (5, 1)), np.full(5, ETA)
    y1 = at_new = g(0, x)
    y2 = at_old = np.zeros_like(x)
    etas = [eta]
    for t in range(ITERATIONS):
        x_next = mix @ (x - eta[:, None] * y1)
        y1 = mix @ (y1 + g(t, x_next) - at_new)
        y2 = mix @ (y2 + g(t, x) - at_old)
        curvature = np.linalg.norm(y1 - y2, axis=1) / np.linalg.norm(x_next - x, axis=1)
        with np.errstate(divide="ignore"):
            cut = 7 * np.sqrt(R) / 10 * eta / np.sqrt(np.maximum((eta * curvature) ** 2 - 1, 0))
        at_new, at_old, x, eta = g(t, x_next), g(t, x), x_next, np.minimum(BETA * eta, cut)
        etas.append(eta)
    return x, np.array(etas)


@pytest.mark.parametrize("run", [over_grpc, simulated])
@pytest.mark.parametrize("edges", [RING, IRREGULAR], ids=["ring", "irregular"])
@pytest.mark.parametrize("rounds", [1, 10])
def test_paper_equals_the_dense_algorithm(tmp_path, run, edges, rounds):
    settings = {"name": "paper", "mixing_rounds": rounds, "initial_stepsize": ETA}
    document = ring(
        edges=[{"between": [f"n{i}", f"n{j}"], "weight": weight} for i, j, weight in edges],
        **problems.line(settings, batch_size=BATCH, iterations=ITERATIONS),
    )
    # Every peer but the first starts elsewhere, as if its hardware drew other numbers.
    models = [problems.line_model().double() for _ in range(5)]
    x0 = problems.line_vector(models[0].state_dict())
    data = [Recording(index) for index in range(5)]
    asked = [None] * 5

    def note_batches(row):
        index = int(row["peer"][1:])
        asked[index] = data[index].asked[-BATCH * ITERATIONS :]

    run(document, tmp_path, lambda i: Given(models[i], given_source(data[i])), note_batches)

    x, etas = algorithm_1(edges, rounds, x0, np.reshape(asked, (5, ITERATIONS, BATCH)))
    assert (etas[1:] < etas[:-1]).any(), "the run must exercise both arms of Line 16"
    for index in range(5):
        folder = tmp_path / f"n{index}"
        saved = problems.line_vector(load_file(folder / "model.safetensors"))
        assert np.abs(saved - x.mean(axis=0)).max() < 1e-9
        stepsizes = [row["stepsize"] for row in metrics(folder)]
        assert np.abs(stepsizes - etas[:, index]).max() < 1e-9
        assert summary(folder)["stop_reason"] == "budget"


@pytest.mark.parametrize("first_stepsize", [pytest.param(1e-6, marks=pytest.mark.long), 100])
def test_algorithm_2_finds_the_optimum_on_mushrooms_split_by_class(tmp_path, first_stepsize):
    from dasgd_node.data.catalogue import read_source
    from dasgd_node.topology.reading import parse_topology

    document = ring(
        edges=[{"between": [f"n{i}", f"n{j}"], "weight": weight} for i, j, weight in RING],
        model="logistic",
        data={"name": "mushrooms", "path": str(real_data("mushroom")), "partition": "by-class"},
        algorithm={"name": "paper", "initial_stepsize": first_stepsize},
        training={"batch_size": "full", "dtype": "float64", "l2": 0.01},
    )
    assert simulated(document, tmp_path)["stop_reason"] == "converged"

    topology, shards = parse_topology(document, tmp_path), []
    for peer in topology.ids:
        train = read_source(topology, peer).open({}).train
        inputs, labels = train.take(np.arange(len(train)), False)
        shards.append((inputs.double().numpy(), np.eye(2)[labels]))
    assert [set(labels.argmax(axis=1)) for _, labels in shards] == [{0}, {0}, {0}, {1}, {1}]

    def objective(flat):
        x = flat.reshape(2, -1)
        loss, gradient = 0.005 * flat @ flat, 0.01 * x
        for inputs, labels in shards:
            logits = inputs @ x.T
            loss += np.mean(logsumexp(logits, axis=1) - (logits * labels).sum(axis=1)) / 5
            gradient = gradient + (softmax(logits, axis=1) - labels).T @ inputs / len(inputs) / 5
        return loss, gradient.ravel()

    (found,) = load_file(tmp_path / "n0" / "model.safetensors").values()
    options = {"ftol": 0, "gtol": 1e-12}
    best = minimize(
        objective, np.zeros(found.numel()), jac=True, method="L-BFGS-B", options=options
    )
    assert np.linalg.norm(found.numpy().ravel() - best.x) < 1e-6


def test_the_stepsize_is_held_where_x_does_not_move(tmp_path):
    def at_the_optimum(index):
        model = problems.line_model()
        torch.nn.init.zeros_(model.weight), torch.nn.init.zeros_(model.bias)
        rows = torch.utils.data.TensorDataset(torch.ones(9, 4), torch.zeros(9))
        return Given(model, given_source(rows))

    simulated(ring(3, **problems.line("paper", iterations=500)), tmp_path, at_the_optimum)
    assert {row["stepsize"] for row in metrics(tmp_path / "n0")} == {1e-3}
    assert not load_file(tmp_path / "n0" / "model.safetensors")["weight"].any()


def test_settling_makes_the_papers_stopping_rule_fire(tmp_path):
    settings = {"name": "paper", "settle": True}
    simulated(ring(3, **problems.line(settings, batch_size=8, epochs=10_000)), tmp_path)
    for peer in ("n0", "n1", "n2"):
        told = summary(tmp_path / peer)
        assert told["stop_reason"] == "converged"
        assert told["stepsize"] < 1e-9
        assert told["stopped_at"] <= 2 * told["settled_from"] < 10_000


def test_a_node_that_stops_early_relays_until_all_have_stopped(tmp_path):
    """A large tau makes one node's rule fire long before the others'."""
    from dasgd_node.optim.stopping import Stopping

    after_stepsize, own_limit = Stopping.after_stepsize, {}

    def with_own_tau(self, halt, progress, taken, coming):
        # The first node to ask stops at iteration 10, and the others at 60.
        limit = own_limit.setdefault(id(self), 60 if own_limit else 10)
        coming = self.tau / 2 if progress.iteration >= limit else coming
        return after_stepsize(self, halt, progress, taken, coming)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Stopping, "after_stepsize", with_own_tau)
        settings = {"name": "paper", "mixing_rounds": 1}
        over_grpc(ring(**problems.line(settings, iterations=1000)), tmp_path)
    told = [summary(tmp_path / f"n{index}") for index in range(5)]
    assert sorted(node["stopped_at"] for node in told) == [10, 60, 60, 60, 60]
    assert {node["stop_reason"] for node in told} == {"converged"}
    assert len({node["iterations"] for node in told}) == 1
    assert len({path.read_bytes() for path in tmp_path.glob("*/model.safetensors")}) == 1
