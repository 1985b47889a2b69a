"""The transactions of one view: one to open it, one an iteration, and one to finish the run.

Each takes a state and returns the next, with every shared decision inside it. If a link breaks,
it is dropped whole, so two members are at the same state or one is plainly ahead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import FiniteFloat

from dasgd_node.collectives.trees import decide
from dasgd_node.collectives.votes import Ballot, Vote
from dasgd_node.errors import DivergedError
from dasgd_node.node.evaluation import Evaluator
from dasgd_node.node.journal import Event
from dasgd_node.node.pacing import Pacer, Timed
from dasgd_node.node.private_evaluation import PrivateEvaluator
from dasgd_node.node.replica import Replica
from dasgd_node.node.state import Scores
from dasgd_node.node.state import State as StateOf
from dasgd_node.node.verdict import Verdict, judge
from dasgd_node.objective.features import last_layer_input
from dasgd_node.optim.method import Iterate, Iteration
from dasgd_node.optim.pace import Pace
from dasgd_node.optim.pretrained import LEAST_STEPSIZE
from dasgd_node.optim.stopping import Halt
from dasgd_node.optim.vectors import is_sound
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.privacy.private_gate import PrivateGate
from dasgd_node.topology.rounds import Plan, gossip_plan
from dasgd_node.transport.group import Group

State = StateOf[Any]
# The samples, over all nodes, from which one iteration gives usable BatchNorm statistics.
TRUSTED_BATCH = 256


@dataclass(frozen=True)
class Hooks:
    """How training reaches the rest of the node. The last three are called after a commit."""

    # CHECKPOINT and HURRY, as this node wants them.
    wishes: Callable[[], int]
    count_gradient: Callable[[float], None]
    checkpoint: Callable[[Group], None]
    report: Callable[[dict[str, Any]], None]
    event: Callable[[int, Event, str], None]


class Trainer:
    """Lasts until the run is finished or the view changes."""

    def __init__(self, group: Group, gate: Gate, replica: Replica, hooks: Hooks) -> None:
        self._group, self._gate, self._replica, self._hooks = group, gate, replica, hooks
        self._method, self._stopping = replica.method, replica.stopping
        self._learner, self._ballot = replica.learner, Ballot(group)
        self._evaluator, self._budget = Evaluator(replica, gate), None
        if isinstance(gate, PrivateGate) and (allocation := replica.state.ledger.spec.allocation):
            self._evaluator, self._budget = PrivateEvaluator(replica, gate), gate.budget
            gate.budget.admit(allocation)
        self._pacer = Pacer(group, gate, replica, partial(self._tell, "paced"))
        # What the transaction in progress leaves to be told and done, once it has counted.
        self._news: list[tuple[Event, str]] = []
        self._afterwards: list[Callable[[], None]] = []
        self._plan = Plan(())
        if not (settings := self._method.settings).spec.sums:
            self._plan = decide(group, "plan", lambda: gossip_plan(group.weights, settings), Plan)
        if self._method.weighs_samples:
            samples = replica.state.ledger.spec.samples
            present = sum(samples[member] for member in group.members)
            self._learner.weight = len(group.members) * samples[group.me] / present

    def train(self, begun: bool, timed: Timed) -> None:
        """Iterate until all have stopped or the budget is spent. `begun` must hold for all."""
        self._commit(partial(self._open, begun, timed))
        while not self._stopping.has_ended(self._replica.state.progress):
            self._commit(self._iterate)

    def finish(self) -> None:
        self._commit(self._finish)

    def _commit(self, change: Callable[[State], State]) -> None:
        self._news, self._afterwards = [], []
        self._replica.commit(self._group.view, change)
        for event, message in self._news:
            self._hooks.event(self._replica.state.progress.iteration, event, message)
        for action in self._afterwards:
            action()

    def _open(self, begun: bool, timed: Timed, state: State) -> State:
        members, t = tuple(self._group.members), state.progress.iteration
        is_first = not state.ledger.members
        if state.ledger.members != members:
            took_part = state.ledger.took_part(t)
            ledger = replace(state.ledger, members=members, since=t, took_part_before=took_part)
            state = self._reopened(replace(state, ledger=ledger))
        if budget := self._budget:
            # Void steps are spent too, and none may follow the scores.
            over = state.progress.over or budget.has_scored
            state = replace(
                state, progress=replace(state.progress, iteration=max(t, budget.steps), over=over)
            )
        state = _at_pace(replace(state, begun=begun), self._pacer.at_start(state, timed))
        if state.begun:
            return state
        state, loss = self._begun(state)
        if is_first:
            state, scores = self._evaluated(state, loss)
            self._report(state, loss, scores)
            first = state.ledger.scores or None
            state = replace(state, ledger=replace(state.ledger, first_scores=first))
        return state

    def _iterate(self, state: State) -> State:
        self._group.check()
        wishes = Vote.STEPPING * (state.halt.at is None) | Vote.TROUBLE * state.troubled
        self._ballot.cast(wishes | self._hooks.wishes())
        state, it = self._stepped(state)
        scores: Scores = {}
        if self._evaluator.is_due(state):
            state, scores = self._evaluated(state, it.loss)
        self._report(state, it.loss, scores)
        state = _at_pace(state, self._pacer.after_iteration(state, it.losses))
        if not state.begun:
            state = self._begun(state)[0]
        if (votes := self._ballot.tally()) is None:
            return state
        if Vote.TROUBLE in votes and (troubled := self._troubled_members(state)):
            state = self._backed_off(state, f"the gradient at {troubled} was not finite")
        elif Vote.STEPPING not in votes:
            return replace(state, progress=replace(state.progress, over=True))
        if Vote.HURRY in votes:
            state = replace(state, progress=self._stopping.hurried(state.progress))
        if Vote.CHECKPOINT in votes:
            self._afterwards.append(partial(self._hooks.checkpoint, self._group))
        return state

    def _finish(self, state: State) -> State:
        """One model for everyone, scored before it is called a success."""
        # A synchronous method has taken no step on such a gradient, and its scores decide.
        if not self._method.synchronous and (troubled := self._troubled_members(state)):
            raise DivergedError(f"the last gradient at {troubled} was not finite")
        x = self._method.final(state.iterate, self._iteration(state))
        result = self._evaluator.final(state, x)
        if result.broken:
            raise DivergedError(
                f"the final model's loss at {', '.join(result.broken)} is not finite"
            )
        if state.recovery.has_blown_up(result.scores):
            raise DivergedError(
                f"training diverged: the loss ended at {result.scores['train_loss']:.3g}, "
                f"against {state.recovery.first_losses['train_loss']:.3g} at the start"
            )
        start, end = state.ledger.first_scores, self._evaluator.as_at_start(state, x, result.scores)
        verdict = judge(result.scores, result.guess, start or {}, end, result.findings)
        # Logarithms round differently from device to device, so the first member's stands.
        verdict = self._gate.share(Fact.STATE, verdict, Verdict | None)[self._group.members[0]]
        ledger = replace(state.ledger, scores=result.scores, findings=result.findings)
        return replace(
            state,
            ledger=replace(ledger, verdict=verdict, finished=True),
            recovery=replace(state.recovery, anchor=None),
            iterate=Iterate(x, x, state.iterate.stepsize, None),
            site=result.site,
        )

    def _iteration(self, state: State, adapts: bool = True) -> Iteration:
        if not self._stopping.watches_held_out(state.progress):
            self._learner.samples.release()
        number, objective = state.progress.iteration, self._pacer.timed_gradient
        watch = partial(last_layer_input, self._learner.model.module)
        return Iteration(number, objective, self._gate, self._plan, state.pace, adapts, watch)

    def _begun(self, state: State) -> tuple[State, float | None]:
        """Line 1, and its loss."""
        iterate = self._method.begin(state.iterate, it := self._iteration(state))
        troubled = state.troubled or it.troubled
        return replace(state, iterate=iterate, begun=True, troubled=troubled), it.loss

    def _stepped(self, state: State) -> tuple[State, Iteration]:
        """One step of the method. While the run settles, the stepsize is the schedule's."""
        old, adapts = state.iterate, state.halt.at is None and state.progress.settle_from is None
        it = self._iteration(state, adapts)
        with self._pacer.lap():
            new = self._method.step(replace(old, stepsize=state.stepsize), it)
            self._absorb_statistics(state, it)
        self._hooks.count_gradient(sum(self._pacer.gradients))
        # A step that overflows is left out. A synchronous method's gradient has vouched for x.
        sound = (self._method.synchronous and not it.troubled) or is_sound(new.x)
        stepsize = state.recovery.capped(new.stepsize) if adapts else old.stepsize
        stepped = replace(
            state,
            iterate=replace(new, x=new.x if sound else old.x, stepsize=stepsize),
            progress=self._stopping.advanced(state.progress),
            troubled=state.troubled or it.troubled or not sound,
        )
        return replace(stepped, halt=self._halt(state, stepped)), it

    def _absorb_statistics(self, state: State, it: Iteration) -> None:
        if len(it.pooled) != len(it.statistics):
            return
        if state.pace.local_steps > 1:
            self._learner.norms.absorb(it.pooled, 1.0, rare=True)
            return
        # Old statistics mislead while the model moves fast, and steady it once it has slowed.
        speed = state.stepsize / (state.iterate.stepsize or 1)
        batch = (state.ledger.spec.batch_size or TRUSTED_BATCH) * len(self._group.members)
        self._learner.norms.absorb(it.pooled, math.sqrt(speed) * min(1.0, batch / TRUSTED_BATCH))

    def _halt(self, before: State, after: State) -> Halt:
        """This peer's own stopping rule."""
        stopping, halt, iterate = self._stopping, after.halt, after.iterate
        if stopping.settles and stopping.full_batch:
            y1, gradient = self._method.gradient_norms(iterate)
            t, width = after.progress.iteration, iterate.x.element_size()
            halt = stopping.after_gradient(halt, t, y1, gradient, width)
        taken, coming = before.stepsize, after.stepsize
        if after.pace.local_steps > 1:
            # The peers' own stepsizes differ between exchanges, and they must stop together.
            usual = self._method.settings.initial_stepsize
            taken, coming = usual * before.progress.share, usual * after.progress.share
        return stopping.after_stepsize(halt, after.progress, taken, coming)

    def _reopened(self, state: State) -> State:
        """Take steps again, since the members and so the optimum have changed."""
        halt = replace(state.halt, smallest=None, smallest_at=state.progress.iteration)
        iterate, settings = state.iterate, self._method.settings
        if halt.at is not None and state.progress.settle_from is None:
            halt = replace(halt, at=None, reason=None)
            if iterate.stepsize < settings.tau:
                first = state.recovery.capped(self._method.first_stepsize(iterate.memory))
                iterate = replace(iterate, stepsize=max(iterate.stepsize, first))
        return replace(
            state, halt=halt, iterate=iterate, progress=replace(state.progress, over=False)
        )

    def _evaluated(self, state: State, loss: float | None) -> tuple[State, Scores]:
        """The state after the decisions that rest on scores, and the scores to report."""
        result, progress = self._evaluator.interim(state, loss), state.progress
        scores, told = result.scores, result.scores | result.own
        state = replace(state, ledger=replace(state.ledger, scores=scores))
        if broken := ", ".join(result.broken):
            return self._backed_off(state, f"the loss at {broken} was not finite"), told
        if not scores:
            return state, told
        if self._method.backs_off and state.recovery.has_blown_up(scores):
            return self._backed_off(state, f"the loss rose to {scores['train_loss']:.3g}"), told
        x = self._method.common_point(state.iterate)
        recovery = state.recovery.after_scores(scores, x, progress.iteration)
        # With too few samples to hold any out, the training loss stands in.
        if "held_out_loss" in scores or self._stopping.watches_held_out(progress):
            watched = scores.get("held_out_loss", scores["train_loss"])
            first = recovery.first_losses["train_loss"]
            progress = self._stopping.after_evaluation(progress, watched, first)
        return replace(state, recovery=recovery, progress=progress), told

    def _backed_off(self, state: State, cause: str) -> State:
        """Return to the last good point, under a lower ceiling."""
        progress, initial = state.progress, self._method.first_stepsize(state.iterate.memory)
        can_step, settling = (
            self._stopping.has_steps_left(progress),
            progress.settle_from is not None,
        )
        failed, stepsize = state.recovery, max(state.iterate.stepsize, initial)
        if self._method.is_careful(state.iterate.memory):
            # A quarter of the ceiling may be far above the stepsize that failed. During local
            # steps each member has its own.
            stepsize = self._gate.pool(Fact.SCORES, state.iterate.stepsize, FiniteFloat, max)
            failed = replace(failed, ceiling=failed.capped(max(stepsize, LEAST_STEPSIZE)))
        recovery = failed.backed_off(stepsize, can_step)
        if recovery is None or recovery.anchor is None or recovery.ceiling is None:
            raise DivergedError(
                f"training diverged at iteration {progress.iteration}: {cause}. "
                "Check the model and the loss for a division by zero, and the inputs' scale"
            )
        x, ceiling = recovery.anchor, recovery.ceiling
        remedy = f"back to the last good point, with stepsizes of at most {ceiling:.2g}"
        self._tell("backed_off", f"{cause}; {remedy}")
        self._learner.norms.forget()
        memory = self._method.restarted(state.iterate.memory, x)
        state = replace(
            state,
            progress=replace(progress, best_at=progress.iteration),
            recovery=recovery,
            iterate=Iterate(x, x, ceiling if settling else min(ceiling, initial), memory),
            halt=Halt(smallest_at=progress.iteration) if can_step and not settling else state.halt,
            troubled=False,
        )
        # Votes that were cast before this say nothing of the state after it.
        self._ballot = Ballot(self._group)
        return self._begun(state)[0]

    def _troubled_members(self, state: State) -> str:
        answers = self._gate.share(Fact.SCORES, state.troubled, bool)
        return ", ".join(peer for peer, troubled in answers.items() if troubled)

    def _tell(self, event: Event, message: str) -> None:
        self._news.append((event, message))

    def _report(self, state: State, loss: float | None, scores: Scores) -> None:
        row = {
            "iteration": state.progress.iteration,
            "epoch": round(state.progress.iteration / self._stopping.epoch, 4),
            "stepsize": state.stepsize,
            "loss": loss,
            "members": len(self._group.members),
            **({"epsilon": self._budget.spent_at_most()} if self._budget else {}),
        }
        self._afterwards.append(partial(self._hooks.report, row | scores))


def _at_pace(state: State, pace: Pace) -> State:
    """A method begins again when local steps start or end."""
    switches = (pace.local_steps > 1) != (state.pace.local_steps > 1)
    return replace(state, pace=pace, begun=state.begun and not switches)
