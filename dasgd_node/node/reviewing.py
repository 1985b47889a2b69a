"""Scores over the whole network, from each peer's own samples."""

import math
from collections.abc import Mapping

from pydantic import BaseModel, ConfigDict

from dasgd_node.node.record import Scores
from dasgd_node.node.replica import Replica
from dasgd_node.transport.group import Group

# Test samples a peer scores during the run. The final score uses all of them.
INTERIM_TEST_SAMPLES = 1000


class Marks(BaseModel):
    """One peer's means, each with the number of samples behind it."""

    model_config = ConfigDict(allow_inf_nan=False)

    means: Scores = {}
    counts: dict[str, int] = {}
    finite: bool = True

    def add(self, prefix: str, count: int, means: Mapping[str, float]) -> None:
        for name, mean in means.items():
            if math.isfinite(mean):
                self.means[prefix + name], self.counts[prefix + name] = mean, count
            elif name == "loss":
                self.finite = False


def mark(replica: Replica, loss: float | None, final: bool = False) -> Marks:
    """Score this peer's x on its own held-out and test samples."""
    learner, x, marks = replica.learner, replica.state.x, Marks()
    samples = replica.ledger.terms.samples[replica.own.peer]
    marks.add("train_", samples, {"loss": math.nan if loss is None else loss})
    held = learner.evaluate(x, learner.samples.held_out(), final)
    # A held-out slice stands for all of its peer's samples.
    marks.add("held_out_", samples, held[1])
    if learner.samples.has_test:
        tests = learner.samples.test(None if final else INTERIM_TEST_SAMPLES)
        marks.add("test_", *learner.evaluate(x, tests, final))
    else:
        marks.add("test_", *held)
    return marks


def combine(group: Group, own: Marks) -> tuple[Scores, list[str]]:
    """The network's means, identical at every member, and who met a loss that is not finite."""
    everyone = group.gather(own, Marks)
    scores = {}
    for name in dict.fromkeys(name for marks in everyone.values() for name in marks.means):
        parts = [
            (m.counts.get(name, 0), m.means[name]) for m in everyone.values() if name in m.means
        ]
        if total := sum(count for count, _ in parts):
            scores[name] = sum(count / total * mean for count, mean in parts)
    return scores, [peer for peer, marks in everyone.items() if not marks.finite]
