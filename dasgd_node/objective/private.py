"""Gradients and scores in which each person counts for a bounded amount.

The bound does not rest on the model behaving well. Every pass shows the model one person's rows
and fresh copies of its buffers, either under `vmap` or in a loop. The checks at the start refuse
what would not learn that way, and what could carry rows from one pass to the next.
"""

import logging
import math
import secrets
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from dasgd_node.data.batches import Batch, in_chunks
from dasgd_node.data.seeds import seed_everything, seed_torch
from dasgd_node.errors import InputError, blaming
from dasgd_node.objective.batchnorm import enter_training
from dasgd_node.objective.flat import digest
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.losses import Measure
from dasgd_node.objective.per_person import per_person
from dasgd_node.objective.preparation import PreparedModel, made_up
from dasgd_node.topology.settings import LOSSES

log = logging.getLogger("dasgd")

# A gradient g is scaled to g / (|g| + stability), as in Bu et al. (2023), who use this value.
LEAST_STABILITY = 0.01
# Norms are overstated by this factor, so that rounding cannot lift a scaled gradient above 1.
NORM_MARGIN = 1 + 1e-5
# A larger norm counts as infinite, since its square and its inverse leave float32's range.
MAX_NORM = 1e18
# A pass takes as many rows as stay in the processor's cache, and no more than fit in memory.
CACHED_VALUES, MAX_VALUES = 2**23, 2**27
USUAL_ROWS = (32, 1024)
TRIAL_ROWS = 8
TOLERANCE = 1e-3
OR_TRUSTED = "or choose `privacy: trusted`"

Fetch = Callable[[np.ndarray], Batch]
Result = TypeVar("Result")
# Each person's row numbers. People with equally many may come as one table, which is quicker.
Persons = Sequence[np.ndarray] | np.ndarray


