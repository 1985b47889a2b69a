"""Scores over the whole network, from each peer's own samples."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from dasgd_node.errors import InputError
from dasgd_node.node.answers import Answers, names_of, task_of
from dasgd_node.node.conclusion import Evidence, conclude, to_tell
from dasgd_node.node.linear import Equations, is_linear
from dasgd_node.node.record import Record
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import Scores, State
from dasgd_node.objective.guessing import Guess, TargetCounter, TargetCounts
from dasgd_node.optim.sharding import statistics_piece
from dasgd_node.optim.vectors import sketch
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.scores.findings import Findings, Site, standing
from dasgd_node.scores.scorecard import Scorecard
from dasgd_node.scores.survival import SurvivalGrid

# Iterations between evaluations: an epoch within these bounds, or a fixed number at full batch.
INTERVAL_BOUNDS = (10, 250)
FULL_BATCH_INTERVAL = 50
# Settling gets ten, so that it shows in the metrics, unless they would be this much denser.
MOST_DENSER = 3
# The model changes fastest at first, so the first few intervals are halved, if they are long.
HALVED, HALVED_FROM = 3, 128
# During the run a peer scores one test sample for this many that it trains on, within these
# bounds. The final score uses all of them.
TRAINED_FOR_EACH_TESTED = 16
INTERIM_TEST_SAMPLES = (500, 2000)
# The untrained model needs only a rough score, and the first step waits for it.
FIRST_TEST_SAMPLES = 250
# A loss that has fallen by this share of that rough one is lower on any samples.
PLAINLY_LOWER = 0.5
# A sketch of x this wide gives its distance from the members' mean to within about a fifth.
SKETCH_WIDTH = 17
NEGLIGIBLE = 1e-9
# A site's labels are also checked on this many training samples, as its test set may be sound.
CHECKED_SAMPLES = 128

# A number of samples, or of labels that count, and the means over them.
Evaluated = tuple[float, Scores]


class Metrics(BaseModel):
    """Some members' means, each with the number of samples or labels behind it."""

    model_config = ConfigDict(allow_inf_nan=False)

    means: dict[str, tuple[Annotated[float, Field(gt=0)], float]] = {}
    # The members that met a loss that is not finite.
    broken: list[str] = []

    def merged(self, other: "Metrics") -> "Metrics":
        means = other.means | self.means
        for name in self.means.keys() & other.means.keys():
            (a, mean_a), (b, mean_b) = self.means[name], other.means[name]
            means[name] = a + b, a / (a + b) * mean_a + b / (a + b) * mean_b
        return Metrics(means=means, broken=sorted(self.broken + other.broken))


@dataclass(frozen=True)
class Evaluation:
    # The network's means, identical at every member.
    scores: Scores
    # What is this peer's alone.
    own: Scores
    broken: list[str]
    # With the final scores: what guessing would score, if that is known, all that the network
    # has found, and this peer's own part in full.
    guess: Guess | None = None
    findings: Findings | None = None
    site: Site | None = None


