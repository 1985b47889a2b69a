"""Gradient tracking (Pu and Nedic 2021), stochastic or at full batch.

y <- mix(y) + g(x) - the last g,  then  x <- mix(x - eta y)
"""

from dasgd_node.algorithm.baselines.baseline import Baseline, Gradient, descend
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import State


class GradientTracking(Baseline):
    def update(self, state: State, gradient: Gradient, mixer: Mixer) -> None:
        g = gradient(state.x)
        y = g + state.corrections.get("y1", 0)
        state.shared.update(x=mixer.mix("x", descend(state, state.x, y)), y1=y)
        state.corrections["y1"] = mixer.mix("y", y.clone()) - g
