"""Adaptive SGD (Malitsky and Mishchenko 2024) on the pooled data.

With g the network's gradient, on one batch at both points, and theta the stepsize's last growth:

    x' = x - eta y,  y' = g(x'),  L = |g(x') - g(x)| / |x' - x|
    eta' = eta min(sqrt(2/3 + theta), 1 / sqrt([2 (eta L)^2 - 1]+))
"""

import math

from torch import Tensor

from dasgd_node.algorithm.baselines.baseline import Baseline, Gradient, descend
from dasgd_node.algorithm.mixing import Mixer, norm
from dasgd_node.algorithm.state import State


class AdaptiveSgd(Baseline):
    pools = True

    def initial(self, x: Tensor) -> State:
        state = super().initial(x)
        state.shared["theta"] = x.new_tensor([1 / 3])
        return state

    def update(self, state: State, gradient: Gradient, mixer: Mixer) -> None:
        progress, x = state.progress, descend(state, state.x, state.y1)
        before = state.y1 if self.exact_gradients else mixer.mix("y", gradient(state.x))
        after = mixer.mix("y", gradient(x))
        if (moved := norm(x - state.x)) and progress.settle_from is None:
            excess = 2 * (progress.stepsize * norm(after - before) / moved) ** 2 - 1
            theta = math.sqrt(2 / 3 + state.shared["theta"].item())
            if excess > 0:
                theta = min(theta, excess**-0.5)
            progress.stepsize *= theta
            state.shared["theta"] = x.new_tensor([theta])
        state.shared.update(x=x, y1=after)
