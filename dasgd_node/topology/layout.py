"""Who is in a network, and who is linked to whom. It is the part that may change during a run."""

from collections import Counter
from functools import cached_property
from typing import Annotated

from pydantic import Field, model_validator
from typing_extensions import Self

from dasgd_node.errors import InputError
from dasgd_node.topology.fields import AnyCase, Count, Section, suggestion
from dasgd_node.topology.graphs import GraphName, named_graph
from dasgd_node.topology.peers import Peer
from dasgd_node.topology.weights import Weights

MAX_PEERS = 1024
# Sites that meet at a relay are all one another's neighbours.
MAX_RELAYED_SITES = 256


class Graph(Section):
    """A named graph over the peers in their listed order, with Metropolis weights."""

    name: Annotated[GraphName, AnyCase]
    degree: Count = Field(4, le=64, description="Neighbours a peer, for random-regular.")
    seed: int = Field(0, description="Picks the random-regular graph.")


class Edge(Section):
    """A link between two peers."""

    between: tuple[str, str]
    weight: float | None = Field(None, gt=0, le=1, description="w_ij, which is also w_ji.")


class Layout(Section):
    """The peers and their links. A peer is a site, which holds data, or a relay."""

    peers: list[Peer] = Field(min_length=1, max_length=MAX_PEERS)
    graph: Graph | None = None
    edges: list[Edge] | None = None

    @cached_property
    def ids(self) -> list[str]:
        return [peer.id for peer in self.peers]

    @cached_property
    def sites(self) -> list[str]:
        return [peer.id for peer in self.peers if not peer.is_relay]

    @cached_property
    def links(self) -> Weights:
        """The graph of connections, with the relays in it."""
        ids, relays = self.ids, frozenset(self.ids) - set(self.sites)
        if self.graph and self.graph.name == "star" and relays:
            pairs = {(min(a, b), max(a, b)) for a in relays for b in ids if a != b}
            return Weights.metropolis(ids, sorted(pairs), relays)
        if graph := self.graph:
            places = named_graph(graph.name, len(ids), graph.degree, graph.seed)
            return Weights.metropolis(ids, [(ids[i], ids[j]) for i, j in places], relays)
        edges = self._listed_edges()
        given = {pair: weight for pair, weight in edges.items() if weight is not None}
        if not given:
            return Weights.metropolis(ids, edges, relays)
        if relays:
            raise ValueError(
                f"{min(relays)} has `data: none`, so W is not these edges'; weigh none"
            )
        if bare := [pair for pair in edges if pair not in given]:
            raise ValueError(f"[{', '.join(bare[0])}] has no weight; weigh every edge or none")
        return Weights.of(ids, given)

    @property
    def weights(self) -> Weights:
        """W, which is among the sites alone."""
        return self.links.among_sites

    def peer(self, peer_id: str) -> Peer:
        if peer_id not in self.ids:
            raise InputError(f"no peer has the id '{peer_id}'; {suggestion(peer_id, self.ids)}")
        return self.peers[self.ids.index(peer_id)]

    def layout(self) -> "Layout":
        """This without what is each device's own affair: its data, `device` and `bind`."""
        peers = [
            peer.model_dump(exclude_defaults=True, include={"id", "address", "listen"})
            | ({"data": "none"} if peer.is_relay else {})
            for peer in self.peers
        ]
        return Layout.model_validate({"peers": peers, "graph": self.graph, "edges": self.edges})

    def _listed_edges(self) -> dict[tuple[str, str], float | None]:
        edges: dict[tuple[str, str], float | None] = {}
        for edge in self.edges or []:
            a, b = sorted(edge.between)
            for end in (a, b):
                if end not in self.ids:
                    raise ValueError(f"'{end}' is not a peer; {suggestion(end, self.ids)}")
            if a == b:
                raise ValueError(f"drop [{a}, {a}]: a peer's own weight is what its edges leave")
            if edges.setdefault((a, b), edge.weight) != edge.weight:
                raise ValueError(
                    f"[{a}, {b}] has two weights, {edges[a, b]} and {edge.weight}, "
                    "but W must be symmetric; list the edge once"
                )
        return edges

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for key in ("id", "address"):
            used = Counter(value.lower() for peer in self.peers if (value := getattr(peer, key)))
            if twice := [value for value, times in used.items() if times > 1]:
                raise ValueError(f"peers: two have the {key} '{twice[0]}'; give each its own")
        if not self.sites:
            raise ValueError("peers: all have `data: none`; at least one must hold data")
        if len(self.ids) > len(self.sites) > MAX_RELAYED_SITES:
            raise ValueError(f"peers: a network with relays has at most {MAX_RELAYED_SITES} sites")
        return self

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        if (self.graph is None) == (self.edges is None):
            raise ValueError("give either `graph` (such as `graph: ring`) or `edges`")
        try:
            self.links.check()
            hidden = {peer.id for peer in self.peers if not peer.listen}
            for peer in sorted(hidden):
                if both := hidden.intersection(self.links.rows[peer]):
                    raise ValueError(
                        f"{peer} and {min(both)} are neighbours but both have `listen: false`, "
                        "so neither can dial the other; join each to a peer that listens, as "
                        "`graph: star` does with a peer that has `data: none`"
                    )
        except ValueError as error:
            raise ValueError(f"{'graph' if self.graph else 'edges'}: {error}") from None
        return self
