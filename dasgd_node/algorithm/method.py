"""What every update rule provides. The node, the transport and the stopping rule do the rest."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from dasgd_node.algorithm.interfaces import Layout, Objective
from dasgd_node.algorithm.mixing import Mixer, is_sound
from dasgd_node.algorithm.state import Progress, State
from dasgd_node.topology.settings import Algorithm


@dataclass(frozen=True)
class Problem:
    """What a method may know before it starts. `epoch` is in iterations."""

    settings: Algorithm
    exact_gradients: bool
    layout: Layout
    epoch: float
    # What the gradients are computed in.
    precision: torch.dtype


@dataclass(frozen=True)
class Step:
    """What an iteration leaves for the node. `loss` is None if it was not finite."""

    loss: float | None
    # This node's own, or the tracker where that took its place to save a copy.
    gradient: Tensor
    # The objective's statistics, averaged over the nodes.
    statistics: Tensor


class Method(ABC):
    """An update rule, from one node's side. All that it remembers is in the state.

    `state.y1` is its estimate of the network's gradient, which the full-batch stopping rule reads.
    """

    # Whether a failure is backed off from. If not, it ends the run.
    adaptive = False
    # Whether peers count by their samples, which makes the objective that of the pooled data.
    pools = False
    # Whether it can do with rounded vectors, local steps and smaller batches at slow devices.
    paced = False

    def __init__(self, problem: Problem) -> None:
        self.settings, self.exact_gradients = problem.settings, problem.exact_gradients

    def initial(self, x: Tensor) -> State:
        progress = Progress(stepsize=self.settings.initial_stepsize)
        return State(progress, {"x": x, "y1": torch.zeros_like(x)})

    def forget(self, state: State) -> None:  # noqa: B027
        """Drop any moments, after backing off."""

    @abstractmethod
    def begin(self, state: State, objective: Objective, mixer: Mixer) -> float | None:
        """Get ready to iterate, and return the loss. It runs again whenever the members change."""

    @abstractmethod
    def iterate(self, state: State, objective: Objective, mixer: Mixer) -> Step:
        """One iteration, with at least one exchange. If one raises, the state is as it was."""


def finite_gradient(
    objective: Objective, x: Tensor, iteration: int
) -> tuple[Tensor, float | None, Tensor]:
    """The objective's answer, or zeros in place of one that must not reach a neighbour."""
    g, loss, statistics = objective.gradient(x, iteration)
    if math.isfinite(loss) and is_sound(g) and is_sound(statistics):
        return g, loss, statistics
    return torch.zeros_like(g), None, torch.zeros_like(statistics)
