"""The exact sum over trees, and the collectives that share them."""

import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dasgd_node.collectives import gossip
from dasgd_node.collectives import sum as tree_sum
from dasgd_node.collectives.codecs import BLOCK, FixedPoint, Quantiser, Rounding
from dasgd_node.collectives.sum import Piece, assign_owners, tree_mean
from dasgd_node.collectives.trees import all_gather
from dasgd_node.collectives.votes import Ballot
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.rounds import power
from dasgd_node.topology.weights import Weights
from dasgd_node.transport.group import Group
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh
from tests.harness import ROOT, ring


@st.composite
def graphs(draw):
    """Any connected graph: a random tree, and some more edges."""
    ids = [f"n{index}" for index in range(draw(st.integers(2, 9)))]
    edges = {(ids[draw(st.integers(0, i - 1))], ids[i]) for i in range(1, len(ids))}
    extra = draw(st.lists(st.tuples(st.sampled_from(ids), st.sampled_from(ids)), max_size=6))
    return Weights.metropolis(ids, edges | {(a, b) for a, b in extra if a < b})


def at_every_peer(weights, work):
    """The results of `work(group, index)`, and the bytes that each peer sent."""
    board, plugged = Switchboard(), threading.Barrier(len(weights.rows))

    def run(index, peer):
        board.plug(mesh := Mesh(peer, weights, 30, lambda: False, board.lock))
        plugged.wait(60)
        before = mesh.bytes_sent
        return work(Group(mesh), index), mesh.bytes_sent - before

    with ThreadPoolExecutor(len(weights.rows)) as pool:
        return zip(*pool.map(run, range(len(weights.rows)), weights.rows), strict=True)


def mean_of(group, vector, bounds, owners):
    parts = (vector := vector.clone()).tensor_split(len(owners))
    pieces = [
        Piece(str(place), owner, part, [len(part)], part)
        for place, (owner, part) in enumerate(zip(owners, parts, strict=True))
    ]
    return vector, tree_mean(group, "test", pieces, bounds)


@settings(max_examples=15)
@given(graphs(), st.floats(-20, 12), st.integers(0, 99))
def test_all_peers_get_the_same_bits_of_the_mean_on_any_graph(weights, size, seed):
    torch.manual_seed(seed)
    vectors, ids = torch.randn(len(weights.rows), 500) * 10**size, list(weights.rows)
    results, _ = at_every_peer(weights, lambda group, i: mean_of(group, vectors[i], {}, ids)[0])
    assert all(torch.equal(result, results[0]) for result in results)
    assert (results[0] - vectors.double().mean(0)).abs().max() < 1e-6 * 10**size


def test_the_sum_does_not_depend_on_the_graph_or_the_owner():
    torch.manual_seed(0)
    vectors, found = torch.randn(6, 1000), []
    for graph, owner in (("ring", "n0"), ("star", "n3"), ("complete", "n5")):
        weights = parse_topology(ring(6, graph=graph), ROOT).weights
        results, _ = at_every_peer(
            weights, lambda g, i, o=owner: mean_of(g, vectors[i], {}, [o])[0]
        )
        found.append(results[0])
    assert torch.equal(found[0], found[1])
    assert torch.equal(found[0], found[2])


def test_a_spike_at_one_peer_is_summed_whole_and_steady_values_go_once(monkeypatch):
    monkeypatch.setattr(tree_sum, "BUNDLE", 1000)
    monkeypatch.setattr(tree_sum, "PARCEL", 3072)
    torch.manual_seed(0)
    weights, vectors = parse_topology(ring(), ROOT).weights, torch.randn(3, 5, 40_000)
    vectors[2, 3] *= 1e6

    def work(group, index):
        bounds, results = {}, []
        for vector in vectors[:, index]:
            before = group._mesh.bytes_sent
            mean, bounds = mean_of(group, vector, bounds, group.members * 2)
            results.append((mean, group._mesh.bytes_sent - before))
        return results

    results, _ = at_every_peer(weights, work)
    for (mean, _), expected in zip(results[0], vectors.mean(1), strict=True):
        assert (mean - expected).abs().max() < 1e-6 * expected.abs().max()
    assert results[0][1][1] == pytest.approx(0.8 * 40_000 * 8, rel=0.01)


@given(st.sampled_from([32, 64]), st.integers(1, 1024), st.integers(-80, 80))
def test_the_members_largest_values_cannot_overflow_the_integers(bits, members, bound):
    codec = FixedPoint([2], np.dtype(np.float32), bits, members)
    largest = np.nextafter(np.float32(2.0**bound), np.float32(0))
    values = np.array([largest, -largest])
    assert codec.exponents(values).tolist() == [bound]
    integers = codec.encode(values, np.array([bound]))
    total = codec.decode(integers * members, np.array([bound]))
    assert total == pytest.approx(values.astype(float) * members, rel=1e-6)


