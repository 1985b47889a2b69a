"""The operator's calls, made to every node at once."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc
from google.protobuf.message import Message

from dasgd_node.topology.peers import Peer
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.channels import SERVICE, explain, open_channel
from dasgd_node.transport.tls import OPERATOR, Identity

Reply = TypeVar("Reply")
DIALS_ONLY = "it only dials out"
_CALLS_AT_ONCE = 64


class Operator:
    """Each method gives, by peer, the node's reply or why there is none."""

    def __init__(self, topology: Topology, timeout: float) -> None:
        self._topology, self._timeout = topology, timeout
        self.identity = Identity.load(topology.resolve(topology.network.certs), OPERATOR)

    def status(self, with_list: bool = False) -> dict[str, pb.StatusReply | str]:
        """Peers that cannot be dialled, or that the file lacks, are asked through one that can."""
        request, parse = pb.StatusRequest(list=with_list), pb.StatusReply.FromString
        replies = self._ask_all(self._topology.peers, "Status", request, parse)
        answered = {peer: r for peer, r in replies.items() if not isinstance(r, str)}
        asked = set(answered)
        for peer, reply in answered.items():
            if others := [p for p in (*reply.members, *reply.relays) if p not in asked]:
                asked.update(others)
                request = pb.StatusRequest(others=others, seconds=self._timeout)
                told = self._ask(self._topology.peer(peer), "Status", request, parse, patience=2)
                for other in () if isinstance(told, str) else told.others:
                    if other.peer in others:
                        other.through, replies[other.peer] = peer, other
        return replies

    def stop(self) -> dict[str, pb.StopReply | str]:
        peers = self._topology.peers
        return self._ask_all(peers, "Stop", pb.StopRequest(), pb.StopReply.FromString)

    def apply(self, signed: bytes, to: Iterable[str]) -> dict[str, pb.ApplyReply | str]:
        peers, request = list(map(self._topology.peer, to)), pb.ApplyRequest(list=signed)
        return self._ask_all(peers, "Apply", request, pb.ApplyReply.FromString)

    def _ask_all(
        self, peers: list[Peer], method: str, request: Message, parse: Callable[[bytes], Reply]
    ) -> dict[str, Reply | str]:
        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            replies = pool.map(lambda peer: self._ask(peer, method, request, parse), peers)
            return {peer.id: reply for peer, reply in zip(peers, replies, strict=True)}

    def _ask(
        self,
        peer: Peer,
        method: str,
        request: Message,
        parse: Callable[[bytes], Reply],
        patience: int = 1,
    ) -> Reply | str:
        address = peer.address if peer.listen else peer.bind
        if address is None:
            return "it has no address" if peer.listen else DIALS_ONLY
        with open_channel(self.identity, peer.id, address) as channel:
            call = channel.unary_unary(f"/{SERVICE}/{method}", response_deserializer=parse)
            try:
                reply: Reply = call(request.SerializeToString(), timeout=patience * self._timeout)
            except grpc.RpcError as error:
                return f"{address}: {explain(error)}"
            return reply
