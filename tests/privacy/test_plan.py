import pytest

from dasgd_node.errors import InputError
from dasgd_node.privacy.accountant import Release, epsilon, gaussian_sigma
from dasgd_node.privacy.plan import plan_training

DELTA = 1e-5


@pytest.mark.parametrize(
    ("budget", "people"), [(0.01, 5000), (1, 1), (3, 400), (3, 60_000), (8, 10**7), (1000, 400)]
)
def test_a_plan_spends_what_the_other_releases_leave_and_no_more(budget, people):
    other = [Release(sigma=gaussian_sigma(budget, DELTA) / 0.1**0.5, count=2)]
    plan = plan_training(budget, DELTA, people, 20_000, other)
    assert 0.98 * budget < epsilon([*other, plan.release], DELTA) <= budget


def test_a_users_limits_hold_and_the_budget_is_still_used():
    plan = plan_training(3, DELTA, 60_000, 20_000, max_steps=40, max_epochs=2)
    assert (plan.steps, plan.steps * plan.rate) == (40, pytest.approx(2))
    assert 2.95 < epsilon([plan.release], DELTA) <= 3


def test_a_budget_that_is_already_spent_is_refused():
    with pytest.raises(InputError, match="nothing to train with"):
        plan_training(1, DELTA, 1000, 100, [Release(sigma=gaussian_sigma(1.1, DELTA))])


def test_a_run_without_people_is_refused():
    with pytest.raises(InputError, match="number of people"):
        plan_training(1, DELTA, 0, 100)


def test_smaller_models_take_longer_steps():
    tiny, usual, large = (plan_training(3, DELTA, 20_000, n).stepsize for n in (100, 10**4, 10**7))
    assert tiny > usual > large
