"""Who can reach whom, as far as one peer has heard.

Each peer reports its own live links, and reports are passed on until every connected peer holds
the same ones. Their hash names the *view*. Reports only move forward, so a view never recurs.
"""

import hashlib
import secrets
from collections.abc import Iterable

from dasgd_node.topology.graphs import distances
from dasgd_node.topology.weights import Weights
from dasgd_node.transport import node_pb2 as pb
from dasgd_node.transport.wire import Misbehaviour

_MAX_SEQUENCE = 2**62


class Roster:
    """The newest report of every peer."""

    def __init__(self, me: str, declared: Weights) -> None:
        self.view = 0
        self.reports: dict[str, pb.Report] = {}
        self._me, self._declared = me, declared
        # Tells this process's reports from those of the same peer before a restart.
        self._nonce = secrets.randbits(64)
        self._store(pb.Report(peer=me, nonce=self._nonce))

    def announce(self, links: Iterable[str], after: int = 0) -> pb.Report:
        """Replace this peer's own report."""
        sequence = max(after, self.reports[self._me].sequence) + 1
        report = pb.Report(peer=self._me, sequence=sequence, nonce=self._nonce, links=links)
        self._store(report)
        return report

    def merge(self, reports: Iterable[pb.Report]) -> list[pb.Report]:
        """Keep the reports that are news, and return what must be passed on."""
        reports = list(reports)
        for report in reports:
            neighbours = self._declared.rows.get(report.peer)
            if (
                neighbours is None
                or report.sequence > _MAX_SEQUENCE
                or not all(link in neighbours for link in report.links)
            ):
                raise Misbehaviour("reported links that the topology does not have")
        news = []
        for report in reports:
            held = self.reports.get(report.peer)
            if held and (report.sequence, report.nonce) <= (held.sequence, held.nonce):
                continue
            if report.peer == self._me:
                news.append(self.announce(self.reports[self._me].links, after=report.sequence))
            else:
                self._store(report)
                news.append(report)
        return news

    def reachable(self) -> Weights:
        """W on the part of the graph around this peer, over links that both ends report."""
        claimed = {peer: set(report.links) for peer, report in self.reports.items()}
        links = {
            peer: [other for other in others if peer in claimed.get(other, ())]
            for peer, others in claimed.items()
        }
        return self._declared.within({peer: links[peer] for peer in distances(links, self._me)})

    def _store(self, report: pb.Report) -> None:
        if held := self.reports.get(report.peer):
            self.view ^= _fingerprint(held)
        self.reports[report.peer] = report
        self.view ^= _fingerprint(report)


def _fingerprint(report: pb.Report) -> int:
    name = f"{report.peer} {report.sequence} {report.nonce}"
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big")
