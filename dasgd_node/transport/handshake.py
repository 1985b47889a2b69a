"""What two neighbours must have in common before they exchange anything."""

import json
import logging
import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from dasgd_node.topology.agreement import differences
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.membership import Membership, Outdated
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

PROTOCOL = 4
# A peer that keeps trying is logged again after this long.
REPEAT_SECONDS = 600.0


@dataclass
class Handshake:
    """One process's side."""

    me: str
    membership: Membership
    shapes: Mapping[str, str] = field(default_factory=dict)
    # The latest mismatch with each neighbour that has not since agreed.
    mismatches: dict[str, str] = field(default_factory=dict)
    _instance: int = field(default_factory=lambda: secrets.randbits(64))
    _born: float = field(default_factory=time.monotonic)
    # By peer, the refusal that was last logged, and when.
    _logged: dict[str, tuple[str, float]] = field(default_factory=dict)

    def hello(
        self,
        challenge: bytes = b"",
        answering: pb.Hello | None = None,
        refusal: pb.Refusal | None = None,
        bare: bool = False,
    ) -> bytes:
        """A `bare` one is for a caller that is not on the list, and tells it nothing else."""
        membership = self.membership
        hello = pb.Hello(
            protocol=PROTOCOL,
            peer=self.me,
            settings=membership.settings,
            shapes=self.shapes,
            run=membership.run,
            list=membership.current.raw,
            layout=membership.of_the_file,
            instance=self._instance,
            age=time.monotonic() - self._born,
            challenge=challenge,
            refusal=refusal,
        )
        if bare:
            hello = pb.Hello(protocol=PROTOCOL, peer=self.me, refusal=refusal)
        if answering and (identity := membership.identity):
            hello.certificate = identity.certificate
            hello.signature = identity.sign(
                _statement(answering.peer, self.me, answering.challenge)
            )
        return pb.Frame(hello=hello).SerializeToString()

    def key_in(self, answer: pb.Hello, peer: str, challenge: bytes) -> str:
        """The key with which `peer` answered. Raises ValueError, also for a revoked one."""
        assert self.membership.identity is not None
        statement = _statement(self.me, peer, challenge)
        return self.membership.identity.verify(
            peer, answer.certificate, statement, answer.signature
        )

    def compare(self, mesh: Mesh, theirs: pb.Hello) -> str | None:
        """Take the other end's list if it is newer, and say what still differs."""
        try:
            if theirs.list and theirs.protocol == PROTOCOL:
                mesh.take_list(theirs.list)
        except Outdated:
            pass
        except ValueError as error:
            return self.mismatch(theirs) or f"the list of peers at {theirs.peer} {error}"
        return self.mismatch(theirs)

    def mismatch(self, theirs: pb.Hello) -> str | None:
        """What differs, in words that read the same at both ends."""
        peer, own = theirs.peer, self.membership
        if theirs.protocol != PROTOCOL:
            return f"the protocol differs: {PROTOCOL} at {self.me}, {theirs.protocol} at {peer}"
        found = differences(self.me, own.settings, peer, theirs.settings)
        if not (found or own.current.raw or theirs.list):
            found = differences(self.me, own.of_the_file, peer, theirs.layout)
        if not found and self.shapes and theirs.shapes:
            found = differences(self.me, self.shapes, peer, theirs.shapes, "the model shape of ")
        if not found and own.run and theirs.run and own.run != theirs.run:
            found = f"{self.me} and {peer} belong to different runs; stop the stale one"
        return found

    def agreed(self, peer: str) -> None:
        self.mismatches.pop(peer, None)
        self._logged.pop(peer, None)

    def note(self, mesh: Mesh, peer: str, refusal: pb.Refusal, by_peer: bool = False) -> None:
        """Record a refusal, and log it only now and then, however often the caller tries."""
        reason, now = f"{refusal.reason:.600}", time.monotonic()
        last, when = self._logged.get(peer, ("", now))
        if last != reason or now > when + REPEAT_SECONDS:
            message = "refused by %s: %s" if by_peer else "refused %s: %s"
            log.warning(message, peer, reason, extra={"peer": self.me})
            self._logged[peer] = reason, now
        if refusal.kind == pb.Refusal.MISMATCH:
            self.mismatches[peer] = reason
        if peer in mesh.neighbours and not mesh.barred(peer):
            mesh.note_trouble(peer, reason)


def _statement(caller: str, answerer: str, challenge: bytes) -> bytes:
    return json.dumps(["dasgd answer", caller, answerer, challenge.hex()]).encode()
