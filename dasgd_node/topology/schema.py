"""The topology as a whole."""

from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from dasgd_node.errors import InputError
from dasgd_node.topology.data import ROW_KINDS, Data
from dasgd_node.topology.fields import AnyCase, Count, Section, suggestion
from dasgd_node.topology.graphs import GraphName, named_graph
from dasgd_node.topology.model import Model
from dasgd_node.topology.peers import Peer
from dasgd_node.topology.settings import Algorithm, Network, Privacy, Training
from dasgd_node.topology.tasks import require_private, require_trainable
from dasgd_node.topology.weights import Weights

MAX_PEERS = 1024


class Graph(Section):
    """A named graph over the peers in their listed order, with Metropolis weights."""

    name: Annotated[GraphName, AnyCase]
    degree: Count = Field(4, le=64, description="Neighbours a peer, for random-regular.")
    seed: int = Field(0, description="Picks the random-regular graph.")


class Edge(Section):
    """A link between two peers."""

    between: tuple[str, str]
    weight: float | None = Field(None, gt=0, le=1, description="w_ij, which is also w_ji.")


class Topology(Section):
    """Everything that the peers of one run must agree on, and where each of them is."""

    peers: list[Peer] = Field(min_length=1, max_length=MAX_PEERS)
    graph: Graph | None = None
    edges: list[Edge] | None = None
    model: Model
    data: Data
    privacy: Privacy | Literal["trusted"] | None = Field(
        None, description="`{epsilon: 3}`, or `trusted` if members may read one another's data."
    )
    algorithm: Algorithm = Field(default_factory=lambda: Algorithm.model_validate({}))
    training: Training = Field(default_factory=lambda: Training.model_validate({}))
    network: Network = Field(default_factory=lambda: Network.model_validate({}))
    _folder: Path = PrivateAttr(default_factory=Path.cwd)

    @property
    def folder(self) -> Path:
        """Where paths and factory modules resolve from."""
        return self._folder

    @cached_property
    def ids(self) -> list[str]:
        return [peer.id for peer in self.peers]

    @property
    def quorum(self) -> int:
        return self.network.quorum or len(self.peers) // 2 + 1

    @property
    def budget(self) -> Privacy | None:
        """The `privacy` section, if the run is differentially private."""
        return self.privacy if isinstance(self.privacy, Privacy) else None

    @property
    def settles(self) -> bool:
        """Whether the run winds down by itself. Without that or a budget, it might never end."""
        if self.algorithm.settle is not None:
            return self.algorithm.settle
        return self.algorithm.spec.self_tuning or not (
            self.training.epochs or self.training.iterations
        )

    @cached_property
    def weights(self) -> Weights:
        ids = self.ids
        if graph := self.graph:
            pairs = named_graph(graph.name, len(ids), graph.degree, graph.seed)
            return Weights.metropolis(ids, [(ids[i], ids[j]) for i, j in pairs])
        edges = self._listed_edges()
        given = {pair: weight for pair, weight in edges.items() if weight is not None}
        if not given:
            return Weights.metropolis(ids, edges)
        if bare := [pair for pair in edges if pair not in given]:
            raise ValueError(f"[{', '.join(bare[0])}] has no weight; weigh every edge or none")
        return Weights.of(ids, given)

    def peer(self, peer_id: str) -> Peer:
        if peer_id not in self.ids:
            raise InputError(f"no peer has the id '{peer_id}'; {suggestion(peer_id, self.ids)}")
        return self.peers[self.ids.index(peer_id)]

    def data_of(self, peer: Peer) -> Data:
        return self.data.overridden(peer.data)

    def require_privacy_choice(self, given_data: bool = False) -> None:
        """Refuse to link devices that hold users' own data until the topology says who sees it.

        `given_data` says that Python has handed over data in place of the topology's.
        """
        public = not given_data and all(self.data_of(peer).is_public for peer in self.peers)
        if self.privacy is None and len(self.peers) > 1 and not public:
            raise InputError(
                "the topology must state `privacy`, because a member can work out other members' "
                "rows from the gradients that it receives. Add `privacy: {epsilon: 3}` to hide "
                "each person behind noise, at some cost in accuracy, or `privacy: trusted` if all "
                "members may read one another's data, as one owner's devices may"
            )

    def resolve(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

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

    @field_validator("privacy", mode="wrap")
    @classmethod
    def _one_level(cls, given: Any, check: Any) -> Any:
        """A union's errors would name both levels."""
        if isinstance(given, dict | Privacy):
            return Privacy.model_validate(given)
        if str(given).strip().lower() != "trusted":
            raise ValueError(f"'{given}' is neither `trusted` nor a budget like {{epsilon: 3}}")
        return check("trusted")

    @model_validator(mode="after")
    def _check_privacy(self) -> Self:
        if not self.budget:
            return self
        algorithm, training = self.algorithm, self.training
        if not algorithm.spec.sums:
            raise ValueError(
                f"`{algorithm.name}` shows neighbours each peer's own vectors, so it cannot be "
                "private; use the default algorithm, or `privacy: trusted`"
            )
        fixed = algorithm.model_fields_set - {"name", "settle", "max_stepsize"}
        planned = {
            **{f"algorithm.{key}": True for key in fixed},
            "algorithm.settle": algorithm.settle is False,
            "training.batch_size": training.batch_size != "auto",
            "training.l2": training.l2 > 0,
        }
        if keys := sorted(key for key, given in planned.items() if given):
            raise ValueError(
                f"{', '.join(keys)}: a private run plans its own batch, stepsize and weight decay "
                "from epsilon; drop that, or use `privacy: trusted`"
            )
        return self

    @model_validator(mode="after")
    def _check_traffic(self) -> Self:
        reasons = {
            "under privacy every value travels masked, and masks cannot be rounded": self.budget,
            f"`{self.algorithm.name}` exchanges whole vectors at every iteration": (
                not self.algorithm.spec.sums
            ),
            "a full batch converges only on exact sums": self.training.batch_size == "full",
        }
        if self.network.traffic == "low" and (found := [r for r in reasons if reasons[r]]):
            raise ValueError(f"network.traffic: `low` cannot be used, since {found[0]}")
        return self

    @model_validator(mode="after")
    def _check_peers(self, info: ValidationInfo) -> Self:
        if info.context:
            self._folder = info.context["folder"]
        for key in ("id", "address"):
            used = Counter(value.lower() for peer in self.peers if (value := getattr(peer, key)))
            if twice := [value for value, times in used.items() if times > 1]:
                raise ValueError(f"peers: two have the {key} '{twice[0]}'; give each its own")
        for peer in self.peers:
            try:
                self.data_of(peer)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"peers: the data of {peer.id}: {reason}") from None
        if self.quorum > len(self.peers):
            raise ValueError(f"network.quorum: must be at most the {len(self.peers)} peers")
        return self

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        for data in map(self.data_of, self.peers):
            require_trainable(data, self.model, self.training)
            if self.budget:
                require_private(data, self.training)
        return self

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        for data in map(self.data_of, self.peers):
            if not self.model.from_hub and (data.name == "text" or data.text or data.max_length):
                raise ValueError(
                    "model: text needs a Hugging Face model, which brings its tokenizer, such as "
                    "sentence-transformers/all-MiniLM-L6-v2"
                )
            if not (self.model.from_hub and data.name in ROW_KINDS):
                continue
            loss = self.training.loss
            if loss == "bce" or (loss in ("cross_entropy", "mse") and not data.target):
                raise ValueError(f"training.loss: {loss} does not suit this text model; drop it")
            if data.categorical or data.ignore or data.columns:
                raise ValueError(
                    f"data: {self.model.name} reads only the column under `text`; "
                    "drop `categorical`, `columns` and `ignore`"
                )
        return self

    @model_validator(mode="after")
    def _check_graph(self) -> Self:
        if (self.graph is None) == (self.edges is None):
            raise ValueError("give either `graph` (such as `graph: ring`) or `edges`")
        try:
            self.weights.check()
            hidden = {peer.id for peer in self.peers if not peer.listen}
            for peer in sorted(hidden):
                if both := hidden.intersection(self.weights.rows[peer]):
                    raise ValueError(
                        f"{peer} and {min(both)} are neighbours but both have `listen: false`, "
                        "so neither can dial the other; join each to a peer that listens"
                    )
        except ValueError as error:
            raise ValueError(f"{'graph' if self.graph else 'edges'}: {error}") from None
        return self
