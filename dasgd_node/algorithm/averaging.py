"""A running average of x. It lacks the noise of the steps, so it shows where settling would end."""

from dasgd_node.algorithm.state import State

# The average weighs iteration t by about t to this power.
POWER = 10


def follow(state: State, iterations: int = 1) -> None:
    """Take in x, which stands for the last `iterations`."""
    age = max(state.progress.age, iterations)
    state.shared["average"].lerp_(state.x, 1 - (1 - iterations / age) ** POWER)
