"""Distributed SGD (Jakovetic et al. 2018), or at full batch GD (Nedic and Ozdaglar 2009).

x <- mix(x) - eta g(x)
"""

from torch import Tensor

from dasgd_node.optim.method import Iterate, Iteration, Method


class Dsgd(Method[None]):
    def initial(self, x: Tensor) -> None:
        return None

    def step(self, state: Iterate[None], it: Iteration) -> Iterate[None]:
        g = it.gradient(state.x)
        return Iterate(it.mix("x", state.x) - state.stepsize * g, g, self.decayed(it), None)
