import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dasgd_node.report.bands import draw_bands
from dasgd_node.report.curves import outline
from dasgd_node.report.runs import load_run
from dasgd_node.report.style import new_axes
from tests.report.folders import write_run


def drawn(curves, **options):
    """The line, and the band's lower and upper edges, for runs that are their own curves."""
    axes = new_axes()
    draw_bands(axes, {"case": curves}, lambda curve: curve, **options)
    x, mean = axes.lines[0].get_data()
    around = axes.collections[0].get_paths()[0].vertices[:, 1]
    return x, mean, around[: len(x)], around[len(x) : 2 * len(x)][::-1]


@pytest.mark.parametrize("log", [False, True])
def test_the_band_is_students_interval_at_every_point(log):
    seeds = np.random.default_rng(0).uniform(1, 9, (4, 6))
    _, mean, low, high = drawn([(np.arange(6), y) for y in seeds], log=log)
    there, back = (np.log, np.exp) if log else (np.array, np.array)
    interval = stats.ttest_1samp(there(seeds), 0).confidence_interval(0.95)
    assert np.allclose([low, mean, high], back([interval.low, there(seeds).mean(0), interval.high]))


def test_runs_are_aligned_and_one_that_ended_keeps_its_last_value():
    x, mean, _, _ = drawn([([0, 2], [0, 2]), ([0, 1, 4], [2, 3, 6])])
    assert (x.tolist(), mean.tolist()) == ([0, 1, 2, 4], [1, 2, 3, 4])


def test_a_group_keeps_its_colour_when_another_has_no_runs(tmp_path):
    runs = [load_run(write_run(tmp_path / str(shift), shift=shift)) for shift in (0, 0.09)]
    full, partial = new_axes(), new_axes()
    draw_bands(full, {"first": runs[:1], "second": runs}, "test_accuracy")
    draw_bands(partial, {"first": [], "second": runs}, "test_accuracy", against="iteration")
    assert full.lines[1].get_color() == partial.lines[0].get_color() != full.lines[0].get_color()
    assert (full.lines[1].get_xdata()[-1], partial.lines[0].get_xdata()[-1]) == (4, 40)
    (band,) = full.collections
    assert band.get_paths()[0].vertices[:, 1].max() == 1


@given(st.integers(1, 20_000), st.integers(2, 500), st.integers(0, 100))
def test_thinning_keeps_the_ends_and_the_extremes(length, points, seed):
    y = np.random.default_rng(seed).standard_cauchy(length)
    kept = outline(y, points)
    assert {0, length - 1, y.argmin(), y.argmax()} <= set(kept)
    assert len(kept) <= points + 2
    assert (np.diff(kept) > 0).all()
