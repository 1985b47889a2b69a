"""A private run's steps, sampling rate, noise and stepsize, from the budget and the sizes alone.

The stepsize is for `auto`'s direction, held for half of the steps and then lowered to zero along
a half cosine. docs/models.md names the tasks on which the constants were chosen.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dasgd_node.errors import InputError
from dasgd_node.privacy import accountant
from dasgd_node.privacy.accountant import Release

# The steps grow with the root of the signal: the people, over the noise of one whole release.
STEPS_PER_ROOT_SIGNAL = 1.2
MIN_STEPS, MAX_STEPS = 100, 2000
# Larger batches with more noise use a budget better, but gain almost nothing past this multiplier.
AMPLE_SIGMA = 4.0
# They also cost time. A run stays within these epochs, unless it takes few gradients in all.
MAX_EPOCHS = 20
FEW_GRADIENTS = 200_000
# Noise moves each value by about stepsize * sqrt(steps) over a run, and this is that distance.
DRIFT = 0.2
# A layer's weights shrink as the fourth root of their number, and so must a larger model's drift.
SMALL_MODEL_VALUES = 30_000
# With more signal than this for each value, distance limits a model and noise does not.
AMPLE_SIGNAL_A_VALUE = 8
MAX_DRIFT = 1.0
# The noise multiplier is found to within this factor.
SIGMA_PRECISION = 1.002


@dataclass(frozen=True)
class Plan:
    """Each step samples a person with probability `rate`, and adds noise of deviation `sigma`."""

    steps: int
    rate: float
    sigma: float
    stepsize: float

    @property
    def release(self) -> Release:
        return Release(sigma=self.sigma, rate=self.rate, count=self.steps)


def plan_training(
    epsilon: float,
    delta: float,
    people: int,
    values: int,
    other: Sequence[Release] = (),
    *,
    max_steps: int | None = None,
    max_epochs: float | None = None,
) -> Plan:
    """The run that spends what `other` leaves of epsilon.

    `people` counts all sites' people, and `values` the model's trained values.
    """
    sizes = {"people": people, "trained values": values, "steps": max_steps, "epochs": max_epochs}
    for name, size in sizes.items():
        if size is not None and not size > 0:
            raise InputError(f"a private run needs a positive number of {name}, not {size}")
    whole = accountant.gaussian_sigma(epsilon, delta)
    signal = people / whole
    steps = round(STEPS_PER_ROOT_SIGNAL * math.sqrt(signal))
    steps = min(max(steps, MIN_STEPS), MAX_STEPS, max_steps or MAX_STEPS)
    epochs = min(
        AMPLE_SIGMA * math.sqrt(steps) / whole,
        max(MAX_EPOCHS, FEW_GRADIENTS / people),
        max_epochs or math.inf,
    )
    rate = min(epochs / steps, 1.0)
    drift = DRIFT * min(1.0, SMALL_MODEL_VALUES / values) ** 0.25
    drift = min(drift * math.sqrt(max(1.0, signal / values / AMPLE_SIGNAL_A_VALUE)), MAX_DRIFT)
    sigma = _least_sigma(epsilon, delta, other, rate, steps)
    # A run that the user cut short takes no longer strides than the shortest planned one.
    return Plan(steps, rate, sigma, drift / math.sqrt(max(steps, MIN_STEPS)))


def _least_sigma(
    epsilon: float, delta: float, other: Sequence[Release], rate: float, steps: int
) -> float:
    def excess(sigma: float) -> float:
        training = Release(sigma=sigma, rate=rate, count=steps)
        return accountant.epsilon([*other, training], delta) - epsilon

    low = high = AMPLE_SIGMA
    spent = accountant.epsilon(other, delta)
    while excess(high) > 0:
        if spent >= epsilon or high > 1e9:
            raise InputError(
                f"the other releases spend {spent:.3g} of epsilon {epsilon:g}, which leaves "
                "nothing to train with; raise privacy.epsilon"
            )
        low, high = high, 2 * high
    while excess(low) <= 0:
        low, high = low / 2, low
    # Imported late, as `dasgd check` loads this module. The accountant is slow, and nearly linear
    # in 1 / sigma.
    from scipy.optimize import brentq

    tolerance = (SIGMA_PRECISION - 1) / 2
    sigma = 1 / float(
        brentq(lambda inverse: excess(1 / inverse), 1 / high, 1 / low, rtol=tolerance)
    )
    while excess(sigma) > 0:
        sigma *= 1 + tolerance
    return sigma
