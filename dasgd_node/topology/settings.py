"""The `algorithm`, `training`, `network` and `privacy` sections."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_serializer, model_validator
from typing_extensions import Self

from dasgd_node.topology.fields import AnyCase, Count, Positive, Section, suggestion
from dasgd_node.topology.methods import METHODS, MethodSpec, method_name

LOSSES = ("cross_entropy", "mse", "bce")


class Algorithm(Section):
    """The update rule. A baseline has defaults of its own."""

    name: Annotated[str, AfterValidator(method_name)] = Field(
        "auto", json_schema_extra={"enum": [*METHODS]}
    )
    beta: float = Field(1.3, gt=1, lt=1.36, description="Line 16: the stepsize's fastest growth.")
    r: float = Field(0.99, gt=0, lt=1, description="Line 16: the safety factor.")
    mixing_rounds: int = Field(10, ge=1, le=10_000, description="M: rounds of averaging by W.")
    initial_stepsize: Positive = 1e-3
    max_stepsize: Positive | None = Field(
        None, description="No step of `auto` is longer. Default: 0.01 with minibatches."
    )
    decay: float | None = Field(
        None, ge=0, le=1, description="A baseline's stepsize is initial_stepsize / (t + 1)^decay."
    )
    tau: Positive = Field(1e-9, description="A node stops when its stepsize falls below this.")
    settle: bool | None = Field(
        None, description="Wind down and stop. On for `auto`, and for others without a budget."
    )

    @model_validator(mode="after")
    def _fit_the_method(self) -> Self:
        method, given = METHODS[self.name], self.model_fields_set
        if unused := sorted(key for key in given if not method.reads(key)):
            users = (f"`name: {name}`" for name, o in METHODS.items() if o.reads(unused[0]))
            raise ValueError(
                f"`{self.name}` does not use {unused[0]}; drop it, or use {' or '.join(users)}"
            )
        # Written past pydantic, so that they stay unset and do not follow a change of name.
        vars(self).update({k: value for k, value in method.defaults.items() if k not in given})
        if self.max_stepsize is not None and self.max_stepsize <= self.tau:
            raise ValueError(
                f"max_stepsize must be above tau ({self.tau:g}), or the run would stop at once"
            )
        return self

    @property
    def spec(self) -> MethodSpec:
        return METHODS[self.name]

    @model_serializer(mode="wrap")
    def _used_keys(self, dump: Any) -> dict[str, Any]:
        # Stored runs and comparisons of the self-tuning method list every key but this one.
        spec, keys = self.spec, dump(self)
        if self.max_stepsize is None:
            keys.pop("max_stepsize", None)
        return {key: v for key, v in keys.items() if spec.reads(key) or spec.self_tuning}


class Training(Section):
    """The objective and the budget."""

    epochs: Positive | None = Field(None, le=1e9, description="At most this many passes.")
    iterations: Count | None = Field(None, description="At most this many passes of Lines 3-16.")
    batch_size: Annotated[Count | Literal["auto", "full"], AnyCase] = Field(
        "auto", description="Samples a peer takes an iteration."
    )
    seed: int = Field(42, ge=0, lt=2**32)
    dtype: Annotated[Literal["float32", "float64"], AnyCase] = "float32"
    precision: Annotated[Literal["auto", "full"], AnyCase] = Field(
        "auto", description="`auto` lets large float32 models compute in bfloat16."
    )
    l2: float = Field(0, ge=0, description="Adds l2/2 * |x|^2 to the loss.")
    loss: str | None = Field(
        None, description="cross_entropy, mse, bce, model or `module:function`."
    )
    step: str | None = Field(
        None, description="`module:function` from (model, batch) to the loss, in place of `loss`."
    )
    ignore_index: int | None = Field(None, description="A label that does not count, beside -100.")
    class_weights: Annotated[Literal["balanced"] | dict[str, Positive] | None, AnyCase] = Field(
        None, description="`balanced`, or a weight in the loss for each class by name."
    )
    metric: str | dict[str, str] | None = Field(
        None, description="`module:function`, or several by name, reported beside the loss."
    )
    evaluate_every: Count | None = Field(None, description="Iterations between evaluations.")
    pace: Annotated[Literal["auto", "fixed"], AnyCase] | None = Field(
        None, description="`fixed` keeps `auto` from adapting to slow links and devices."
    )
    train_alone: bool | None = Field(
        None, description="Afterwards each site also trains alone, and compares the two models."
    )

    @field_validator("batch_size", mode="wrap")
    @classmethod
    def _batch_size(cls, given: Any, check: Any) -> Any:
        try:
            return check(given)
        except ValueError:
            raise ValueError(f"'{given}' is not a positive whole number, auto or full") from None

    @field_validator("loss")
    @classmethod
    def _loss(cls, given: str) -> str:
        if ":" in given:
            return given
        name = given.lower().replace("-", "_")
        if name not in (known := (*LOSSES, "model")):
            raise ValueError(f"unknown loss '{given}'; {suggestion(name, known)}")
        return name

    @field_validator("metric", mode="wrap")
    @classmethod
    def _metric(cls, given: Any, check: Any) -> Any:
        try:
            metric = check(given)
        except ValueError:
            raise ValueError("give `module:function`, or names that each have one") from None
        # Peers compare settings as text.
        return dict(sorted(metric.items())) if isinstance(metric, dict) else metric

    @field_validator("class_weights", mode="wrap")
    @classmethod
    def _class_weights(cls, given: Any, check: Any) -> Any:
        if isinstance(given, dict) and any(isinstance(name, bool) for name in given):
            raise ValueError("put class names such as yes, no, true and false in quotes")
        try:
            weights = check(given)
        except ValueError:
            raise ValueError(
                "give `balanced`, or class names with a positive number each"
            ) from None
        return (dict(sorted(weights.items())) or None) if isinstance(weights, dict) else weights

    @field_validator("train_alone")
    @classmethod
    def _train_alone(cls, given: bool | None) -> bool | None:
        # So that `false` is the same run as no key at all.
        return given or None

    @property
    def functions(self) -> list[str]:
        """Each `module:function` that the section names."""
        metrics = self.metric.values() if isinstance(self.metric, dict) else [self.metric]
        return [name for name in (self.loss, self.step, *metrics) if name and ":" in name]


class Network(Section):
    """Deadlines, recovery and traffic. Times are in seconds."""

    start_timeout: Positive = Field(600, description="How long to await all peers at the start.")
    start_with: Annotated[Literal["all", "quorum"], AnyCase] = Field(
        "all", description="`quorum` lets a new run start with one, once start_timeout has passed."
    )
    peer_timeout: Positive = Field(10, description="Silence after which a neighbour is lost.")
    busy_timeout: Positive = Field(1800, description="A node busy this long counts as hung.")
    rejoin_timeout: Positive = Field(600, description="How long a part without a quorum waits.")
    linger: float = Field(10, ge=0, description="How long a finished node awaits missing ones.")
    quorum: Count | None = Field(None, description="Peers needed to go on. Default: a majority.")
    checkpoint_every: Positive = Field(60, description="Time between checkpoints.")
    certs: str = Field("certs", description="The folder of certificates and keys.")
    traffic: Annotated[Literal["auto", "low"], AnyCase] = Field(
        "auto", description="`low` sends as few bytes as the accuracy allows, on any link."
    )


class Privacy(Section):
    """Differential privacy for each person, against the other members and the model's users."""

    epsilon: float = Field(ge=0.05, le=100, description="The whole run's budget. 3 is usual.")
    delta: float = Field(1e-5, ge=1e-12, le=1e-2, description="Well under 1 / the people.")
    colluders: Count = Field(1, description="How many members may pool what they see.")
