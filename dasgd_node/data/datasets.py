"""The user's own Dataset, DataLoader, stream or arrays."""

import itertools
import pickle
import shutil
import tempfile
import weakref
from array import array
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

from dasgd_node.data.people import Identities, array_keys
from dasgd_node.data.source import Arrays, Examples, LocalData, PreparedSource, Source
from dasgd_node.data.workers import Workers, pack
from dasgd_node.errors import InputError, blaming

_FORMS = "a Dataset, a DataLoader, (inputs, targets) or (train, test)"
MAX_SAMPLES = 20_000_000
# The share of the free disk space that a stream may take.
DISK_SHARE = 0.5


@dataclass(frozen=True)
class MapDataset:
    """Any map-style Dataset."""

    dataset: Any
    collate: Callable[[list[Any]], Any] = default_collate

    def __len__(self) -> int:
        return len(self.dataset)

    def take(self, rows: np.ndarray, training: bool) -> Any:
        if many := getattr(self.dataset, "__getitems__", None):
            return self.collate(many(rows.tolist()))
        return self.collate([self.dataset[row] for row in rows.tolist()])


@dataclass(frozen=True)
class _SparseArrays:
    """Arrays of which some are SciPy's sparse ones. Only a batch's rows are made dense."""

    parts: list[Any]

    def __len__(self) -> int:
        return int(self.parts[0].shape[0])

    def __getitems__(self, rows: list[int]) -> list[tuple[Tensor, ...]]:
        taken = (part[rows] for part in self.parts)
        dense = (p if isinstance(p, Tensor) else _tensor(p.toarray() * 1.0) for p in taken)
        return list(zip(*dense, strict=True))


class _GivenSource(PreparedSource):
    def close(self) -> None:
        for examples in (self.data.train, self.data.test):
            if isinstance(examples, Workers):
                examples.close()


def given_source(given: Any, workers: int | None = None, limit: int | None = None) -> Source:
    """A source from what a data factory returns. `workers` overrides a DataLoader's own."""
    paired = isinstance(given, tuple) and len(given) == 2 and not _are_arrays(given)
    train, test = given if paired else (given, None)
    with blaming("cannot read the data"):
        tested = None if test is None else _examples(test, workers, None)
        trained = _examples(train, workers, limit)
        return _GivenSource(LocalData(trained, tested, identities=_identities(trained)))


def _identities(examples: Examples) -> Identities | None:
    """Only arrays are searched for copies. A Dataset may be too large, or differ at each read."""
    if not isinstance(examples, Arrays) or not len(examples):
        return None
    if any(tensor.layout != torch.strided for tensor in examples.tensors):
        return None
    tensors = (t.float() if t.dtype == torch.bfloat16 else t for t in examples.tensors)
    return Identities.of([keys for t in tensors for keys in array_keys(t.numpy(force=True))])


def _are_arrays(given: Any) -> bool:
    return isinstance(given, tuple) and all(
        hasattr(part, "__array__") or _is_sparse(part) for part in given
    )


def _is_sparse(array: Any) -> bool:
    return hasattr(array, "tocsr")


def _tensor(array: Any) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if (values := np.asarray(array)).dtype.kind not in "biuf":
        raise InputError("arrays must hold numbers; for words, save a CSV file and pass its path")
    return torch.from_numpy(values.copy())


def _examples(given: Any, workers: int | None, limit: int | None) -> Examples:
    dataset, collate, init = given, default_collate, None
    if isinstance(given, DataLoader):
        dataset, collate, init = _sampled(given), given.collate_fn, given.worker_init_fn
        workers = given.num_workers if workers is None else workers
    elif _are_arrays(given):
        if len(lengths := {np.shape(part)[0] for part in given}) > 1:
            raise InputError(f"the inputs and targets differ in length: {sorted(lengths)}")
        parts = [part.tocsr() if _is_sparse(part) else _tensor(part) for part in given]
        dataset = _SparseArrays(parts) if any(map(_is_sparse, parts)) else TensorDataset(*parts)
    if isinstance(dataset, str | Mapping) or hasattr(dataset, "__array__"):
        raise InputError(f"data must be {_FORMS}, not {type(dataset).__name__}")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        if not isinstance(dataset, Iterable):
            raise InputError(f"data must be {_FORMS}, not {type(dataset).__name__}")
        return MapDataset(CachedStream(dataset, limit), collate)
    if limit and limit < len(dataset):
        dataset = Subset(
            dataset, np.random.RandomState(0).permutation(len(dataset))[:limit].tolist()
        )
    if collate is default_collate and type(dataset) is TensorDataset:
        return Arrays(dataset.tensors)
    if collate is default_collate and type(dataset) is Subset:  # noqa: SIM102
        if type(dataset.dataset) is TensorDataset:
            return Arrays(dataset.dataset[torch.as_tensor(dataset.indices, dtype=torch.int64)])
    examples = MapDataset(dataset, collate)
    return Workers(examples, workers, init) if workers else examples


def _sampled(loader: DataLoader[Any]) -> Any:
    """The samples that a loader would yield. The run picks their order and the batch size."""
    if loader.batch_sampler is None:
        raise InputError("a DataLoader with batch_size=None yields whole batches; pass samples")
    sampler = getattr(loader.batch_sampler, "sampler", None)
    plain = type(sampler) in (data.SequentialSampler, data.RandomSampler)
    if plain or isinstance(loader.dataset, IterableDataset):
        return loader.dataset
    if isinstance(sampler, data.WeightedRandomSampler):
        raise InputError("a run draws all samples equally often; put the weights in the loss")
    drawn = sampler if sampler is not None else (r for rows in loader.batch_sampler for r in rows)
    return Subset(loader.dataset, sorted(set(map(int, drawn))))


class CachedStream:
    """Shuffling, holding out and resuming all need samples by number, which a stream lacks."""

    def __init__(self, stream: Iterable[Any], limit: int | None) -> None:
        self._file = tempfile.TemporaryFile(prefix="dasgd-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._starts = array("q")
        room = DISK_SHARE * shutil.disk_usage(folder := tempfile.gettempdir()).free
        for sample in itertools.islice(stream, limit):
            self._starts.append(self._file.tell())
            self._file.write(pack(sample))
            if len(self._starts) > MAX_SAMPLES or self._starts[-1] > room:
                raise InputError(
                    f"the stream has over {MAX_SAMPLES:,} samples or would fill {folder}; "
                    "set data.limit, or point TMPDIR at a larger disk"
                )

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, row: int) -> Any:
        self._file.seek(self._starts[row])
        return pickle.load(self._file)
