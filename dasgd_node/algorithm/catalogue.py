"""From `algorithm.name` to a method."""

from collections.abc import Callable

from dasgd_node.algorithm.auto import Auto, AutoExact
from dasgd_node.algorithm.baselines import adam, adaptive_sgd, dadam, dsgd, gradient_tracking
from dasgd_node.algorithm.loop import Paper
from dasgd_node.algorithm.method import Method, Problem

METHODS: dict[str, Callable[[Problem], Method]] = {
    "auto": lambda problem: AutoExact(problem) if problem.exact_gradients else Auto(problem),
    "paper": Paper,
    "dsgd": dsgd.Dsgd,
    "gradient-tracking": gradient_tracking.GradientTracking,
    "dadam": dadam.Dadam,
    "adam": adam.Adam,
    "adaptive-sgd": adaptive_sgd.AdaptiveSgd,
}


def choose_method(problem: Problem) -> Method:
    return METHODS[problem.settings.name](problem)
