"""Iterations within one view, and the decisions that all members take together."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from dasgd_node.algorithm import local_steps, recovery
from dasgd_node.algorithm.method import Step
from dasgd_node.algorithm.mixing import Mixer
from dasgd_node.algorithm.settling import current_stepsize
from dasgd_node.errors import DivergedError
from dasgd_node.node.journal import Event
from dasgd_node.node.pacing import Pacer, Timed
from dasgd_node.node.record import Scores
from dasgd_node.node.replica import Replica
from dasgd_node.node.reviewing import combine, mark_interim
from dasgd_node.topology.rounds import training_plan
from dasgd_node.transport.group import Group

# The bits of a ballot, as the wire schema lists them.
STEPPING, CHECKPOINT, HURRY, TROUBLE = 1, 2, 4, 8
# The samples, over all nodes, from which one iteration gives usable BatchNorm statistics.
TRUSTED_BATCH = 256


@dataclass(frozen=True)
class Hooks:
    """How training reaches the rest of the node."""

    # CHECKPOINT and HURRY, as this node wants them.
    wishes: Callable[[], int]
    checkpoint: Callable[[Group], None]
    report: Callable[[dict[str, Any]], None]
    event: Callable[[int, Event, str], None]


class Training:
    """Lasts until the run is over or the view changes."""

    def __init__(self, group: Group, replica: Replica, hooks: Hooks, executor: Executor | None):
        self._group, self._replica, self._hooks = group, replica, hooks
        self._state, self._learner = replica.state, replica.learner
        settings, samples = replica.method.settings, replica.ledger.terms.samples
        plan = training_plan(group.weights, settings)
        self._mixer = Mixer(group, plan, executor)
        self._pacer = Pacer(group, replica, plan, lambda news: self._tell("paced", news))
        batch = replica.ledger.terms.batch_size or TRUSTED_BATCH
        self._batch_trust = min(1.0, batch * len(group.members) / TRUSTED_BATCH)
        if replica.method.pools:
            present = sum(samples[member] for member in group.members)
            self._learner.weight = len(group.members) * samples[group.me] / present

    def run(self, tracking: bool, timed: Timed) -> None:
        """Iterate until all members have stopped, or the budget is spent."""
        group, replica, progress = self._group, self._replica, self._state.progress
        self._pacer.start(timed)
        self._mixer.bits = replica.pace.bits
        if not tracking:
            self._restart_trackers()
        self._take_pace()
        while not replica.stopping.spent(progress):
            stepping = progress.stopped_at is None
            group.vote(STEPPING * stepping | TROUBLE * progress.troubled | self._hooks.wishes())
            self._iterate()
            if self._pacer.is_due():
                self._pacer.choose()
            self._take_pace()
            if (votes := group.tally()) is None:
                continue
            if votes & TROUBLE and (troubled := self._troubled_members()):
                self._back_off(f"the gradient at {', '.join(troubled)} was not finite")
            elif not votes & STEPPING:
                break
            if votes & HURRY:
                replica.stopping.hurry(progress)
            if votes & CHECKPOINT:
                self._hooks.checkpoint(group)
        # `auto` has taken no step on such a gradient, and its final scores decide.
        if not replica.method.adaptive and (troubled := self._troubled_members()):
            raise DivergedError(f"the last gradient at {', '.join(troubled)} was not finite")

    def _restart_trackers(self) -> None:
        replica, ledger, progress = self._replica, self._replica.ledger, self._state.progress
        loss = self._begin()
        if ledger.members != self._group.members:
            replica.stopping.reopen(progress, replica.method.settings.initial_stepsize)
            ledger.took_part_before = ledger.took_part(progress.iteration)
            ledger.members, ledger.since = self._group.members, progress.iteration
        if not progress.first_losses:
            self._report(loss, self._review(loss))

    def _begin(self) -> float | None:
        replica = self._replica
        self._release_held_out()
        loss = replica.method.begin(self._state, self._learner, self._mixer)
        replica.own.tracking = True
        replica.commit(self._group.view)
        return loss

    def _iterate(self) -> None:
        replica, state = self._replica, self._state
        self._release_held_out()
        stepsize = current_stepsize(state.progress)
        step = self._step()
        replica.stopping.after_iteration(state, step.gradient, stepsize)
        replica.commit(self._group.view)
        scores: Scores = {}
        try:
            if replica.review_is_due():
                scores = self._review(step.loss)
        finally:
            self._report(step.loss, scores)

    def _step(self) -> Step:
        method, state, steps = self._replica.method, self._state, self._replica.pace.local_steps
        began, spent = time.monotonic() - self._group.seconds_waited, self._learner.seconds
        if steps == 1:
            step = method.iterate(state, self._learner, self._mixer)
            # Old statistics mislead while the model moves fast, and steady it once it has slowed.
            speed = current_stepsize(state.progress) / (state.progress.stepsize or 1)
            self._learner.norms.absorb(step.statistics, math.sqrt(speed) * self._batch_trust)
        else:
            if local_steps.exchange_is_due(state.progress, steps):
                statistics, losses = local_steps.exchange(state, self._learner, self._mixer)
                self._learner.norms.absorb(statistics, 1.0, rare=True)
                self._replica.commit(self._group.view)
                self._pacer.after_local_steps(losses)
            step = local_steps.iterate(method, state, self._learner, self._mixer)
        gradients = self._learner.seconds - spent
        self._replica.own.gradient_seconds += gradients
        rest = time.monotonic() - self._group.seconds_waited - began - gradients
        self._pacer.note(self._learner.last_seconds, max(rest, 0))
        return step

    def _take_pace(self) -> None:
        pace, progress = self._replica.pace, self._state.progress
        self._mixer.bits = pace.bits
        if (progress.unshared or progress.last_unshared) and pace.local_steps == 1:
            self._begin()

    def _release_held_out(self) -> None:
        if not self._replica.stopping.watches_held_out(self._state.progress):
            self._learner.samples.release()

    def _review(self, loss: float | None) -> Scores:
        replica, progress = self._replica, self._state.progress
        review = combine(self._group, mark_interim(replica, loss, self._mixer))
        scores, broken = review.scores, review.broken
        if broken:
            self._back_off(f"the loss at {', '.join(broken)} was not finite")
        elif replica.method.adaptive and recovery.has_blown_up(progress, scores):
            self._back_off(f"the loss rose to {scores['train_loss']:.3g}")
        else:
            recovery.mark_good(self._state, scores)
            if "held_out_loss" in scores:
                replica.stopping.after_review(progress, scores["held_out_loss"])
            elif replica.stopping.watches_held_out(progress):
                # Too few samples to hold any out.
                replica.stopping.after_review(progress, scores["train_loss"])
        replica.ledger.scores = scores
        replica.commit(self._group.view)
        return scores | review.own

    def _troubled_members(self) -> list[str]:
        answers = self._group.gather(self._state.progress.troubled, bool)
        return [peer for peer, troubled in answers.items() if troubled]

    def _back_off(self, cause: str) -> None:
        replica, progress = self._replica, self._state.progress
        can_step = replica.stopping.has_steps_left(progress)
        if not (progress.first_losses and recovery.back_off(self._state, replica.method, can_step)):
            raise DivergedError(
                f"training diverged at iteration {progress.iteration}: {cause}. "
                "Check the model and the loss for a division by zero, and the inputs' scale"
            )
        remedy = f"back to the last good point, with stepsizes of at most {progress.ceiling:.2g}"
        self._tell("backed_off", f"{cause}; {remedy}")
        self._learner.norms.forget()
        replica.own.tracking = False
        replica.commit(self._group.view)
        self._begin()

    def _tell(self, event: Event, message: str) -> None:
        self._hooks.event(self._state.progress.iteration, event, message)

    def _report(self, loss: float | None, scores: Scores) -> None:
        progress = self._state.progress
        self._hooks.report(
            {
                "iteration": progress.iteration,
                "epoch": round(progress.iteration / self._replica.stopping.epoch, 4),
                "stepsize": current_stepsize(progress),
                "loss": loss,
                "members": len(self._group.members),
                **scores,
            }
        )
