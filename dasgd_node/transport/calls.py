"""Questions to any peer that can be reached, outside the members' lockstep."""

import secrets
from collections.abc import Callable, Iterable

from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.mesh import Mesh

MOST_SECONDS = 60.0


class Calls:
    """Answers the calls that reach one peer with its status, and makes its own. Any thread may."""

    def __init__(
        self,
        mesh: Mesh,
        status: Callable[[], pb.StatusReply],
        told: Callable[["pb.Call.Kind"], None] = lambda kind: None,
    ) -> None:
        self._mesh, self._status, self._told = mesh, status, told
        # By the id of each question that is still open, the answers so far.
        self._open: dict[int, dict[str, pb.StatusReply]] = {}
        mesh.on_call = self._take

    def status(self) -> pb.StatusReply:
        """The node's own, with what the mesh knows of the others."""
        reply, mesh = pb.StatusReply(), self._mesh
        reply.CopyFrom(self._status())
        if membership := mesh.membership:
            reply.relays[:] = sorted(mesh.reach()[1].relays)
            reply.listed.extend(mesh.declared.rows)
            reply.list_number, reply.run = membership.current.peers.number, membership.run
        return reply

    def ask(
        self, peers: Iterable[str], kind: "pb.Call.Kind", seconds: float
    ) -> dict[str, pb.StatusReply]:
        """The answers of those that could be reached, and answered in time."""
        mesh, name = self._mesh, secrets.randbits(64)
        with mesh.changed:
            asked = set(peers) & mesh.reach()[1].rows.keys() - {mesh.me}
            answers = self._open[name] = {}
            try:
                for peer in sorted(asked):
                    mesh.route(self._call(kind, peer, name))

                def complete() -> bool:
                    return asked & mesh.reach()[1].rows.keys() <= answers.keys()

                mesh.changed.wait_for(complete, seconds)
            finally:
                del self._open[name]
        return {peer: answer for peer, answer in answers.items() if peer in asked}

    def _take(self, call: pb.Call) -> None:
        if call.kind != pb.Call.ANSWER:
            self._told(call.kind)
            answer = self._call(pb.Call.ANSWER, call.source, call.id)
            answer.answer.CopyFrom(self.status())
            return self._mesh.route(answer)
        with self._mesh.changed:
            if call.id in self._open and call.source in self._mesh.declared.rows:
                call.answer.peer = call.source
                self._open[call.id][call.source] = call.answer
                self._mesh.changed.notify_all()

    def _call(self, kind: "pb.Call.Kind", target: str, name: int) -> pb.Call:
        mesh = self._mesh
        return pb.Call(
            kind=kind, source=mesh.me, target=target, id=name, hops=len(mesh.declared.rows)
        )
