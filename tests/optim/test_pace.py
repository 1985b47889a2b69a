"""The choice of a pace."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dasgd_node.optim.pace import Timing, choose_batch, choose_pace

# The paper's CIFAR-10 network on its ring.
WORK = {"values": 400_000, "hops": 4, "rounds": True, "most_steps": 78}


@pytest.mark.parametrize(
    ("megabits", "latency", "pace"),
    [
        (10_000, 0.0002, (32, 1)),
        (1000, 0.001, (16, 1)),
        (100, 0.01, (3, 1)),
        (10, 0.05, (3, 32)),
        (10_000, 0.15, (32, 32)),
    ],
)
def test_the_slowest_link_decides_the_pace(megabits, latency, pace):
    slowest = Timing(busy=0.06, latency=latency, per_byte=8e-6 / megabits)
    assert choose_pace([Timing(busy=0.06), slowest], **WORK) == pace


def test_a_quick_exchange_or_a_low_limit_gets_no_local_steps():
    assert choose_pace([Timing(busy=1e-4, latency=0.04)], **WORK)[1] == 1
    assert choose_pace([Timing(busy=0.01, latency=1)], **WORK | {"most_steps": 3})[1] == 1


def test_one_member_that_spares_its_link_sets_the_pace_on_any_link():
    timings = [Timing(busy=0.06), Timing(sparing=True)]
    assert choose_pace(timings, **WORK) == (3, 32)
    assert choose_pace(timings, **WORK | {"rounds": False, "most_steps": 10}) == (32, 10)


def test_a_large_model_on_a_slow_link_takes_local_steps_from_the_start():
    untimed = Timing(latency=0.01, per_byte=8e-6 / 20)
    assert choose_pace([untimed] * 3, **WORK | {"values": 22_000_000}) == (3, 32)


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


def test_the_owner_of_a_large_matrix_is_not_taken_for_a_slow_device():
    timings = [own := Timing(busy=0.5, gradient=0.02), *[Timing(busy=0.03, gradient=0.02)] * 4]
    assert choose_batch(own, timings, 64, 64) == 64


def test_a_device_that_has_recovered_takes_full_batches_again():
    timings = [own := Timing(busy=0.01, gradient=0.01), *[Timing(busy=0.04, gradient=0.04)] * 2]
    assert choose_batch(own, timings, 16, 64) == 64
