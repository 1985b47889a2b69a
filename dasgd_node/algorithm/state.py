"""The record that the loop carries from one iteration to the next."""

from dataclasses import dataclass, field
from typing import Literal

from pydantic import BaseModel, ConfigDict
from torch import Tensor

StopReason = Literal["converged", "budget", "stopped", "stalled"]


class Progress(BaseModel):
    """The state's scalars."""

    model_config = ConfigDict(allow_inf_nan=False)

    iteration: int = 0
    # Line 16's eta, before settling scales it.
    stepsize: float
    ceiling: float | None = None
    # Iterations since the direction's moments were last empty.
    age: int = 0
    settle_from: int | None = None
    settle_until: int | None = None
    stopped_at: int | None = None
    reason: StopReason | None = None
    # The best held-out loss, or with exact gradients the smallest |y1|, and when it came.
    best: float | None = None
    best_at: int = 0
    first_losses: dict[str, float] = {}
    largest_gradient: float = 0
    # Whether this node met a value that is not finite and has not yet backed off.
    troubled: bool = False
    backoffs: int = 0
    # The iteration of the last good x.
    anchored_at: int = 0
    # With local steps: the iterations since the last exchange, and between the last two.
    unshared: int = 0
    last_unshared: int = 0
    # The most that the data has been seen to allow.
    most_unshared: int | None = None


@dataclass
class State:
    """One node's state. It changes only between exchanges, so a void round leaves it whole."""

    progress: Progress
    # x, y1, the direction's moments and the last good x. A neighbour's serve as well as one's own.
    shared: dict[str, Tensor]
    # Each tracker less the last gradient that entered it. They sum to zero over the members.
    corrections: dict[str, Tensor] = field(default_factory=dict)

    @property
    def x(self) -> Tensor:
        return self.shared["x"]

    @property
    def y1(self) -> Tensor:
        return self.shared["y1"]
