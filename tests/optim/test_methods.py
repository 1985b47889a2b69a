"""Every method through the same problems."""

import copy
import threading

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from dasgd_node.data.catalogue import given_source
from dasgd_node.errors import DivergedError, InputError, Interrupted
from dasgd_node.objective.task import Given
from dasgd_node.topology.agreement import run_settings
from dasgd_node.topology.methods import METHODS
from dasgd_node.topology.overview import copies_an_iteration
from dasgd_node.topology.reading import parse_topology
from tests import problems
from tests.faults import QUICK, Network
from tests.harness import ROOT, metrics, over_grpc, ring, simulated, summary

PEERS, ITERATIONS = 4, 40
W = np.array([[1, 1, 0, 1], [1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 1]]) / 3
POOLED = ("auto", "adam", "adaptive-sgd")
# First stepsizes that suit the line.
STEPSIZES = {"gradient-tracking": 0.05, "dadam": 0.3, "adam": 0.2}
every_method = pytest.mark.parametrize("name", METHODS)


def line(name, count=PEERS, **training):
    settings = {"name": name, "initial_stepsize": STEPSIZES.get(name)}
    return ring(count, **problems.line(settings, **training))


def noisy(name):
    document = line(name, 3, batch_size=8, dtype="float32", iterations=ITERATIONS)
    return document | {"model": {"factory": "tests.problems:noisy_model"}}


def saved(out, peer="n0"):
    return problems.line_vector(load_file(out / peer / "model.safetensors"))


def first_peers_rows(index, count):
    return problems.line_data(0, count)


@every_method
def test_the_survivors_of_a_kill_reach_their_own_optimum(tmp_path, name):
    document = line(name, iterations=300) | {"network": QUICK}
    optimum = problems.line_optimum(range(3), by_samples=name in POOLED)
    if name == "dadam":
        # Each peer scales its gradient differently, which moves the optimum unless they agree.
        document["data"] = {"factory": "tests.optim.test_methods:first_peers_rows"}
        optimum = problems.line_optimum([0])
    assert not Network(document, tmp_path, [(250, "kill", "n3")]).run().errors
    told = summary(tmp_path / "n0")
    assert 0 < told["took_part"]["n3"]["iterations"] < told["iterations"]
    # A stepsize that decays is the mark of a method that converges slowly.
    tolerance = 0.02 if METHODS[name].defaults.get("decay") else 1e-5
    assert np.abs(saved(tmp_path) - optimum).max() < tolerance


@every_method
def test_grpc_equals_memory(tmp_path, name):
    document, model = line(name, 3, batch_size=8, iterations=10), problems.line_model()
    for run in (simulated, over_grpc):
        run(document, tmp_path / run.__name__, lambda _: Given(copy.deepcopy(model)))
    assert (saved(tmp_path / "simulated") == saved(tmp_path / "over_grpc")).all()


@every_method
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, name):
    """The second stop falls in the settling phase."""
    document = noisy(name)
    document["algorithm"]["settle"] = True
    simulated(document, tmp_path / "unbroken")
    for stop in (5, 25):
        leaving = threading.Event()

        def leave(row, stop=stop, leaving=leaving):
            if row["iteration"] >= stop:
                leaving.set()

        with pytest.raises(Interrupted):
            simulated(document, tmp_path / "resumed", None, leave, leaving)
    simulated(document, tmp_path / "resumed")
    models = {path.read_bytes() for path in tmp_path.glob("*/*/model.safetensors")}
    assert len(models) == 1
    assert summary(tmp_path / "resumed" / "n0")["stepsize"] == 0


@every_method
@pytest.mark.parametrize("batch_size", [8, "full"])
def test_check_states_the_traffic(tmp_path, name, batch_size):
    width, first, last = 5000, 48, 80

    def wide(index):
        torch.manual_seed(index)
        inputs = torch.randn(64, width) / width**0.5
        rows = torch.utils.data.TensorDataset(inputs, torch.randn(64))
        return Given(torch.nn.Linear(width, 1), given_source(rows))

    document = line(name, 2, batch_size=batch_size, iterations=last, dtype="float32")
    document["algorithm"] |= {"settle": False, "initial_stepsize": 1e-3}
    document["training"]["pace"] = "fixed"
    simulated(document, tmp_path, wide)
    sent = {row["iteration"]: row["bytes_sent"] for row in metrics(tmp_path / "n0")}
    copies = (sent[last] - sent[first]) / (last - first) / (4 * width)
    assert copies == pytest.approx(copies_an_iteration(parse_topology(document, ROOT)), rel=0.02)


def gradients(x):
    return np.array([problems.line_gradient(index, row) for index, row in enumerate(x)])


def pooled_gradient(x):
    counts = [len(problems.line_rows(index)[1]) for index in range(PEERS)]
    return np.average(gradients([x] * PEERS), axis=0, weights=counts)


def dense_dsgd(x0):
    x = np.tile(x0, (PEERS, 1))
    for t in range(ITERATIONS):
        x = W @ x - 0.1 / (t + 1) ** 0.5 * gradients(x)
    return x.mean(axis=0)


