"""Decisions that all peers must make alike rest on whole numbers."""

import pytest

from dasgd_node.data.spec import DataSummary, agreed_spec
from dasgd_node.topology.reading import parse_topology
from tests.harness import ring


def spec_of(folder, counts, batch_size):
    topology = parse_topology(ring(len(counts), training={"batch_size": batch_size}), folder)
    summaries = {
        peer: DataSummary(samples=count, people=count, shape=None, outputs=None, loss="mse")
        for peer, count in zip(topology.ids, counts, strict=True)
    }
    return agreed_spec(topology, {}, summaries)


@pytest.mark.parametrize(
    ("counts", "epochs", "iterations"),
    [([102] * 6, 5, 51), ([100] * 2, 0.1, 1), ([500] * 2, 1.1, 55), ([5, 30], 1, 3)],
)
def test_epochs_come_to_an_exact_number_of_iterations(tmp_path, counts, epochs, iterations):
    assert spec_of(tmp_path, counts, 10).iterations(epochs) == iterations


@pytest.mark.parametrize(
    ("counts", "size"), [([1, 1], 8), ([511, 512], 8), ([512, 512], 16), ([10**6] * 2, 64)]
)
def test_the_automatic_batch_size_doubles_at_exact_sizes(tmp_path, counts, size):
    assert spec_of(tmp_path, counts, "auto").batch_size == size
