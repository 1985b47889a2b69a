"""Scores over the whole network, from each peer's own samples."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict, Field

from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.node.disagreement import PROJECTIONS, from_mean, sketch
from dasgd_node.node.record import Scores
from dasgd_node.node.replica import Replica
from dasgd_node.objective.learner import Learner
from dasgd_node.transport.group import Group

# Test samples a peer scores during the run. The final score uses all of them.
INTERIM_TEST_SAMPLES = 2000
# The untrained model needs only a rough score, and the first step waits for it.
FIRST_TEST_SAMPLES = 250

# A number of samples, and the means over them.
Evaluated = tuple[int, Scores]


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


def mark_final(replica: Replica, loss: float | None) -> Marks:
    """Score this peer's x on its own held-out and test samples, in full precision."""
    learner, x = replica.learner, replica.state.x
    held = tested = learner.evaluate(x, learner.samples.held_out(), final=True)
    if learner.samples.has_test:
        tested = learner.evaluate(x, learner.samples.test(), final=True)
    return _marks(replica, loss, held, tested)


def mark_interim(replica: Replica, loss: float | None, mixer: Mixer) -> Marks:
    """The test scores are those of x's running average, if the method keeps one."""
    learner, state, progress = replica.learner, replica.state, replica.state.progress
    # A slow peer scores as much less as it trains less, and its scores keep their weight.
    batch = replica.ledger.terms.batch_size
    share = min(learner.samples.batch_size / batch, 1) if batch else 1
    most = INTERIM_TEST_SAMPLES if progress.iteration else FIRST_TEST_SAMPLES
    tests = learner.samples.test(most, share)
    held = tested = None
    if "average" in state.shared and progress.first_losses:
        with learner.buffers_kept():
            learner.calibrate(average := state.shared["average"], progress.iteration)
            loss = loss if pool_statistics(mixer, learner) else None
            # The average would hide an x that has just blown up.
            if loss is not None and loss <= progress.first_losses["train_loss"]:
                tested = learner.evaluate(average, tests)
            # During local steps x is this peer's alone, and BatchNorm's statistics lag behind it.
            if progress.unshared:
                held = learner.evaluate(average, learner.samples.held_out())
    held = held or learner.evaluate(state.x, learner.samples.held_out())
    if not learner.samples.has_test:
        return _marks(replica, loss, held, tested or held)
    count, means = tested or learner.evaluate(state.x, tests)
    return _marks(replica, loss, held, (round(count / share), means))


def pool_statistics(mixer: Mixer, learner: Learner) -> bool:
    """Make BatchNorm's statistics the network's. False if this peer's own had overflowed."""
    mean, variance = learner.running_statistics.read()
    wide = mean.cpu().double()
    # Variances do not average; first and second moments do.
    moments = learner.weight * torch.cat([wide, variance.cpu().double() + wide**2])
    finite = bool(moments.isfinite().all())
    wide, square = mixer.mix("y", moments.nan_to_num_(0, 0, 0)).view(2, len(mean))
    learner.running_statistics.write(wide.to(mean), (square - wide**2).to(mean))
    return finite


def combine(group: Group, own: Marks) -> Review:
    everyone = group.gather(own, Marks)
    scores = {}
    for name in dict.fromkeys(name for marks in everyone.values() for name in marks.means):
        parts = [
            (m.counts.get(name, 0), m.means[name]) for m in everyone.values() if name in m.means
        ]
        if total := sum(count for count, _ in parts):
            scores[name] = sum(count / total * mean for count, mean in parts)
    apart = from_mean(own.sketch, [marks.sketch for marks in everyone.values()])
    broken = [peer for peer, marks in everyone.items() if not marks.finite]
    return Review(scores, own.local | {"disagreement": apart}, broken)


def _marks(replica: Replica, loss: float | None, held: Evaluated, tested: Evaluated) -> Marks:
    marks, samples = Marks(sketch=sketch(replica.state.x)), replica.ledger.terms.samples
    marks.add("train_", samples[replica.own.peer], {"loss": math.nan if loss is None else loss})
    # A held-out slice stands for all of its peer's samples.
    marks.add("held_out_", samples[replica.own.peer], held[1])
    marks.add("test_", *tested)
    return marks
