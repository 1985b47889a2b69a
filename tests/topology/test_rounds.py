import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasgd_node.topology.reading import load_topology, parse_topology
from dasgd_node.topology.rounds import average, power
from tests.harness import ROOT, ring


def weights_of(graph, count):
    return parse_topology(ring(count, graph=graph), ROOT).weights


@st.composite
def graphs(draw):
    name = draw(st.sampled_from(["ring", "complete", "star", "torus", "exponential", "random"]))
    if name == "torus":
        return weights_of(name, draw(st.integers(2, 7)) * draw(st.integers(2, 7)))
    if name == "random":
        graph = {"name": "random-regular", "degree": draw(st.integers(2, 5))}
        return weights_of(graph | {"seed": draw(st.integers(0, 99))}, 2 * draw(st.integers(3, 24)))
    return weights_of(name, draw(st.integers(1, 48)))


def applied(plan, weights, dtype=np.float64):
    """The matrix that a plan's rounds amount to."""
    laplacian = (weights.matrix() - np.eye(len(weights.rows))).astype(dtype)
    results = [np.eye(len(laplacian), dtype=dtype)]
    for step in plan.steps:
        results.append(results[-1] + dtype(step) * (laplacian @ results[-1]))
    return np.tensordot(plan.shares, results, 1) if plan.shares else results[-1]


@given(graphs())
def test_named_graphs_meet_assumption_2(weights):
    matrix = weights.matrix()
    assert (matrix == matrix.T).all()
    assert (matrix >= 0).all()
    assert matrix.sum(axis=0) == pytest.approx(1)
    assert np.linalg.norm(matrix - 1 / len(matrix), 2) == pytest.approx(weights.rho, abs=1e-12)
    assert weights.rho < 1


@pytest.mark.parametrize(
    ("graph", "count", "degree"),
    [
        ("ring", 7, 2),
        ("complete", 6, 5),
        ("torus", 12, 4),
        ("exponential", 16, 7),
        ({"name": "random-regular", "degree": 3}, 20, 3),
    ],
)
def test_regular_graphs_give_every_peer_the_same_degree(graph, count, degree):
    assert {len(row) for row in weights_of(graph, count).rows.values()} == {degree}


@given(graphs(), st.integers(1, 40))
def test_a_power_plan_gives_w_to_the_m_in_at_most_m_rounds(weights, exponent):
    plan = power(weights, exponent)
    expected = np.linalg.matrix_power(weights.matrix(), exponent)
    assert len(plan.steps) <= exponent
    assert np.abs(applied(plan, weights) - expected).max() < 1e-11


@given(graphs())
def test_an_average_plan_is_as_exact_as_it_says_in_float32(weights):
    plan = average(weights, 0.01)
    error = np.linalg.norm(applied(plan, weights, np.float32) - 1 / len(weights.rows), 2)
    assert error < (2e-4 if plan.exact else 0.0101)


def test_two_rounds_serve_on_the_paper_ring():
    weights = load_topology(ROOT / "deploy" / "paper-ring.yaml").weights
    assert len(power(weights, 10).steps) == 2
    assert len(average(weights, 0.01).steps) == 2
    assert average(weights, 0.01).exact


def test_a_large_irregular_graph_gets_few_chebyshev_rounds():
    plan = average(weights_of("random-regular", 256), 0.01)
    assert not plan.exact
    assert len(plan.steps) < 16


def test_rounding_does_not_swamp_the_residual_on_a_long_ring():
    weights = weights_of("ring", 256)
    assert np.linalg.norm(applied(average(weights, 0.01), weights, np.float32) - 1 / 256, 2) < 0.02
