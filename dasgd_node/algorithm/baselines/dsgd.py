"""Distributed SGD (Jakovetic et al. 2018), or at full batch GD (Nedic and Ozdaglar 2009).

x <- mix(x) - eta g(x)
"""

from dasgd_node.algorithm.baselines.baseline import Baseline, Gradient, descend
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import State


class Dsgd(Baseline):
    def update(self, state: State, gradient: Gradient, mixer: Mixer) -> None:
        g = gradient(state.x)
        state.shared.update(x=descend(state, mixer.mix("x", state.x.clone()), g), y1=g)
