"""The mixing matrix W, held to the paper's Assumption 2."""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dasgd_node.topology.graphs import distances

TOLERANCE = 1e-9


@dataclass(frozen=True)
class Tree:
    """A spanning tree. Its root has no parent."""

    parents: dict[str, str]
    children: dict[str, list[str]]


@dataclass(frozen=True)
class Weights:
    """w_ij for each peer i and neighbour j, in the peers' order. w_ii is what remains.

    `relays` hold no data, and only pass on what the others, the sites, send one another.
    """

    rows: Mapping[str, Mapping[str, float]]
    relays: frozenset[str] = frozenset()

    @classmethod
    def of(cls, peers: Sequence[str], edges: Mapping[tuple[str, str], float]) -> "Weights":
        rows: dict[str, dict[str, float]] = {peer: {} for peer in peers}
        for (a, b), weight in edges.items():
            rows[a][b] = rows[b][a] = weight
        return cls(rows)

    @classmethod
    def metropolis(
        cls, peers: Sequence[str], edges: Collection[tuple[str, str]], relays: Iterable[str] = ()
    ) -> "Weights":
        degree = Counter(end for edge in edges for end in edge)
        weights = {(a, b): 1 / (1 + max(degree[a], degree[b])) for a, b in edges}
        return cls(cls.of(peers, weights).rows, frozenset(relays))

    @cached_property
    def among_sites(self) -> "Weights":
        """W without the relays. Sites that have only relays between them are neighbours."""
        if not self.relays:
            return self
        sites = [peer for peer in self.rows if peer not in self.relays]
        pairs = [(a, b) for a in sites for b in self._relayed(a) if a < b and b not in self.relays]
        return Weights.metropolis(sites, pairs)

    def next_hop(self, peer: str, source: str, target: str) -> str | None:
        """Where `peer` sends a parcel between two neighbours of `among_sites`."""
        hops = self._relayed(target)
        ways = [way for way in self.rows[peer] if way == target or way in self.relays]
        nearer = sorted(way for way in ways if hops.get(way, math.inf) < hops.get(peer, 0))
        # Breaking ties differently for each pair spreads the parcels over the relays.
        return nearer[zlib.crc32(f"{source} {target}".encode()) % len(nearer)] if nearer else None

    def _relayed(self, site: str) -> dict[str, int]:
        """Hops from `site`, on paths that pass no other site."""
        if site not in self._relayed_hops:
            onward = {
                p: row if p == site or p in self.relays else () for p, row in self.rows.items()
            }
            self._relayed_hops[site] = distances(onward, site) if site in self.rows else {}
        return self._relayed_hops[site]

    @cached_property
    def _relayed_hops(self) -> dict[str, dict[str, int]]:
        return {}

    def within(self, links: Mapping[str, Iterable[str]]) -> "Weights":
        """W on the links that are up. A lost edge's weight returns to the diagonal."""
        rows = {
            peer: {other: w for other, w in row.items() if other in links[peer]}
            for peer, row in self.rows.items()
            if peer in links
        }
        # What is cached about the whole graph is costly, and simulated peers share it.
        return self if rows == self.rows else Weights(rows, self.relays.intersection(rows))

    def matrix(self) -> np.ndarray:
        place = {peer: i for i, peer in enumerate(self.rows)}
        dense = np.zeros((len(place), len(place)))
        for peer, row in self.rows.items():
            dense[place[peer], [place[other] for other in row]] = list(row.values())
        return dense + np.diag(1 - dense.sum(axis=1))

    @cached_property
    def spectrum(self) -> np.ndarray:
        """W's eigenvalues in rising order, without the 1 that belongs to the average."""
        return np.linalg.eigvalsh(self.matrix())[:-1]

    @property
    def rho(self) -> float:
        return float(np.abs(self.spectrum).max(initial=0))

    @cached_property
    def hops(self) -> dict[str, dict[str, int]]:
        return {peer: distances(self.rows, peer) for peer in self.rows}

    @cached_property
    def diameter(self) -> int:
        return max(max(row.values()) for row in self.hops.values())

    @cached_property
    def by_centrality(self) -> list[str]:
        """The peers, from the one whose furthest peer is nearest. Ties keep their order."""
        return sorted(self.rows, key=lambda peer: max(self.hops[peer].values()))

    def tree(self, root: str) -> Tree:
        """The shortest paths from every peer to `root`."""
        if root not in self._trees:
            hops, tree = self.hops[root], Tree({}, {peer: [] for peer in self.rows})
            for peer in (peer for peer in self.rows if peer != root):
                nearer = sorted(other for other in self.rows[peer] if hops[other] < hops[peer])
                # Breaking ties differently for each pair spreads the trees over the links.
                parent = nearer[zlib.crc32(f"{root} {peer}".encode()) % len(nearer)]
                tree.parents[peer] = parent
                tree.children[parent].append(peer)
            self._trees[root] = tree
        return self._trees[root]

    @cached_property
    def _trees(self) -> dict[str, Tree]:
        return {}

    def check(self) -> None:
        """Raise ValueError, with the mend, where Assumption 2 fails."""
        for peer, row in self.rows.items():
            if (total := sum(row.values())) > 1 + TOLERANCE:
                raise ValueError(
                    f"the weights at {peer} sum to {total:g}, so W is not doubly stochastic; "
                    "lower them to at most 1 in all"
                )
        first = next(iter(self.rows))
        reached = distances(self.rows, first)
        if apart := [peer for peer in self.rows if peer not in reached]:
            raise ValueError(
                f"the graph is not connected: no path leads from {first} to {', '.join(apart)}; "
                f"add an edge such as [{first}, {apart[0]}]"
            )
        if self.rho > 1 - TOLERANCE:
            mend = "lower" if self.spectrum[0] < TOLERANCE - 1 else "raise"
            raise ValueError(f"rho is 1, so the peers would never agree; {mend} the weights")
