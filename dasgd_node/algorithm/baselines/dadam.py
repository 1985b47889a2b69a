"""DADAM (Nazari, Tarzanagh and Michailidis 2022): each node scales its own gradient.

With Adam's m and v:  u <- u + (1 - beta3) [v - u]+,  x <- mix(x) - eta m / (sqrt(u) + epsilon)
"""

from dasgd_node.algorithm.baselines.adam import Adam, moments
from dasgd_node.algorithm.baselines.baseline import Baseline, Gradient, descend
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import State

BETA3, EPSILON = 0.9, 1e-4


class Dadam(Baseline):
    remembers = (*Adam.remembers, "peak")

    def update(self, state: State, gradient: Gradient, mixer: Mixer) -> None:
        g = gradient(state.x)
        m, v = moments(state, g)
        peak = state.shared["peak"]
        peak = peak.lerp(peak.maximum(v), 1 - BETA3)
        x = descend(state, mixer.mix("x", state.x.clone()), m / (peak.sqrt() + EPSILON))
        state.shared.update(x=x, y1=g, peak=peak)
