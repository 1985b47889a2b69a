"""Scores over the whole network, from each peer's own samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict, Field

from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.node.disagreement import PROJECTIONS, distance, sketch
from dasgd_node.node.record import Scores
from dasgd_node.node.replica import Replica
from dasgd_node.tasks.learner import Learner
from dasgd_node.transport.group import Group

# Test samples a peer scores during the run. The final score uses all of them.
INTERIM_TEST_SAMPLES = 2000
# The untrained model needs only a rough score, and the first step waits for it.
FIRST_TEST_SAMPLES = 250


class Marks(BaseModel):
    """One peer's means, each with the number of samples behind it."""

    model_config = ConfigDict(allow_inf_nan=False)

    sketch: list[float] = Field(min_length=PROJECTIONS, max_length=PROJECTIONS)
    means: Scores = {}
    counts: dict[str, int] = {}
    finite: bool = True

    def add(self, prefix: str, count: int, means: Mapping[str, float]) -> None:
        for name, mean in means.items():
            if math.isfinite(mean):
                self.means[prefix + name], self.counts[prefix + name] = mean, count
            elif name == "loss":
                self.finite = False

    @property
    def local(self) -> Scores:
        return {f"local_{n}": mean for n, mean in self.means.items() if n.startswith("test_")}


@dataclass(frozen=True)
class Review:
    # The network's means, identical at every member.
    scores: Scores
    # What is this peer's alone.
    own: Scores
    # The members that met a loss that is not finite.
    broken: list[str]


def mark(replica: Replica, loss: float | None, pooling: Mixer | None = None) -> Marks:
    """Score this peer's model on its own held-out and test samples.

    During the run `pooling` is given, and the test scores are those of x's running average, if
    the method keeps one. They then show about what stopping now would give.
    """
    learner, state, final = replica.learner, replica.state, pooling is None
    x, most = state.x, INTERIM_TEST_SAMPLES if state.progress.iteration else FIRST_TEST_SAMPLES
    marks, samples = Marks(sketch=sketch(x)), replica.ledger.terms.samples[replica.own.peer]
    marks.add("train_", samples, {"loss": math.nan if loss is None else loss})
    averaged = pooling and "average" in state.shared and state.progress.iteration
    held_out, tests = learner.samples.held_out(), learner.samples.test(None if final else most)
    # During local steps x is this peer's alone, and BatchNorm's statistics lag behind it.
    held = None if averaged and state.progress.unshared else learner.evaluate(x, held_out, final)
    with learner.buffers_kept():
        if pooling and averaged:
            learner.calibrate(x := state.shared["average"], state.progress.iteration)
            pool_statistics(pooling, learner)
        held = held or learner.evaluate(x, held_out)
        tested = learner.evaluate(x, tests, final) if averaged or learner.samples.has_test else held
    # A held-out slice stands for all of its peer's samples.
    marks.add("held_out_", samples, held[1])
    marks.add("test_", *tested)
    return marks


def pool_statistics(mixer: Mixer, learner: Learner) -> None:
    """Make BatchNorm's statistics the network's. Variances do not average; moments do."""
    mean, variance = learner.running_statistics.read()
    wide = mean.cpu().double()
    moments = learner.weight * torch.cat([wide, variance.cpu().double() + wide**2])
    # Statistics that overflowed must fail the scoring, and not get this peer dropped.
    wide, square = mixer.mix("y", moments.nan_to_num_(0, 0, 0)).view(2, len(mean))
    learner.running_statistics.write(wide.to(mean), (square - wide**2).to(mean))


def combine(group: Group, own: Marks) -> Review:
    everyone = group.gather(own, Marks)
    scores = {}
    for name in dict.fromkeys(name for marks in everyone.values() for name in marks.means):
        parts = [
            (m.counts.get(name, 0), m.means[name]) for m in everyone.values() if name in m.means
        ]
        if total := sum(count for count, _ in parts):
            scores[name] = sum(count / total * mean for count, mean in parts)
    apart = distance(own.sketch, [marks.sketch for marks in everyone.values()])
    broken = [peer for peer, marks in everyone.items() if not marks.finite]
    return Review(scores, own.local | {"disagreement": apart}, broken)