class Evaluator:
    """Scores states during one view. All members must call it alike."""

    def __init__(self, replica: Replica, gate: Gate) -> None:
        self._replica, self._learner, self._gate = replica, replica.learner, gate

    def is_due(self, state: State[Any]) -> bool:
        progress, every, least = state.progress, self._interval(), INTERVAL_BOUNDS[0]
        if self._replica.training.evaluate_every:
            return progress.iteration % every == 0
        if progress.settle_from is None or progress.settle_until is None:
            early = every >= HALVED_FROM and progress.iteration < HALVED * every
            return progress.iteration % (every // 2 if early else every) == 0
        tenth = (progress.settle_until - progress.settle_from) // 10
        every = max(min(every, tenth), every // MOST_DENSER, least)
        # Counted back from the end, so that the last one sees where the model came to rest.
        return (progress.settle_until - progress.iteration) % every == 0

    def interim(self, state: State[Any], loss: float | None) -> Evaluation:
        """The test scores are those of x's running average, if the method keeps one."""
        learner, x, iteration = self._learner, state.iterate.x, state.progress.iteration
        # A slow peer scores as much less as it trains less, and its scores keep their weight.
        batch = state.ledger.spec.batch_size
        share = min(learner.samples.batch_size / batch, 1) if batch else 1
        least, most = INTERIM_TEST_SAMPLES
        affordable = self._interval() * batch // TRAINED_FOR_EACH_TESTED if batch else most
        wanted = min(max(affordable, least), most) if iteration else FIRST_TEST_SAMPLES
        tests = learner.samples.test(wanted, share)
        held: Evaluated | None = None
        tested: Evaluated | None = None
        average, first = self._replica.method.average(state.iterate), state.recovery.first_losses
        if average is not None and first:
            with learner.buffers_kept():
                learner.calibrate(average, iteration)
                loss = loss if self._pool_statistics() else None
                # The average would hide an x that has just blown up.
                if loss is not None and loss <= first["train_loss"]:
                    tested = learner.evaluate(average, tests)
                # During local steps x is this peer's alone, and BatchNorm's statistics lag.
                if state.pace.local_steps > 1:
                    held = learner.evaluate(average, learner.samples.held_out())
        held = held or learner.evaluate(x, learner.samples.held_out())
        if learner.samples.has_test:
            count, means = tested or learner.evaluate(x, tests)
            tested = round(count / share), means
        apart = None if self._replica.in_step(state) else x
        return self._pooled(state, loss, held, tested or held, apart)

    def final(self, state: State[Any], x: Tensor) -> Evaluation:
        """Give the model at x the same buffers everywhere, and score it in full precision."""
        learner, gate, iteration = self._learner, self._gate, state.progress.iteration
        # Before the buffers are shared, since a training pass may change them.
        loss = learner.gradient(x, iteration)[1]
        if learner.precision != x.dtype or state.pace.local_steps > 1:
            learner.calibrate(x, iteration, final=True)
        finite = self._pool_statistics()
        gate.broadcast(
            Fact.BUFFERS,
            gate.members[:1],
            lambda: self._replica.buffer_record().pack(),
            lambda data: self._replica.restore_buffers(Record.unpack(data)),
        )
        counter = TargetCounter(learner.spec, learner.model.labels)
        answers = Answers(learner.spec, learner.model.labels)
        held = tested = learner.evaluate(
            x, counter.passing(learner.final_test()), True, answers.add
        )
        if learner.samples.has_test:
            held = learner.evaluate(x, learner.samples.held_out(), final=True)
        result = self._pooled(state, loss if finite else None, held, tested, None)
        if result.broken:
            return result
        counts = gate.pool(Fact.SCORES, counter.counts, TargetCounts, TargetCounts.merged)
        site, guess = self._site(x, tested, answers), counts.guess(state.ledger.spec)
        return replace(result, guess=guess, findings=self._findings_at(x, site, answers), site=site)

    def as_at_start(self, state: State[Any], x: Tensor, final: Scores) -> Scores:
        """The `final` scores, or where the samples matter, x's on those of the first scores."""
        first, learner = (state.ledger.first_scores or {}).get("test_loss"), self._learner
        if first is None or final.get("test_loss", 0) < first - PLAINLY_LOWER * abs(first):
            return final
        tested = learner.evaluate(x, learner.samples.test(FIRST_TEST_SAMPLES))
        return self._pooled(state, final.get("train_loss"), (0, {}), tested, None).scores

    def own_scores(self, x: Tensor) -> Site:
        """What `final` finds at this peer. It makes no exchange."""
        learner = self._learner
        answers = Answers(learner.spec, learner.model.labels)
        return self._site(x, learner.evaluate(x, learner.final_test(), True, answers.add), answers)

    def _interval(self) -> int:
        stopping, (least, most) = self._replica.stopping, INTERVAL_BOUNDS
        usual = min(max(round(stopping.epoch), least), most)
        chosen = self._replica.training.evaluate_every
        return chosen or (FULL_BATCH_INTERVAL if stopping.full_batch else usual)

    def _site(self, x: Tensor, tested: Evaluated, answers: Answers) -> Site:
        spec, counts = self._learner.spec, answers.counts()
        card = counts.scorecard(names_of(spec)) if counts else None
        trained = self._on_training_samples(x) if answers.task and len(spec.samples) > 1 else None
        return Site(
            samples=answers.rows,
            held_out=not self._learner.samples.has_test,
            means={name: mean for name, mean in tested[1].items() if math.isfinite(mean)},
            card=card,
            standing=standing(card, trained),
        )

    def _on_training_samples(self, x: Tensor) -> Scorecard | None:
        learner, samples = self._learner, self._learner.samples
        answers = Answers(learner.spec, learner.model.labels)
        rows = min(CHECKED_SAMPLES, len(samples.examples) - samples.rows_held_out)
        steps = range(max(rows // samples.batch_size, 1))
        batches = itertools.chain.from_iterable(map(samples.training, steps))
        try:
            learner.evaluate(x, batches, True, answers.add)
        except InputError:
            # Private training passes over a row that fails, and so must this check.
            return None
        counts = answers.counts()
        return counts.scorecard() if counts else None

    def _findings_at(self, x: Tensor, site: Site, answers: Answers) -> Findings:
        """Logarithms round differently from device to device, so one member works them out."""
        learner, gate, grid = self._learner, self._gate, None
        if task_of(learner.spec) == "survival":
            grid = gate.pool(Fact.SCORES, answers.grid(), SurvivalGrid, SurvivalGrid.merged)
        equations = Equations.at(learner, x) if is_linear(learner) else None
        own = Evidence(
            sites={gate.me: to_tell(site, len(gate.members))},
            counts=answers.counts(grid),
            whole=answers.task is not None,
            information=equations.information() if equations else None,
        )
        work_out = partial(conclude, learner, gate.members, equations)
        return gate.conclude(Fact.SCORES, own, Evidence, Evidence.merged, work_out, Findings)

    def _pool_statistics(self) -> bool:
        """Make BatchNorm's statistics the network's. False if this peer's own had overflowed."""
        mean, variance = self._learner.running_statistics.read()
        wide = mean.cpu().double()
        # Variances do not average; first and second moments do.
        moments = self._learner.weight * torch.cat([wide, variance.cpu().double() + wide**2])
        finite = bool(moments.isfinite().all())
        piece = statistics_piece("moments", moments.nan_to_num_(0, 0, 0), self._gate.members[0])
        self._gate.mean(Fact.BUFFERS, [piece], {})
        wide, square = piece.result.view(2, len(mean))
        self._learner.running_statistics.write(wide.to(mean), (square - wide**2).to(mean))
        return finite

    def _pooled(
        self,
        state: State[Any],
        loss: float | None,
        held: Evaluated,
        tested: Evaluated,
        x: Tensor | None,
    ) -> Evaluation:
        """`x` is given if it may differ from the other members'."""
        # A held-out slice stands for all of its peer's samples.
        learner, samples = self._learner, state.ledger.spec.samples[self._gate.me]
        held_a_row = held[0] / max(learner.samples.rows_held_out, 1)
        sketched = [] if x is None else sketch(x, SKETCH_WIDTH).nan_to_num_().tolist()
        parts: Mapping[str, Evaluated] = {
            "train_": (
                samples * learner.labels_a_row,
                {"loss": math.nan if loss is None else loss},
            ),
            "held_out_": (samples * held_a_row, held[1]),
            "test_": tested,
            "x_": (1, {str(place): value for place, value in enumerate(sketched)}),
        }
        own = Metrics()
        for prefix, (count, means) in parts.items():
            # A batch in which no label counts must still leave the network a training loss.
            weight = count or NEGLIGIBLE
            own.means |= {prefix + n: (weight, m) for n, m in means.items() if math.isfinite(m)}
            if not math.isfinite(means.get("loss", 0)):
                own.broken = [self._gate.me]
        pooled = self._gate.pool(Fact.SCORES, own, Metrics, Metrics.merged)
        scores = {name: mean for name, (_, mean) in pooled.means.items()}
        gaps = [scores.pop(f"x_{place}", 0) - value for place, value in enumerate(sketched)]
        return Evaluation(
            scores, local(tested) | {"disagreement": math.hypot(*gaps)}, pooled.broken
        )


def local(tested: Evaluated) -> Scores:
    """Test scores under the names that they have at their own site."""
    return {f"local_test_{name}": mean for name, mean in tested[1].items() if math.isfinite(mean)}
