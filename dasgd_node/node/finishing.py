"""The end of a run: one model for everyone, scored before it is called a success."""

from functools import partial

import torch
from torch import Tensor

from dasgd_node.algorithm.mixing import PIECE, Mixer, is_sound
from dasgd_node.algorithm.recovery import has_blown_up
from dasgd_node.errors import DivergedError
from dasgd_node.node.record import Record
from dasgd_node.node.replica import Replica
from dasgd_node.node.reviewing import Marks, combine, mark_final, pool_statistics
from dasgd_node.topology.rounds import average
from dasgd_node.transport.group import Group


def finish(group: Group, replica: Replica) -> Marks:
    """Average the members' models, and return this peer's own marks for the result."""
    state, learner = replica.state, replica.learner
    mixer = Mixer(group, average(group.weights, torch.finfo(state.x.dtype).eps))
    x = state.shared["x"] = mixer.mix("x", state.x.clone())
    # Before the buffers are shared, since a training pass may change them.
    loss = learner.gradient(x, state.progress.iteration)[1]
    if learner.precision != x.dtype or state.progress.unshared:
        learner.calibrate(x, state.progress.iteration, final=True)
    finite = pool_statistics(mixer, learner)
    _take_first_members(group, replica)
    own = mark_final(replica, loss if finite else None)
    review = combine(group, own)
    scores, broken = review.scores, review.broken
    if broken:
        raise DivergedError(f"the final model's loss at {', '.join(broken)} is not finite")
    if has_blown_up(state.progress, scores):
        raise DivergedError(
            f"training diverged: the loss ended at {scores['train_loss']:.3g}, "
            f"against {state.progress.first_losses['train_loss']:.3g} at the start"
        )
    replica.ledger.scores, replica.ledger.finished = scores, True
    state.progress.reason = state.progress.reason or "budget"
    replica.commit(group.view)
    return own


def _take_first_members(group: Group, replica: Replica) -> None:
    """The averages still differ in their last digits. x goes in pieces, to spare memory."""
    for piece in replica.state.x.split(PIECE):
        group.spread(group.members[:1], partial(_bytes_of, piece), partial(_fill, piece))
    group.spread(
        group.members[:1],
        lambda: replica.buffer_record().pack(),
        lambda data: replica.restore_buffers(Record.unpack(data)),
    )


def _bytes_of(piece: Tensor) -> bytes:
    return piece.cpu().numpy().tobytes()


def _fill(piece: Tensor, data: bytes) -> None:
    if len(data) != piece.nbytes:
        raise ValueError("is of another model")
    if not is_sound(theirs := torch.frombuffer(bytearray(data), dtype=piece.dtype)):
        raise ValueError("holds values that are not finite")
    piece.copy_(theirs)
