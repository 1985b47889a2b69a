"""Adam (Kingma and Ba 2015) on the pooled data.

With g the network's gradient, and m and v its moments:  x <- x - eta m / (sqrt(v) + epsilon)
"""

from torch import Tensor

from dasgd_node.algorithm.baselines.baseline import Baseline, Gradient, descend
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.state import State

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


class Adam(Baseline):
    pools = True
    remembers = ("momentum", "squares")

    def update(self, state: State, gradient: Gradient, mixer: Mixer) -> None:
        g = mixer.mix("y", gradient(state.x))
        m, v = moments(state, g)
        state.shared.update(x=descend(state, state.x, m / (v.sqrt() + EPSILON)), y1=g)


def moments(state: State, g: Tensor) -> tuple[Tensor, Tensor]:
    """Take g into the moving means of g and g^2, and return them without their bias to zero."""
    m = state.shared["momentum"].lerp(g, 1 - BETA1)
    v = state.shared["squares"].lerp(g.square(), 1 - BETA2)
    state.shared.update(momentum=m, squares=v)
    count = state.progress.iteration + 1
    return m / (1 - BETA1**count), v / (1 - BETA2**count)
