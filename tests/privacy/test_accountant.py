import math

import pytest
from scipy.stats import norm

from dasgd_node.errors import InputError
from dasgd_node.privacy.accountant import Release, epsilon, gaussian_sigma

DELTA = 1e-5


def exact_delta(eps, sigma):
    """One Gaussian release's delta (Balle and Wang 2018, theorem 8)."""
    half, shift = 1 / (2 * sigma), eps * sigma
    return norm.cdf(half - shift) - math.exp(eps + norm.logcdf(-half - shift))


def test_no_release_costs_nothing():
    assert epsilon([], DELTA) == epsilon([Release(sigma=1, rate=0.5, count=0)], DELTA) == 0


@pytest.mark.parametrize("budget", [1e-3, 0.1, 3, 100])
def test_one_release_spends_the_whole_budget_exactly(budget):
    assert exact_delta(budget, gaussian_sigma(budget, DELTA)) == pytest.approx(DELTA, rel=1e-4)


@pytest.mark.parametrize("budget", [1e-6, 3, 1e4])
def test_shares_of_one_release_add_up_to_it(budget):
    sigma = gaussian_sigma(budget, DELTA)
    shares = [Release(sigma=sigma / 0.1**0.5, count=3), Release(sigma=sigma / 0.7**0.5)]
    assert 0.99 * budget < epsilon(shares, DELTA) <= budget
    assert exact_delta(budget, sigma) < 1.000001 * DELTA


def test_a_rate_of_almost_one_costs_what_the_formula_gives():
    spent = epsilon([Release(sigma=10, rate=0.99, count=25)], DELTA)
    assert exact_delta(spent, 2) > DELTA > exact_delta(1.02 * spent, 2)


def test_releases_cost_the_same_in_any_order_and_grouping():
    step, moments = Release(sigma=2, rate=0.1), Release(sigma=9)
    grouped = epsilon([moments, Release(sigma=2, rate=0.1, count=50)], DELTA)
    assert epsilon([step] * 20 + [moments] + [step] * 30, DELTA) == grouped


@pytest.mark.parametrize(
    ("sigma", "rate", "count", "slack"),
    [
        (1.6, 0.06, 300, 0.005),
        (4, 0.3, 100, 0.005),
        (1.6, 0.06, 1, 0.005),
        (1, 0.01, 10_000, 0.01),
        (50, 0.1, 100, 0.02),
        (500, 0.5, 30, 0.5),
        (0.5, 0.5, 300, 0.15),
    ],
)
def test_googles_accountant_agrees_and_never_finds_more(sigma, rate, count, slack):
    google = pytest.importorskip("dp_accounting")
    releases = [Release(sigma=sigma, rate=rate, count=count), Release(sigma=9 * sigma)]
    spent = epsilon(releases, DELTA)
    second = google.pld.PLDAccountant(value_discretization_interval=spent / 10_000)
    for release in releases:
        noise = google.GaussianDpEvent(release.sigma)
        second.compose(google.PoissonSampledDpEvent(release.rate, noise), release.count)
    assert 1 <= spent / second.get_epsilon(DELTA) < 1 + slack


@pytest.mark.parametrize(("budget", "delta"), [(0, DELTA), (math.nan, DELTA), (1, 0), (1, 1)])
def test_a_budget_that_means_nothing_is_refused(budget, delta):
    with pytest.raises(InputError, match="must"):
        gaussian_sigma(budget, delta)
