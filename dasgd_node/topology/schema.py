"""The topology as a whole."""

from pathlib import Path
from typing import Any, Literal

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
from dasgd_node.topology.layout import Layout
from dasgd_node.topology.model import Model
from dasgd_node.topology.peers import Peer
from dasgd_node.topology.settings import Algorithm, Network, Privacy, Training
from dasgd_node.topology.tasks import require_private, require_trainable

# A site's number among the sites, and how many there are. Data that they split goes by it.
Seat = tuple[int, int]


class Topology(Layout):
    """Everything that the peers of one run must agree on, and where each of them is."""

    model: Model
    data: Data
    privacy: Privacy | Literal["trusted"] | None = Field(
        None, description="`{epsilon: 3}`, or `trusted` if members may read one another's data."
    )
    algorithm: Algorithm = Field(default_factory=lambda: Algorithm.model_validate({}))
    training: Training = Field(default_factory=lambda: Training.model_validate({}))
    network: Network = Field(default_factory=lambda: Network.model_validate({}))
    _folder: Path = PrivateAttr(default_factory=Path.cwd)
    _seats: dict[str, Seat] = PrivateAttr(default_factory=dict)

    @property
    def folder(self) -> Path:
        """Where paths and factory modules resolve from."""
        return self._folder

    @property
    def quorum(self) -> int:
        return self.network.quorum or len(self.sites) // 2 + 1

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

    def seat(self, site: str) -> Seat:
        return self._seats.get(site) or (self.sites.index(site), len(self.sites))

    def seated(self, site: str, seat: Seat) -> Self:
        """A copy in which `site` keeps the seat that it had when it joined its run."""
        copy = self.model_copy()
        copy._seats = {site: seat}
        return copy

    def data_of(self, peer: Peer) -> Data:
        if isinstance(peer.data, str):
            raise InputError(f"{peer.id} has `data: none`, so it reads no data and trains nothing")
        return self.data.overridden(peer.data)

    @property
    def site_data(self) -> list[Data]:
        return [self.data_of(peer) for peer in self.peers if not peer.is_relay]

    def require_privacy_choice(self, given_data: bool = False) -> None:
        """Refuse to link devices that hold users' own data until the topology says who sees it.

        `given_data` says that Python has handed over data in place of the topology's.
        """
        public = not given_data and all(data.is_public for data in self.site_data)
        if self.privacy is None and len(self.sites) > 1 and not public:
            raise InputError(
                "the topology must state `privacy`, because a member can work out other members' "
                "rows from the gradients that it receives. Add `privacy: {epsilon: 3}` to hide "
                "each person behind noise, at some cost in accuracy, or `privacy: trusted` if all "
                "members may read one another's data, as one owner's devices may"
            )

    def resolve(self, path: str) -> Path:
        return self.folder / Path(path).expanduser()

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
        for peer in map(self.peer, self.sites):
            try:
                self.data_of(peer)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].removeprefix("Value error, ")
                raise ValueError(f"peers: the data of {peer.id}: {reason}") from None
        if self.quorum > len(self.sites):
            count = len(self.sites)
            raise ValueError(f"network.quorum: must be at most the {count} peers that hold data")
        return self

    @model_validator(mode="after")
    def _check_task(self) -> Self:
        for data in self.site_data:
            require_trainable(data, self.model, self.training)
            if self.budget:
                require_private(data, self.training)
        return self

    @model_validator(mode="after")
    def _check_text(self) -> Self:
        for data in self.site_data:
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
