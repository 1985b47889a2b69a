"""A loss that the user's code computes from a whole batch: the model's own, or a step's."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from dasgd_node.data.batches import TARGET_KEYS, Batch
from dasgd_node.data.spec import LossChoice, Reading
from dasgd_node.errors import InputError, blaming
from dasgd_node.models.weights import unwrapped
from dasgd_node.objective.losses import Labels, bce

StepFunction = Callable[[nn.Module, Any], Any]

# The share of made-up labels that the loss must pull towards, for the output to be their logits.
AGREEMENT = 0.9
_FORMS = "a scalar tensor, something with a `loss`, or a dict of scalar losses"


@dataclass(frozen=True)
class Outcome:
    """What a step gave: its loss, the logits or other output behind it, and further scalars."""

    loss: Tensor | None
    output: Any = None
    scores: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, result: Any) -> "Outcome":
        if _is_scalar(result):
            return cls(result)
        if isinstance(result, list | tuple) and not hasattr(result, "loss"):
            loss = next(filter(_is_scalar, result), None)
            return cls(loss, next((part for part in result if part is not loss), None))
        named = result if isinstance(result, Mapping) else {}
        scores = {k: v for k, v in named.items() if _is_scalar(v) or isinstance(v, int | float)}
        loss = named.get("loss", getattr(result, "loss", None))
        if isinstance(loss, Tensor):
            loss = loss.mean() if loss.ndim else loss
        elif named and all(map(_is_scalar, named.values())):
            loss = torch.stack(list(named.values())).sum()
        else:
            loss = None
        output = named.get("logits", getattr(result, "logits", None))
        if output is None and not (named and len(scores) == len(named)):
            output = result
        return cls(loss, output, scores)


def _is_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 0 and value.is_floating_point()


class Step:
    """Calls `function`, or else the model's `training_step`, or else the model with its labels.

    `in_training` says that there is a loss only in training mode, as with torchvision's detectors.
    """

    def __init__(
        self, model: nn.Module, function: StepFunction | None, in_training: bool = False
    ) -> None:
        self._model, self.in_training = model, in_training
        inner = unwrapped(model)
        self.function = function or _training_step(inner)
        if hasattr(inner, "training_step") and hasattr(inner, "log"):
            # Lightning has no Trainer to log to, and would warn of it.
            vars(inner)["log"] = lambda *args, **kwargs: None
        # PEFT's wrappers pass everything on, and only the model inside names its parameters.
        inner = inner.get_base_model() if hasattr(inner, "get_base_model") else inner  # type: ignore[operator]
        self._parameters: Mapping[str, inspect.Parameter] = {}
        with suppress(ValueError):
            self._parameters = inspect.signature(inner.forward).parameters

    def __call__(self, batch: Batch, with_output: bool = False) -> Outcome:
        outcome = self.attempt(batch, with_output)
        if outcome.loss is None:
            raise InputError(f"{self.name} returned no loss for a batch; it must return {_FORMS}")
        return outcome

    @property
    def name(self) -> str:
        return "the step" if self.function else "the model"

    def attempt(self, batch: Batch, with_output: bool) -> Outcome:
        if self.function is None:
            if batch.target is None:
                return Outcome.of(batch.given_to(self._model))
            if (keyword := self.keyword(batch)) is None:
                return Outcome.of(batch.given_to(self._model, batch.target))
            return Outcome.of(batch.given_to(self._model, **{keyword: batch.target}))
        if not with_output:
            return Outcome.of(self.function(self._model, batch.collated))
        with _watching(self._model) as seen:
            outcome = Outcome.of(self.function(self._model, batch.collated))
        if outcome.output is None and seen:
            return replace(outcome, output=Outcome.of(seen[0]).output)
        return outcome

    def keyword(self, batch: Batch) -> str | None:
        """The parameter that takes the batch's target, if one is named for that or takes any."""
        free = list(self._parameters)[len(batch.args) :]
        names = [name for name in (batch.key, *TARGET_KEYS) if name not in batch.kwargs]
        if found := next((name for name in names if name in free), None):
            return found
        takes_any = any(p.kind is p.VAR_KEYWORD for p in self._parameters.values())
        return (batch.key or TARGET_KEYS[0]) if takes_any else None

    def is_meant(self, batch: Batch) -> bool:
        """Whether the code plainly asks for the whole batch, so that a failure is an error."""
        named = self.keyword(batch) in self._parameters
        return bool(self.function) or batch.target is None or named

    def enter_scoring(self) -> None:
        """Evaluation mode. Layers such as dropout and BatchNorm are in it even if `in_training`."""
        self._model.eval()
        if self.in_training:
            for module in self._model.modules():
                module.training = module is self._model or any(True for _ in module.children())


