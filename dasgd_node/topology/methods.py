"""What is known of each method without importing torch: its names, settings and traffic."""

from collections.abc import Mapping
from dataclasses import dataclass

from dasgd_node.topology.fields import suggestion

# The keys of `algorithm` that every method reads.
COMMON_KEYS = ("name", "initial_stepsize", "tau", "settle")


@dataclass(frozen=True)
class MethodSpec:
    """One method. `rule` names what builds it, as `module:name` under `dasgd_node.optim`."""

    rule: str
    # Its other keys, and any default of its own for a common one.
    defaults: Mapping[str, float | None]
    # The model-sized vectors that it gossips in each iteration, with minibatches and at full
    # batch. A method with no `mixing_rounds` gossips until it has the exact average.
    vectors: tuple[int, int] = (1, 1)
    aliases: tuple[str, ...] = ()
    # Whether it adds up over trees, and does not gossip.
    sums: bool = False
    # Whether it settles unasked, and may adapt the model's arithmetic to train it better.
    self_tuning: bool = False

    def reads(self, key: str) -> bool:
        return key in COMMON_KEYS or key in self.defaults


METHODS = {
    "auto": MethodSpec(
        "auto:auto", {"beta": 1.3, "r": 0.99, "max_stepsize": None}, sums=True, self_tuning=True
    ),
    "paper": MethodSpec(
        "paper:paper", {"beta": 1.3, "r": 0.99, "mixing_rounds": 10}, (3, 2), ("algorithm-1",)
    ),
    "dsgd": MethodSpec(
        "dsgd:Dsgd",
        {"initial_stepsize": 0.1, "decay": 0.5, "mixing_rounds": 1},
        aliases=("distributed-sgd", "decentralised-sgd"),
    ),
    "gradient-tracking": MethodSpec(
        "gradient_tracking:GradientTracking",
        {"initial_stepsize": 0.1, "decay": 0.0, "mixing_rounds": 1},
        (2, 2),
        ("gt", "dsgt", "stochastic-gt"),
    ),
    "dadam": MethodSpec(
        "adam:Dadam",
        {"initial_stepsize": 0.01, "decay": 0.5, "mixing_rounds": 1},
        aliases=("distributed-adam",),
    ),
    "adam": MethodSpec("adam:Adam", {"decay": 0.0}, aliases=("centralised-adam",)),
    "adaptive-sgd": MethodSpec("adaptive_sgd:AdaptiveSgd", {}, (2, 1), ("adsgd",)),
}


def method_name(typed: str) -> str:
    """The name in `METHODS` that a user's spelling stands for."""
    word = "-".join(typed.lower().replace("_", " ").split()).replace("lized", "lised")
    for name, method in METHODS.items():
        if word in (name, *method.aliases):
            return name
    raise ValueError(f"unknown method '{typed}'; {suggestion(word, METHODS)}")
