"""What a device has spent of a run's epsilon, and what it may still spend."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from dasgd_node.errors import InputError
from dasgd_node.privacy import accountant
from dasgd_node.privacy.accountant import Release
from dasgd_node.privacy.plan import Plan, plan_training
from dasgd_node.topology.settings import Privacy

# A tenth of delta is the chance that any of this many lists shows a word that one person holds.
WORDS_DELTA, MOST_WORD_LISTS = 0.1, 8
# A plan leaves this share of epsilon, so that it also fits by another device's arithmetic.
PLANNED_SHARE = 0.999
# Scores on a test set aim at this error in accuracy, for a share of the budget within these.
SCORE_ERROR = 0.002
TEST_SCORE_SHARES = (0.002, 0.05)
# People who are held out are not trained on, so their scores may spend what training does.
HELD_OUT_SCORE_TRIES = 2
# While the run goes on, epsilon is worked out this many times, each for the steps until the next.
UPDATES = 5


class Spending(BaseModel):
    """Gaussian releases. Those of all people at once add up as precisions, 1 / sigma^2."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    preprocessing: NonNegativeFloat = 0
    word_lists: NonNegativeInt = 0
    training: tuple[Release, ...] = ()
    test_scores: NonNegativeFloat = 0
    held_out_scores: NonNegativeFloat = 0

    def most(self, other: "Spending") -> "Spending":
        """No less than either of two records of one run."""
        larger = {key: max(value, getattr(other, key)) for key, value in self if key != "training"}
        by_count = sorted((*self.training, *other.training), key=lambda release: release.count)
        training = {(release.sigma, release.rate): release for release in by_count}
        return Spending(training=tuple(training[key] for key in sorted(training)), **larger)

    def steps(self, plan: Plan) -> int:
        return sum(r.count for r in self.training if (r.sigma, r.rate) == (plan.sigma, plan.rate))

    def with_steps(self, plan: Plan, count: int) -> "Spending":
        return self.most(
            Spending(training=(Release(sigma=plan.sigma, rate=plan.rate, count=count),))
        )

    def plus(self, **amounts: float) -> "Spending":
        return self.model_copy(update={k: getattr(self, k) + more for k, more in amounts.items()})

    def epsilon(self, delta: float, other_runs: Iterable["Spending"] = ()) -> float:
        """For a person who is trained on or held out, whichever costs more.

        In other runs the person may have been either, so there both are counted.
        """
        common = _whole(self.preprocessing + self.test_scores)
        for run in other_runs:
            common += [
                *_whole(run.preprocessing + run.test_scores + run.held_out_scores),
                *run.training,
            ]
        return max(
            accountant.epsilon([*common, *own], (1 - WORDS_DELTA) * delta)
            for own in (self.training, _whole(self.held_out_scores))
        )


