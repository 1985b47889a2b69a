"""Who can reach whom, as far as one peer has heard.

Each peer reports its own live links, and reports are passed on until every connected peer holds
the same ones. Their hash, with that of the list of peers, names the *view*. Reports and lists
only move forward, so a view never recurs.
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
        self._edition = 0
        self._live: tuple[int, Weights] | None = None
        self._store(pb.Report(peer=me, nonce=self._nonce))

    def announce(self, links: Iterable[str], shunned: Iterable[str], after: int = 0) -> pb.Report:
        """Replace this peer's own report."""
        sequence = max(after, self.reports[self._me].sequence) + 1
        report = pb.Report(
            peer=self._me, sequence=sequence, nonce=self._nonce, links=links, shunned=shunned
        )
        self._store(report)
        return report

    def relist(self, declared: Weights, edition: int) -> None:
        """Follow another list of peers, whose hash is `edition`."""
        self.view ^= self._edition ^ edition
        self._declared, self._edition = declared, edition
        for peer in self.reports.keys() - declared.rows.keys() - {self._me}:
            self.view ^= _fingerprint(self.reports.pop(peer))

    def merge(self, reports: Iterable[pb.Report]) -> list[pb.Report]:
        """Keep the reports that are news, and return what must be passed on."""
        reports, rows = list(reports), self._declared.rows
        for report in reports:
            declared = report.peer in rows and set(report.links) <= rows[report.peer].keys()
            # Once the list has changed, a report may be from before that.
            if report.sequence > _MAX_SEQUENCE or not (declared or self._edition):
                raise Misbehaviour("reported links that the topology does not have")
        news = []
        for report in (report for report in reports if report.peer in rows):
            held = self.reports.get(report.peer)
            if held and (report.sequence, report.nonce) <= (held.sequence, held.nonce):
                continue
            if report.peer == self._me:
                own = self.reports[self._me]
                news.append(self.announce(own.links, own.shunned, after=report.sequence))
            else:
                self._store(report)
                news.append(report)
        return news

    def links(self) -> Weights:
        """The part of the graph around this peer, over links that both ends report."""
        if not self._live or self._live[0] != self.view:
            rows = self._declared.rows
            claimed = {p: set(r.links) & set(rows.get(p, ())) for p, r in self.reports.items()}
            links = {
                peer: {other for other in others if peer in claimed.get(other, ())}
                for peer, others in claimed.items()
            }
            near = {peer: links[peer] for peer in distances(links, self._me)}
            self._live = self.view, self._declared.within(near)
        return self._live[1]

    def reachable(self) -> Weights:
        """W on the sites that this site can reach."""
        if not self._declared.relays:
            return self.links()
        rows = self.links().among_sites.rows
        shunned = {site: set(self.reports[site].shunned) for site in rows}
        links = {
            site: {other for other in row.keys() - shunned[site] if site not in shunned[other]}
            for site, row in rows.items()
        }
        near = {site: links[site] for site in distances(links, self._me)}
        return self._declared.among_sites.within(near)

    def _store(self, report: pb.Report) -> None:
        if held := self.reports.get(report.peer):
            self.view ^= _fingerprint(held)
        self.reports[report.peer] = report
        self.view ^= _fingerprint(report)


def _fingerprint(report: pb.Report) -> int:
    name = f"{report.peer} {report.sequence} {report.nonce}"
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=8).digest(), "big")