@given(st.integers(1, 700), st.floats(-36, 12), st.integers(0, 99))
def test_rounding_errs_by_half_a_step_and_keeps_zeros_and_the_tail(length, size, seed):
    torch.manual_seed(seed)
    vector = (torch.randn(length) * (torch.rand(length) < 0.7) * 10**size).numpy()
    codec, back = Rounding(length, vector.dtype, 16), np.empty_like(vector)
    codec.decode(codec.encode(vector), back)
    assert (back == vector)[length // BLOCK * BLOCK :].all()
    assert not back[vector == 0].any()
    step = max(np.abs(vector).max() / (2**15 - 1), torch.finfo().tiny)
    assert np.abs(back - vector).max() <= 0.51 * step


@given(st.integers(1, 3000), st.floats(-15, 12), st.integers(0, 99))
def test_quantising_errs_by_half_a_step_of_each_block_and_keeps_zeros(length, size, seed):
    torch.manual_seed(seed)
    vector = (torch.randn(length) ** 3 * (torch.rand(length) < 0.7) * 10**size).numpy()
    data, sent = (codec := Quantiser(length, 3)).encode(vector)
    assert (codec.decode(data) == sent).all()
    assert not sent[vector == 0].any()
    for start in range(0, length, BLOCK):
        block, error = vector[start:][:BLOCK], (sent - vector)[start:][:BLOCK]
        assert np.abs(error).max() <= 0.26 * np.linalg.norm(block.astype(float)) / BLOCK**0.5


@pytest.mark.parametrize(("share", "bits"), [(1, 3.3), (0.02, 0.25)])
def test_quantised_values_take_few_bits_and_untouched_rows_next_to_none(share, bits):
    torch.manual_seed(0)
    rows = torch.randn(500, 384) * (torch.rand(500, 1) < share)
    assert 8 * len(Quantiser(rows.numel(), 3).encode(rows.flatten().numpy())[0]) < bits * 192_000


@given(st.binary(max_size=300), st.booleans())
def test_bytes_that_no_quantiser_gave_are_refused_or_finite(raw, packed):
    data = np.frombuffer(zlib.compress(raw.ljust(130, b"\1")[:130]) if packed else raw, np.uint8)
    try:
        assert np.isfinite(Quantiser(100, 3).decode(data)).all()
    except ValueError as refusal:
        assert str(refusal).startswith("sent ")


@settings(max_examples=8)
@given(graphs(), st.integers(0, 99))
def test_quantised_sums_agree_bit_for_bit_and_lose_nothing_over_time(weights, seed):
    torch.manual_seed(seed)
    vectors = torch.randn(6, len(weights.rows), 700)

    def work(group, index):
        residual, means = torch.zeros(700), vectors[:, index].clone()
        for mean in means:
            piece = Piece("g", "n1", mean, [700], mean, bits_down=3, residual=residual)
            tree_mean(group, "test", [piece], {})
        # The owner keeps back part of the mean, and the others part of the sum.
        return means, residual / (1 if group.me == "n1" else len(group.members))

    means, kept = zip(*next(iter(at_every_peer(weights, work))), strict=True)
    assert all(torch.equal(mean, means[0]) for mean in means)
    assert (means[0] - vectors.mean(1)).norm() < 0.35 * vectors.mean(1).norm()
    assert torch.allclose(means[0].sum(0) + sum(kept), vectors.mean(1).sum(0), atol=1e-5)


@given(graphs(), st.lists(st.integers(1, 10**6), min_size=1, max_size=20), st.data())
def test_only_the_pieces_of_absent_peers_change_owner(weights, sizes, data):
    members = data.draw(st.sets(st.sampled_from(list(weights.rows)), min_size=1))
    usual, now = (assign_owners(sizes, weights, peers) for peers in (weights.rows, members))
    assert set(now) <= members
    assert all(a == b for a, b in zip(usual, now, strict=True) if a in members)


@settings(max_examples=15)
@given(graphs())
def test_notes_and_votes_reach_everyone_in_one_call(weights):
    def work(group, index):
        (ballot := Ballot(group)).cast(1 << index % 4)
        assert ballot.tally() is None
        return all_gather(group, "test", index, int), ballot.tally()

    places = {peer: index for index, peer in enumerate(weights.rows)}
    results, _ = at_every_peer(weights, work)
    assert results == ((places, 2 ** min(len(places), 4) - 1),) * len(places)


@settings(max_examples=10)
@given(graphs(), st.integers(1, 12))
def test_gossip_in_pieces_applies_the_power_of_w(weights, rounds):
    torch.manual_seed(0)
    vectors, plan = torch.randn(len(weights.rows), 50).double(), power(weights, rounds)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gossip, "PIECE", 16)
        results, _ = at_every_peer(weights, lambda g, i: gossip.gossip(g, "y", plan, vectors[i]))
    expected = np.linalg.matrix_power(weights.matrix(), rounds) @ vectors.numpy()
    assert np.abs(torch.stack(results).numpy() - expected).max() < 1e-10