def _training_step(model: Any) -> StepFunction | None:
    method = getattr(model, "training_step", None)
    # LightningModule's own is a placeholder.
    if method is None or getattr(method, "__qualname__", "").startswith("LightningModule."):
        return None
    if not getattr(model, "automatic_optimization", True):
        raise InputError(
            "the model's training_step runs its own optimisers; give a `step(model, batch)` "
            "that returns one loss"
        )
    index = [0][: len(inspect.signature(method).parameters) - 1]
    return lambda _, batch: method(batch, *index)


@contextmanager
def _watching(model: nn.Module) -> Iterator[list[Any]]:
    """Holds the latest result of the model or of one of its parts, which a step keeps to itself."""
    seen: list[Any] = []

    def keep(module: nn.Module, inputs: Any, result: Any) -> None:
        if not _is_scalar(result):
            seen[:] = [result]

    with ExitStack() as hooks:
        for module in (model, *unwrapped(model).children()):
            # A metric or a loss has no parameters, and a scripted module takes no hooks.
            if any(True for _ in module.parameters()):
                with suppress(RuntimeError):
                    hooks.enter_context(module.register_forward_hook(keep))
        yield seen


def own_loss(
    model: nn.Module, function: StepFunction | None, batch: Batch, required: bool
) -> LossChoice | None:
    """Try a step on a small batch. None if the model has no loss of its own and needs none."""
    step, failure = Step(model, function), None
    meant = required or step.is_meant(batch)
    if not meant and step.keyword(batch) is None:
        return None
    for in_training in (False, True):
        step.in_training = in_training
        step.enter_scoring()
        try:
            with blaming(f"{step.name} cannot compute its loss"), torch.no_grad():
                if step.attempt(batch, with_output=False).loss is None:
                    continue
        except InputError as error:
            failure = failure or error
            continue
        name = "step" if function else "model"
        return LossChoice(loss=name, reading=_reading(step, batch), in_training=in_training)
    if failure and meant:
        optional = not (required or function or batch.target is None)
        raise InputError(f"{failure}{'; a `loss` would be used in its place' * optional}")
    if required or step.function:
        raise InputError(f"{step.name} returns no loss; it must return {_FORMS}")
    if batch.target is None:
        raise InputError(
            "the samples have no target, and the model returns no loss of its own; make each "
            f"(input, ..., target) or a dict with one of {TARGET_KEYS}, or give a `step`"
        )
    return None


def _reading(step: Step, batch: Batch) -> Reading | None:
    """How the output answers the labels, told by where the loss pulls it for made-up ones."""
    if not isinstance(target := batch.target, Tensor) or not target.ndim:
        return None
    labels = (torch.arange(target.numel()) % 2).view(target.shape).to(target)
    try:
        outcome = step(replace(batch, target=labels), with_output=True)
        loss, output = outcome.loss, outcome.output
        assert loss is not None
        if output.numel() == labels.numel():
            close = torch.isclose(loss.float(), bce(output, labels), rtol=0.02)
            return "signs" if close else None
        (pull,) = torch.autograd.grad(loss, output)
    except Exception:
        # Such a step still trains, and is scored by its loss alone.
        return None
    if labels.is_floating_point() or pull.ndim < 2:
        return None
    candidates: list[tuple[Reading, int]] = [("classes", 1), ("tokens", -1), ("next tokens", -1)]
    for reading, axis in candidates[: 3 if pull.ndim > 2 else 1]:
        pulled = pull.ne(0).any(axis)
        if pulled.shape == labels.shape or (pulled.ndim == 1 and len(pulled) == labels.numel()):
            wanted = Labels(shifted=reading == "next tokens")(labels).view_as(pulled)
            if (pull.argmin(axis) == wanted)[pulled].float().mean() >= AGREEMENT:
                return reading
    return None


@torch.no_grad()
def has_one_logit(model: nn.Module, batch: Batch) -> bool:
    """Whether the model gives one value a label, which leaves no classes to choose from."""
    try:
        return bool(batch.through(model.eval()).numel() == batch.target.numel())
    except Exception:
        # Preparing the model reports it.
        return False
