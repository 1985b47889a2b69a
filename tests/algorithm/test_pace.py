"""Rounded exchanges, and the choice of a pace."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dasgd_node.algorithm import mixing
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.pace import Pace, Timing, choose_batch, choose_pace
from dasgd_node.algorithm.packing import BLOCK, Packing
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.rounds import average
from dasgd_node.transport.group import Group
from dasgd_node.transport.memory import Switchboard
from dasgd_node.transport.mesh import Mesh
from tests.harness import ROOT, ring

BITS = st.sampled_from([8, 16])
# The paper's CIFAR-10 network on its ring.
WORK = {"values": 400_000, "rounds": 2, "widths": [16, 8], "most_steps": 78}


@given(st.integers(1, 700), st.integers(0, 700), BITS, st.floats(-36, 12), st.integers(0, 99))
def test_rounding_errs_by_half_a_step_and_keeps_zeros_and_the_tail(length, fine, bits, size, seed):
    torch.manual_seed(seed)
    vector = torch.randn(length) * (torch.rand(length) < 0.7) * 10**size
    packing = Packing(vector, bits, length - fine)
    data = packing.pack(vector)
    back, rounded = packing.unpack(data), max(length - fine, 0) // BLOCK * BLOCK
    assert len(data) == packing.size
    assert torch.equal(back[rounded:], vector[rounded:])
    assert not back[vector == 0].any()
    step = max(vector.abs().max() / (2 ** (bits - 1) - 1), torch.finfo().tiny)
    assert (back - vector).abs().max() <= 0.51 * step


def mixed_on_a_ring(vectors, bits):
    weights = parse_topology(ring(len(vectors)), ROOT).weights
    board, plugged = Switchboard(), threading.Barrier(len(vectors))

    def mix(peer, vector):
        board.plug(mesh := Mesh(peer, weights, 60, lambda: False, board.lock))
        plugged.wait(60)
        mixer = Mixer(Group(mesh), average(weights, 0.01))
        mixer.bits = bits
        return mixer.mix("y", vector.clone(), len(vector)), mesh.bytes_sent

    with ThreadPoolExecutor(len(vectors)) as pool:
        results, sent = zip(*pool.map(mix, weights.rows, vectors), strict=True)
    return torch.stack(results), sum(sent)


@settings(max_examples=10)
@given(st.integers(2, 8), BITS, st.integers(0, 99))
def test_a_rounded_exchange_keeps_the_sum_and_nears_the_average(count, bits, seed):
    torch.manual_seed(seed)
    vectors = torch.randn(count, 20_000)
    (results, sent), raw = mixed_on_a_ring(vectors, bits), mixed_on_a_ring(vectors, 32)[1]
    assert (results.sum(0) - vectors.sum(0)).abs().max() < 1e-4
    assert (results - vectors.mean(0)).std() < 8 / 2**bits
    assert sent < 1.1 * raw * bits / 32


def test_a_long_vector_goes_in_pieces_with_the_same_result(monkeypatch):
    torch.manual_seed(0)
    vectors = torch.randn(5, 1000)
    whole = mixed_on_a_ring(vectors, 8)[0]
    monkeypatch.setattr(mixing, "PIECE", 3 * BLOCK)
    assert torch.allclose(mixed_on_a_ring(vectors, 8)[0], whole, atol=1e-6)


@pytest.mark.parametrize(
    ("megabits", "latency", "pace"),
    [
        (10_000, 0.0002, Pace(32)),
        (1000, 0.001, Pace(16)),
        (100, 0.01, Pace(8)),
        (10, 0.05, Pace(8, 32)),
        (10_000, 0.15, Pace(32, 16)),
    ],
)
def test_the_slowest_link_decides_the_pace(megabits, latency, pace):
    slowest = Timing(busy=0.06, latency=latency, per_byte=8e-6 / megabits)
    assert choose_pace([Timing(busy=0.06), slowest], **WORK) == pace


def test_a_quick_exchange_or_a_low_limit_gets_no_local_steps():
    assert choose_pace([Timing(busy=1e-4, latency=0.05)], **WORK).local_steps == 1
    assert choose_pace([Timing(busy=0.01, latency=1)], **WORK | {"most_steps": 5}).local_steps == 1


@given(st.floats(0.01, 50), st.floats(1e-5, 1), st.integers(1, 512))
def test_only_a_clearly_slow_device_shrinks_its_batch(slowdown, seconds, full):
    own = Timing(busy=slowdown * seconds, gradient=slowdown * seconds)
    timings = [own, *[Timing(busy=seconds, gradient=seconds)] * 4]
    batch = choose_batch(own, timings, full, full)
    assert min(4, full) <= batch <= full
    if slowdown < 2 or own.busy < 0.01:
        assert batch == full
    elif slowdown <= 8 and full >= 32 and seconds >= 0.01:
        assert batch == pytest.approx(full / slowdown, abs=1)


def test_a_peer_with_few_samples_does_not_make_the_others_look_slow():
    own, small = Timing(busy=0.08, gradient=0.08), Timing(busy=0.01, gradient=0.01, short=True)
    assert choose_batch(own, [own, small], 64, 64) == 64


def test_a_device_that_has_recovered_takes_full_batches_again():
    timings = [own := Timing(busy=0.01, gradient=0.01), *[Timing(busy=0.04, gradient=0.04)] * 2]
    assert choose_batch(own, timings, 16, 64) == 64