class Allocation(BaseModel):
    """How a run spends what preprocessing has left."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    training: Plan
    scores_sigma: float = Field(gt=0)
    # Whether every site scores on people that it holds out, and none on a test set.
    scores_held_out: bool
    # At the largest site. It sets the integers' scale.
    most_people: int = Field(gt=0)

    def scored(self, spending: Spending) -> Spending:
        kind = "held_out_scores" if self.scores_held_out else "test_scores"
        return spending.plus(**{kind: 1 / (self.scores_sigma * self.scores_sigma)})


class Budget:
    """Owns `spending`, which only grows, and hands it to `save` before any release is made."""

    def __init__(self, privacy: Privacy, spending: Spending, save: Callable[[Spending], None]):
        self.privacy, self.spending, self._save = privacy, spending, save
        self.word_delta = WORDS_DELTA * privacy.delta / MOST_WORD_LISTS
        # Whether other people may be held out now than when training began.
        self.split_again = False
        self._allocation: Allocation | None = None

    @cached_property
    def whole_sigma(self) -> float:
        """The noise of one release that spends everything, rounded so that peers agree on it."""
        exact = accountant.gaussian_sigma(self.privacy.epsilon, self._gaussian_delta)
        return float(f"{1.001 * exact:.4g}")

    @property
    def steps(self) -> int:
        """The planned steps that are spent, void ones included."""
        return self.spending.steps(self._admitted.training)

    @property
    def has_scored(self) -> bool:
        return bool(self.spending.test_scores or self.spending.held_out_scores)

    def spent(self) -> float:
        return self.spending.epsilon(self.privacy.delta)

    def spent_at_most(self) -> float:
        """A quicker bound for each step, which runs up to a fifth of the steps ahead."""
        plan = self._admitted.training
        stride = math.ceil(plan.steps / UPDATES)
        ahead = min(math.ceil(self.steps / stride) * stride, plan.steps)
        return self.spending.with_steps(plan, ahead).epsilon(self.privacy.delta)

    def allocate(
        self,
        people: Sequence[int],
        tested: int,
        values: int,
        steps: int | None,
        epochs: float | None,
    ) -> Allocation:
        """A plan for sites of `people`, with `tested` in test sets, within `steps` and `epochs`."""
        if self.has_scored:
            raise self._exhausted()
        spending, whole = self.spending, self.whole_sigma
        if tested:
            least, most = TEST_SCORE_SHARES
            share = min(max((whole / (SCORE_ERROR * tested)) ** 2, least), most)
        else:
            left = 1 - (spending.preprocessing + spending.held_out_scores) * whole**2
            share = max(left, 1e-9) / HELD_OUT_SCORE_TRIES
        reserved = spending.preprocessing + spending.test_scores + bool(tested) * share / whole**2
        plan = plan_training(
            PLANNED_SHARE * self.privacy.epsilon,
            self._gaussian_delta,
            sum(people),
            values,
            [*_whole(reserved), *spending.training],
            max_steps=steps,
            max_epochs=epochs,
        )
        return Allocation(
            training=plan,
            scores_sigma=whole / math.sqrt(share),
            scores_held_out=not tested,
            most_people=max(people),
        )

    def admit(self, allocation: Allocation) -> None:
        """Follow a plan, if this device's own accountant finds that its steps fit."""
        if allocation != self._allocation:
            self._require(self.spending.with_steps(allocation.training, allocation.training.steps))
            self._allocation = allocation

    def catch_up(self, network: Spending) -> None:
        """Take on what any member has recorded, since this device may have lost its own record."""
        self.split_again |= bool(network.training and not self.spending.training)
        self._raise_to(network)

    def spend_on_preprocessing(self, sigma: float, word_lists: int = 0) -> None:
        after = self.spending.plus(preprocessing=1 / (sigma * sigma), word_lists=word_lists)
        self._require(after)
        # The plan was admitted on what had been spent before.
        self._allocation = None
        self._raise_to(after)

    def spend_on_step(self) -> Allocation:
        plan = self._admitted.training
        if self.steps >= plan.steps or self.has_scored:
            raise self._exhausted()
        self._raise_to(self.spending.with_steps(plan, self.steps + 1))
        return self._admitted

    def spend_on_scores(self) -> float | None:
        """The scores' noise, or None if earlier tries have used up their part."""
        allocation, spending = self._admitted, self.spending
        tried = spending.held_out_scores if allocation.scores_held_out else spending.test_scores
        tries = HELD_OUT_SCORE_TRIES if allocation.scores_held_out else 1
        # Counted, since the members must decide alike and their accountants may round apart.
        if round(tried * allocation.scores_sigma * allocation.scores_sigma) >= tries:
            return None
        self._require(after := allocation.scored(spending))
        self._raise_to(after)
        return allocation.scores_sigma

    @property
    def _gaussian_delta(self) -> float:
        return (1 - WORDS_DELTA) * self.privacy.delta

    @property
    def _admitted(self) -> Allocation:
        assert self._allocation is not None
        return self._allocation

    def _raise_to(self, spending: Spending) -> None:
        if (raised := self.spending.most(spending)) != self.spending:
            self._save(raised)
            self.spending = raised

    def _require(self, spending: Spending) -> None:
        too_many = spending.word_lists > MOST_WORD_LISTS
        if too_many or spending.epsilon(self.privacy.delta) > self.privacy.epsilon:
            raise self._exhausted()

    def _exhausted(self) -> InputError:
        return InputError(
            f"this run has spent {self.spent():.3g} of epsilon {self.privacy.epsilon:g}, counting "
            "earlier starts in its folder, and cannot afford to go on; start a new run with "
            "another --out, which adds to each device's tally"
        )


def _whole(precision: float) -> list[Release]:
    return [Release(sigma=precision**-0.5)] if precision else []