def dense_gradient_tracking(x0):
    x = np.tile(x0, (PEERS, 1))
    y = gradients(x)
    for _ in range(ITERATIONS):
        x, x_old = W @ (x - 0.05 * y), x
        y = W @ y + gradients(x) - gradients(x_old)
    return x.mean(axis=0)


def dense_dadam(x0):
    x = np.tile(x0, (PEERS, 1))
    m = v = u = np.zeros_like(x)
    for t in range(1, ITERATIONS + 1):
        m, v = 0.9 * m + 0.1 * gradients(x), 0.999 * v + 0.001 * gradients(x) ** 2
        u = 0.9 * u + 0.1 * np.maximum(u, v / (1 - 0.999**t))
        x = W @ x - 0.3 / t**0.5 * m / (1 - 0.9**t) / (u**0.5 + 1e-4)
    return x.mean(axis=0)


def torch_adam(x0):
    x = torch.tensor(x0)
    optimiser = torch.optim.Adam([x], lr=0.2)
    for _ in range(ITERATIONS):
        x.grad = torch.from_numpy(pooled_gradient(x.numpy()))
        optimiser.step()
    return x.numpy()


def dense_adaptive_gd(x):
    eta, theta, cuts = 1e-3, 1 / 3, 0
    for _ in range(ITERATIONS):
        x, x_old = x - eta * pooled_gradient(x), x
        change = np.linalg.norm(pooled_gradient(x) - pooled_gradient(x_old))
        excess = max(2 * (eta * change / np.linalg.norm(x - x_old)) ** 2 - 1, 1e-300)
        theta = min((2 / 3 + theta) ** 0.5, excess**-0.5)
        eta, cuts = eta * theta, cuts + (theta < 1)
    assert cuts, "the run must exercise both arms of the rule"
    return x


REFERENCES = {
    "dsgd": dense_dsgd,
    "gradient-tracking": dense_gradient_tracking,
    "dadam": dense_dadam,
    "adam": torch_adam,
    "adaptive-sgd": dense_adaptive_gd,
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_baseline_equals_its_textbook_form(tmp_path, name):
    torch.manual_seed(0)
    model = problems.line_model().double()
    simulated(line(name, iterations=ITERATIONS), tmp_path, lambda _: Given(copy.deepcopy(model)))
    expected = REFERENCES[name](problems.line_vector(model.state_dict()))
    assert np.abs(saved(tmp_path) - expected).max() < 1e-11


@pytest.mark.parametrize("name", ["adam", "adaptive-sgd"])
def test_a_centralised_method_is_the_same_on_one_peer_with_all_the_data(tmp_path, name):
    simulated(line(name, iterations=20), tmp_path / "split")
    rows = torch.utils.data.ConcatDataset(problems.line_data(i, PEERS) for i in range(PEERS))
    simulated(line(name, 1, iterations=20), tmp_path, lambda _: Given(source=given_source(rows)))
    assert np.abs(saved(tmp_path) - saved(tmp_path / "split")).max() < 1e-11


@pytest.mark.parametrize(("name", "stepsize"), [("dsgd", 10), ("gradient-tracking", 1e30)])
def test_a_stepsize_that_diverges_saves_no_model(tmp_path, name, stepsize):
    document = noisy(name) | {"algorithm": {"name": name, "initial_stepsize": stepsize}}
    with pytest.raises(DivergedError):
        simulated(document, tmp_path)
    assert not list(tmp_path.glob("*/model.safetensors"))


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("Gradient Tracking", "gradient-tracking"),
        ("GT", "gradient-tracking"),
        ("adaptive_SGD", "adaptive-sgd"),
        ("centralized adam", "adam"),
    ],
)
def test_other_spellings_name_the_same_method(typed, name):
    assert parse_topology(ring(algorithm=typed), ROOT).algorithm.name == name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "dsgd", "beta": 1.2}, "`dsgd` does not use beta"),
        ({"name": "adam", "mixing_rounds": 1}, "`adam` does not use mixing_rounds"),
        ({"name": "paper", "decay": 0.5}, "`paper` does not use decay"),
        ({"name": "gradient-traking"}, "did you mean 'gradient-tracking'"),
    ],
)
def test_a_setting_that_does_not_apply_is_refused_by_name(settings, message):
    with pytest.raises(InputError, match=message):
        parse_topology(ring(algorithm=settings), ROOT)


def test_a_run_is_known_by_the_settings_that_stored_checkpoints_list():
    def listed(name):
        settings = run_settings(parse_topology(ring(algorithm=name), ROOT))
        section = (key for key in settings if key.startswith("algorithm."))
        return {key.removeprefix("algorithm."): settings[key] for key in section}

    stored = {"beta": "1.3", "r": "0.99", "mixing_rounds": "10", "initial_stepsize": "0.001"}
    for name in ("auto", "paper"):
        assert listed(name) == {"name": name, "tau": "1e-09"} | stored
    own = {"initial_stepsize": "0.1", "decay": "0.5", "mixing_rounds": "1"}
    assert listed("dsgd") == {"name": "dsgd", "tau": "1e-09"} | own
