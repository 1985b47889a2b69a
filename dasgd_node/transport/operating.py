"""The operator's calls, made to every node at once."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc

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
        self._peers, self._timeout = topology.peers, timeout
        self._identity = Identity.load(topology.resolve(topology.network.certs), OPERATOR)

    def status(self) -> dict[str, pb.StatusReply | str]:
        return self._ask_all("Status", pb.StatusReply.FromString)

    def stop(self) -> dict[str, pb.StopReply | str]:
        return self._ask_all("Stop", pb.StopReply.FromString)

    def _ask_all(self, method: str, parse: Callable[[bytes], Reply]) -> dict[str, Reply | str]:
        def ask(peer: Peer) -> Reply | str:
            address = peer.address if peer.listen else peer.bind
            if address is None:
                return "it has no address" if peer.listen else DIALS_ONLY
            with open_channel(self._identity, peer.id, address) as channel:
                call = channel.unary_unary(f"/{SERVICE}/{method}", response_deserializer=parse)
                try:
                    reply: Reply = call(b"", timeout=self._timeout)
                except grpc.RpcError as error:
                    return f"{address}: {explain(error)}"
                return reply

        with ThreadPoolExecutor(_CALLS_AT_ONCE) as pool:
            replies = pool.map(ask, self._peers)
            return {peer.id: reply for peer, reply in zip(self._peers, replies, strict=True)}
