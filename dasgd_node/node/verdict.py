"""Whether a finished run has learnt anything: against guessing, and against its own start."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from dasgd_node.objective.guessing import Guess
from dasgd_node.scores.findings import Findings

Outcome = Literal["learned", "no_better_than_guessing", "no_better_than_start"]
# A loss must fall by this share to count as lower.
LEAST_GAIN = 1e-3


@dataclass(frozen=True)
class Verdict:
    """`bar` holds the scores that the model failed to beat, or if it did, those of guessing."""

    outcome: Outcome
    bar: dict[str, float]


def judge(
    scores: Mapping[str, float],
    guess: Guess | None,
    start: Mapping[str, float],
    end: Mapping[str, float],
    findings: Findings | None = None,
) -> Verdict | None:
    """None if there is nothing to compare with. `start` and `end` are of the same samples.

    Either the loss or the accuracy may show a gain. A useful model of a rare class may match the
    commonest class's accuracy, and an overconfident one may have a high loss. Survival has a
    C-index in the accuracy's place.
    """
    card = findings.card if findings else None
    if card and "c_index" in card.scores and card.scores["c_index"].low > 0.5:
        return Verdict("learned", {"test_c_index": 0.5})
    bar: dict[str, float] = {}
    if guess and "test_loss" in scores:
        bar["test_loss"] = guess.loss
        beaten = scores["test_loss"] < guess.loss - guess.loss_margin
        if guess.accuracy is not None and "test_accuracy" in scores:
            bar["test_accuracy"] = guess.accuracy
            beaten |= scores["test_accuracy"] > guess.accuracy + guess.accuracy_margin
        if not beaten:
            return Verdict("no_better_than_guessing", bar)
    shared = start.keys() & end.keys()
    if loss := next((name for name in ("test_loss", "train_loss") if name in shared), None):
        first = {name: start[name] for name in (loss, "test_accuracy") if name in shared}
        beaten = end[loss] < start[loss] - LEAST_GAIN * abs(start[loss])
        if "test_accuracy" in first:
            beaten |= end["test_accuracy"] > start["test_accuracy"]
        if not beaten:
            return Verdict("no_better_than_start", first)
    return Verdict("learned", bar) if bar or loss else None