class PrivateGradients:
    """Wraps a Learner that the `PRIVATE` passes prepared. A person is an array of row numbers.

    `vectorised` tells whether many people share a pass. It changes the speed and nothing else.
    """

    def __init__(self, learner: Learner) -> None:
        self._model = model = learner.model
        if not model.private:
            raise ValueError("the Learner was not prepared for private training")
        examples = learner.samples.examples
        trial = learner.samples.trial()

        def read(rows: np.ndarray) -> Batch:
            return model.placed(next(in_chunks(examples, rows, len(rows))))

        self._warned = False
        rows = _require_independent_rows(model, trial.rows, read, learner.spec.loss in LOSSES)
        self._measures = _defined_on_single_rows(model, model.placed(made_up(trial)))
        self._names = list(dict.fromkeys(["loss", *self._measures]))
        self._rows_a_pass = _rows_a_pass(model, read(trial.rows[:1]))
        # A user's collate function may pad or mix, so that a row depends on the rows beside it.
        stacked = getattr(examples, "collate", default_collate) is default_collate
        # The made-up row has a public shape only if all rows have the same.
        row = model.placed(made_up(read(trial.rows[:1]))) if stacked else None
        self.stability = _stability(model, row, learner.spec.outputs)
        self.vectorised = stacked and len(rows) > 1 and self._vectorising_is_exact(rows, read)

    def sum(
        self, x: Tensor, people: Sequence[np.ndarray], fetch: Fetch
    ) -> tuple[Tensor, float | None]:
        """The sum of the people's scaled gradients, and their exact mean loss if there is one.

        Each person adds a vector of norm below 1, or nothing if their gradient is not finite.
        """
        self._model.flat.write(x)
        total, losses = torch.zeros_like(x), []
        passes = self._passes(people, fetch, self._sum_together, self._sum_alone)
        for _, (part, some) in passes:
            total += part
            losses += some
        return total, sum(losses) / len(losses) if losses else None

    @torch.no_grad()
    def scores(self, x: Tensor, people: Persons, fetch: Fetch) -> dict[str, np.ndarray]:
        """Each measure's value for each person, in evaluation mode. NaN becomes zero."""
        self._model.flat.write(x)
        table = np.zeros((len(self._names), len(people)))
        self._model.enter_scoring()
        try:
            passes = self._passes(people, fetch, self._scores_together, self._scores_alone)
            for places, values in passes:
                table[:, places] = values
        finally:
            enter_training(self._model.module)
        return dict(zip(self._names, np.nan_to_num(table), strict=True))

    def _passes(
        self,
        people: Persons,
        fetch: Fetch,
        together: Callable[[Batch, int], Result],
        alone: Callable[[Iterator[tuple[Batch, float]]], Result],
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Each pass's result, with the places of the people who were in it."""
        for places, rows in self._chunks(people):
            if len(places) > 1:
                batch = self._fetched(rows.ravel(), fetch)
                if (result := _attempt(together, batch, len(places))) is not None:
                    yield places, result
                    continue
            for place in places:
                try:
                    result = alone(self._in_parts(people[place], fetch))
                except InputError:
                    raise
                except Exception as error:
                    # Stopping here would tell the other members about one person.
                    self._warn_once(error)
                else:
                    yield place[None], result

    def _chunks(self, people: Persons) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The people's places and rows, in chunks whose members have equally many rows."""
        if isinstance(people, np.ndarray):
            sizes, rows = np.full(len(people), people.shape[1]), people.ravel()
        else:
            sizes = np.fromiter(map(len, people), np.intp)
            rows = np.concatenate([np.empty(0, np.intp), *people])
        starts = np.cumsum(sizes) - sizes
        for size in np.unique(sizes[sizes > 0]):
            places = np.flatnonzero(sizes == size)
            step = max(1, self._rows_a_pass // size) if self.vectorised else 1
            for chunk in np.split(places, range(step, len(places), step)):
                yield chunk, rows[starts[chunk, None] + np.arange(size)]

    def _in_parts(self, rows: np.ndarray, fetch: Fetch) -> Iterator[tuple[Batch, float]]:
        """One person's rows as batches, each with its share of them."""
        for part in np.array_split(rows, math.ceil(len(rows) / self._rows_a_pass)):
            yield self._fetched(part, fetch), len(part) / len(rows)

    def _fetched(self, rows: np.ndarray, fetch: Fetch) -> Batch:
        batch = self._model.placed(fetch(rows))
        # After the fetch, which seeds the same generators.
        _seed(secrets.randbits(32), self._model.device)
        return batch

    def _sum_together(self, batch: Batch, count: int) -> tuple[Tensor, list[float]]:
        model, (data, batch_of) = self._model, _by_person(batch, count)

        def loss(stand_ins: dict[Tensor, Tensor], rows: list[Tensor]) -> Tensor:
            with model.isolated(stand_ins):
                return _loss(model, batch_of(rows)) / model.loss_unit

        losses, gradients = per_person(loss, model.flat.parameters, data)
        norms = torch.stack([part.norms() for part in gradients.values()]).norm(dim=0)
        usable = (norms < MAX_NORM) & losses.isfinite()
        factors = self._factor(norms).where(usable, 0).to(model.dtype)
        dropped = None if usable.all() else (~usable).nonzero()[:, 0]
        sums = [
            gradients[p].weighted_sum(factors, dropped) if p in gradients else torch.zeros_like(p)
            for p in model.flat.parameters
        ]
        total = torch.cat([part.reshape(-1) for part in sums])
        return total, [value * model.loss_unit for value in losses[usable].tolist()]

    def _sum_alone(self, parts: Iterator[tuple[Batch, float]]) -> tuple[Tensor, list[float]]:
        gradient, loss = self._model.gradient(*next(parts), bfloat16=False)
        for batch, share in parts:
            more, part = self._model.gradient(batch, share, bfloat16=False)
            gradient, loss = gradient.add_(more), loss + part
        # In blocks, since one long float32 sum loses small terms.
        norm = math.hypot(*torch.stack(torch._foreach_norm(gradient.split(2**12))).tolist())
        if norm < MAX_NORM and math.isfinite(loss):
            return gradient.mul_(self._factor(norm)), [loss]
        return gradient.zero_(), []

    def _scores_together(self, batch: Batch, count: int) -> np.ndarray:
        data, batch_of = _by_person(batch, count)
        scores = torch.vmap(lambda rows: self._scores(batch_of(rows)), randomness="different")
        return scores(data).T.cpu().numpy()

    def _scores_alone(self, parts: Iterator[tuple[Batch, float]]) -> np.ndarray:
        values = [self._scores(batch).cpu().numpy() * share for batch, share in parts]
        return np.sum(values, axis=0)[:, None]

    def _scores(self, batch: Batch) -> Tensor:
        output, found = self._model.scores(batch)
        found |= {name: measure(output, batch.target) for name, measure in self._measures.items()}
        values = (torch.as_tensor(found[name]) for name in self._names)
        return torch.stack(
            [v.to(self._model.device, self._model.dtype).reshape(()) for v in values]
        )

    def _vectorising_is_exact(self, rows: np.ndarray, read: Fetch) -> bool:
        """Whether a shared pass gives what one pass a row does. Dropout is off meanwhile."""
        if _attempt(self._sum_together, read(rows[:2]), 2) is None:
            return False
        rows = rows[: max(2, self._rows_a_pass)]
        self._model.enter_scoring()
        try:
            together = _attempt(self._sum_together, read(rows), len(rows))
            alone = sum(self._sum_alone(self._in_parts(row, read))[0] for row in rows[:, None])
        except RuntimeError:
            # cuDNN's recurrent layers have no gradient in evaluation mode.
            return False
        finally:
            enter_training(self._model.module)
        return together is not None and bool((together[0] - alone).norm() < TOLERANCE * len(rows))

    def _factor(self, norm: Any) -> Any:
        return 1 / (norm * NORM_MARGIN + self.stability)

    def _warn_once(self, error: Exception) -> None:
        if not self._warned:
            log.warning("people whose rows fail are left out: %s: %s", type(error).__name__, error)
        self._warned = True


def _stability(model: PreparedModel, made_up_row: Batch | None, outputs: int | None) -> float:
    """The length below which a gradient counts for less. It rests on nothing but public facts.

    If all people counted alike, the many whom the model has nearly right would outvote a rare
    class. That matters most with few classes, and with many the fuller use of the bound wins.
    """
    if made_up_row is None or not outputs:
        return LEAST_STABILITY
    _seed(0, model.device)
    try:
        usual = model.gradient(made_up_row, 1.0, bfloat16=False)[0].norm().item()
    except Exception:
        # Not every model takes made-up values.
        return LEAST_STABILITY
    return max(LEAST_STABILITY, min(1.0, usual) * min(1.0, 2 / outputs) ** 2)


def _seed(seed: int, device: torch.device) -> None:
    seed_everything(seed)
    seed_torch(seed, device)


def _loss(model: PreparedModel, batch: Batch) -> Tensor:
    return model.loss(batch).reshape(())


def _attempt(together: Callable[[Batch, int], Result], batch: Batch, count: int) -> Result | None:
    """A shared pass's result, or None if the model or a row needs a pass of its own."""
    try:
        # PyTorch warns of each operation that `vmap` runs as a loop.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return together(batch, count)
    except Exception:
        return None


def _by_person(batch: Batch, count: int) -> tuple[list[Tensor], Callable[[list[Tensor]], Batch]]:
    """The batch's tensors with a first axis of people, and how to make one person's batch."""
    size = len(batch.rows) // count

    def batch_of(rows: list[Tensor]) -> Batch:
        own = iter(rows)
        return replace(batch.mapped(lambda _: next(own)), rows=batch.rows[:size])

    return [leaf.unflatten(0, (count, size)) for leaf in batch.leaves], batch_of


class _ValueCount(TorchFunctionMode):
    """Counts the values that a pass computes."""

    values = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result._base is None:
            self.values += result.numel()
        return result


@torch.no_grad()
def _rows_a_pass(model: PreparedModel, row: Batch) -> int:
    with model.isolated(), _ValueCount() as count:
        model.output(row)
    values = count.values + model.flat.size
    cached = min(max(CACHED_VALUES // values, USUAL_ROWS[0]), USUAL_ROWS[1])
    return max(1, min(cached, MAX_VALUES // values))


@torch.no_grad()
def _require_independent_rows(
    model: PreparedModel, rows: np.ndarray, read: Fetch, built_in_loss: bool
) -> np.ndarray:
    """Refuse a model or loss that couples rows. Returns the rows that it was tried on."""

    def run(function: Callable[[Batch], Any], *parts: np.ndarray, seed: int = 0) -> Any:
        batch = read(np.concatenate(parts))
        _seed(seed, model.device)
        with model.isolated():
            return function(batch)

    for name, layer in model.module.named_modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(
                f"the embedding '{name}' rewrites the entries that it looks up, which would show "
                f"them in the model; remove its max_norm, {OR_TRUSTED}"
            )
    weights, loss = digest(p.detach() for p in model.module.parameters()), partial(_loss, model)
    rows = _usable(rows[: 2 * TRIAL_ROWS], partial(run, loss))[:TRIAL_ROWS]
    if weights != digest(p.detach() for p in model.module.parameters()):
        raise InputError(
            "the model changes its own parameters as it runs, which would show rows in them; "
            f"move that out of `forward`, {OR_TRUSTED}"
        )
    if half := len(rows) // 2:
        with blaming("the model cannot take a batch"):
            _require_separate_outputs(partial(run, model.output), rows[:half], rows[-half:])
            if not built_in_loss:
                model.enter_scoring()
                counts = [model.count(read(row)) for row in rows[:, None]]
                _require_mean_loss(partial(run, loss), rows, counts)
                enter_training(model.module)
    return rows


def _usable(rows: np.ndarray, loss: Callable[[np.ndarray], Tensor]) -> np.ndarray:
    """The rows that have a finite loss on their own."""
    usable, failure = [], "it is not finite"
    for row in rows[:, None]:
        try:
            with blaming("it fails"):
                if loss(row).isfinite():
                    usable.append(row)
        except InputError as error:
            failure = str(error)
    if not usable:
        raise InputError(
            f"private training needs the loss of each row on its own, and {failure}; make the "
            f"model and the loss work on a batch of one row, {OR_TRUSTED}"
        )
    return np.concatenate(usable)


def _require_separate_outputs(output: Callable[..., Any], one: np.ndarray, two: np.ndarray) -> None:
    """Each value of a mixed batch's output must also come from one of its halves, doubled.

    That holds whichever axis the rows lie on, and under dropout, as all passes share a seed.
    """
    passes = (one, two), (one, one), (two, two), (one, two)
    for values in zip(*(tree_leaves(output(*parts)) for parts in passes), strict=False):
        if not all(isinstance(v, Tensor) and v.shape == values[0].shape for v in values):
            continue
        mixed, first, second, again = (value.cpu().double().nan_to_num() for value in values)
        slack = TOLERANCE * mixed.abs().mean()
        if ((mixed - again).abs() > slack).any():
            raise InputError(
                "the model remembers earlier batches outside its buffers, so one person's rows "
                f"would move another's gradient; remove that state, {OR_TRUSTED}"
            )
        if (
            mixed.ndim
            and (torch.minimum((mixed - first).abs(), (mixed - second).abs()) > slack).any()
        ):
            raise InputError(
                "the model's output for a row depends on the other rows in its batch, as with "
                "batch statistics or attention across rows, and private training takes each "
                f"person alone; use layers such as LayerNorm or GroupNorm, {OR_TRUSTED}"
            )


def _require_mean_loss(loss: Callable[..., Tensor], rows: np.ndarray, counts: list[int]) -> None:
    # Several seeds tell a real gap from the noise of a model that samples, such as a VAE.
    together = np.array([float(loss(rows, seed=seed)) for seed in range(4)])
    alone = np.array(
        [[float(loss(r, seed=4 * int(r[0]) + s)) for r in rows[:, None]] for s in range(4)]
    )
    gaps = together - np.average(alone, axis=1, weights=counts if any(counts) else None)
    if not abs(gaps.mean()) <= TOLERANCE * abs(alone).mean() + 10 * gaps.std(ddof=1):
        raise InputError(
            "the loss of a batch is not the mean of its rows' losses, as with a contrastive, "
            "ranking or Cox loss, a sum, or a mean that is divided by class weights; private "
            "training takes each person alone, so give a loss that ends in a plain mean over "
            f"rows, {OR_TRUSTED}"
        )


@torch.no_grad()
def _defined_on_single_rows(model: PreparedModel, trial: Batch) -> dict[str, Measure]:
    """The measures, without a user's metric that is no mean over rows, such as F1 or AUROC."""
    measures = {}
    for name, measure in model.measures.items():
        if name in ("loss", "accuracy") or _is_mean_over_rows(measure, model, trial):
            measures[name] = measure
        else:
            log.info("'%s' is no mean over single rows, so it stays out of the shared scores", name)
    return measures


def _is_mean_over_rows(metric: Measure, model: PreparedModel, trial: Batch) -> bool:
    """Tried on made-up outputs and targets, so that all peers decide alike."""
    count = 32
    random = torch.Generator().manual_seed(0)

    def drawn(like: Tensor, labels: bool) -> Tensor:
        values = torch.randn(count, *like.shape[1:], generator=random)
        return (values > 0 if labels else values).to(like)

    try:
        with warnings.catch_warnings(), model.isolated():
            warnings.simplefilter("ignore")
            output = tree_map_only(Tensor, partial(drawn, labels=False), model.output(trial))
            target = tree_map_only(Tensor, partial(drawn, labels=True), trial.target)
            rows = (
                tree_map_only(
                    Tensor, partial(torch.narrow, dim=0, start=i, length=1), (output, target)
                )
                for i in range(count)
            )
            mean = sum(float(metric(*row)) for row in rows) / count
            return math.isclose(mean, float(metric(output, target)), rel_tol=1e-4, abs_tol=1e-6)
    except Exception:
        return False
