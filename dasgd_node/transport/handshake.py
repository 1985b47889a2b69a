"""What two neighbours must have in common before they exchange anything."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.mesh import Mesh

log = logging.getLogger("dasgd")

PROTOCOL = 3


@dataclass
class Handshake:
    """One peer's side. `run` is set once the peer belongs to a run."""

    me: str
    settings: Mapping[str, str]
    shapes: Mapping[str, str]
    run: str = ""
    # The latest mismatch with each neighbour that has not since agreed.
    mismatches: dict[str, str] = field(default_factory=dict)

    def hello(self) -> bytes:
        hello = pb.Hello(
            protocol=PROTOCOL,
            peer=self.me,
            settings=self.settings,
            shapes=self.shapes,
            run=self.run,
        )
        return pb.Frame(hello=hello).SerializeToString()

    def mismatch(self, theirs: pb.Hello) -> str | None:
        """What differs, in words that read the same at both ends."""
        peer = theirs.peer
        if theirs.protocol != PROTOCOL:
            return f"the protocol differs: {PROTOCOL} at {self.me}, {theirs.protocol} at {peer}"
        found = differences(self.me, self.settings, peer, theirs.settings)
        if not found and self.shapes and theirs.shapes:
            found = differences(self.me, self.shapes, peer, theirs.shapes, "the model shape of ")
        if not found and self.run and theirs.run and self.run != theirs.run:
            found = f"{self.me} and {peer} belong to different runs; stop the stale one"
        return found

    def note(self, mesh: Mesh, peer: str, mismatch: str) -> None:
        """Record a mismatch, and log it once however often the peer tries again."""
        if self.mismatches.get(peer) != mismatch:
            log.warning("refused %s: %s", peer, mismatch, extra={"peer": self.me})
        self.mismatches[peer] = mismatch
        mesh.note_trouble(peer, mismatch)


def differences(
    a: str, at_a: Mapping[str, str], b: str, at_b: Mapping[str, str], prefix: str = ""
) -> str | None:
    """The first few keys on which `a` and `b` differ, with both values."""
    keys = [key for key in sorted({*at_a, *at_b}) if at_a.get(key) != at_b.get(key)]
    told = [
        f"{prefix}{key:.80} differs: {at_a.get(key, 'absent'):.80} at {a}, "
        f"{at_b.get(key, 'absent'):.80} at {b}"
        for key in keys[:3]
    ]
    return "; ".join(told) or None
