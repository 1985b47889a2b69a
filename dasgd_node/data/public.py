"""Public data sets, shared out among the peers."""

import gzip
import os
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from torch import Tensor

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.people import own_rows
from dasgd_node.data.source import Arrays, LocalData, PreparedSource, Source
from dasgd_node.errors import InputError, blaming
from dasgd_node.topology.data import Data

# Each channel's mean and standard deviation over the training images, in stored units.
SCALES = {
    "digits": ((4.9,), (6.0,)),
    "mnist": ((33.3,), (78.6,)),
    "fashion-mnist": ((72.9,), (90.0,)),
    "cifar10": ((125.3, 123.0, 113.9), (63.0, 62.1, 66.7)),
    "cifar100": ((129.3, 124.1, 112.4), (68.2, 65.4, 70.4)),
    "mushrooms": ((0.0,), (1.0,)),
}
_TORCHVISION = {
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
}


@dataclass(frozen=True)
class Split:
    """All labels, and a reader for some of the rows, so a peer decodes only its own."""

    labels: np.ndarray
    read: Callable[[np.ndarray], np.ndarray]
    classes: list[str] | None = None

    def tensors(self, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        stored = torch.from_numpy(self.read(rows))
        labels = torch.from_numpy(self.labels[rows]).long()
        return stored[..., None] if stored.ndim == 3 else stored, labels


def public_source(spec: Data, path: Path, seed: int, index: int, count: int) -> Source:
    """Peer `index`'s shard of the training set, and an equal slice of the test set."""
    name = str(spec.name)
    with blaming(f"cannot read {name} from {path}"):
        train, test = _splits(name, path)
        own = train.tensors(own_rows(train.labels, spec, seed, index, count))
        tested = test.tensors(np.arange(index, len(test.labels), count))
    encoding = _encoding(name, list(own[0].shape[1:]))
    prepare = partial(encoding.inputs, augment=spec.augment)
    classes = train.classes or list(map(str, range(train.labels.max() + 1)))
    data = LocalData(Arrays(own, prepare), Arrays(tested, prepare), len(classes))
    return PreparedSource(data, {"inputs": encoding.model_dump(mode="json"), "classes": classes})


def _encoding(name: str, shape: list[int]) -> ArrayEncoding:
    mean, deviation = map(list, SCALES[name])
    encoding = ArrayEncoding(shape=shape, mean=mean, deviation=deviation)
    if len(shape) > 1:
        encoding.channel, encoding.white = "last", 16 if name == "digits" else 255
    return encoding


def _splits(name: str, path: Path) -> tuple[Split, Split]:
    if name == "digits":
        from sklearn.datasets import load_digits

        digits = load_digits()
        return _every_fifth_for_testing(digits.images.astype(np.uint8), digits.target)
    if name == "mushrooms":
        return _mushrooms(path / "agaricus-lepiota.data" if path.is_dir() else path)
    if "mnist" in name:
        for folder in (path, path / _TORCHVISION[name] / "raw"):
            if (folder / "t10k-labels-idx1-ubyte.gz").exists():
                return _idx(folder, "train"), _idx(folder, "t10k")
    elif (path / "train").is_dir():
        return _class_folders(path / "train"), _class_folders(path / "test")
    return _torchvision(name, path, train=True), _torchvision(name, path, train=False)


def _every_fifth_for_testing(inputs: np.ndarray, labels: np.ndarray) -> tuple[Split, Split]:
    order = np.random.RandomState(0).permutation(len(labels))
    test, train = np.split(order, [len(order) // 5])
    return Split(labels[train], inputs[train].__getitem__), Split(
        labels[test], inputs[test].__getitem__
    )


def _mushrooms(file: Path) -> tuple[Split, Split]:
    if not file.is_file():
        raise InputError(f"{file} is missing; get it from the UCI repository's Mushroom data set")
    table = np.loadtxt(file, dtype=str, delimiter=",")
    one_hot = np.hstack([column[:, None] == np.unique(column) for column in table.T[1:]])
    return _every_fifth_for_testing(one_hot.astype(np.uint8), (table[:, 0] == "p").astype(int))


def _idx(folder: Path, part: str) -> Split:
    def read(kind: str, header: int) -> np.ndarray:
        packed = (folder / f"{part}-{kind}-ubyte.gz").read_bytes()
        return np.frombuffer(gzip.decompress(packed), np.uint8, offset=header)

    images = read("images-idx3", 16).reshape(-1, 28, 28)
    return Split(read("labels-idx1", 8), images.__getitem__)


def _class_folders(folder: Path) -> Split:
    classes = sorted(entry for entry in folder.iterdir() if entry.is_dir())
    listed = [sorted(map(str, entry.glob("*.png"))) for entry in classes]
    files = [file for members in listed for file in members]

    def read(rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), 32, 32, 3), np.uint8)
        for place, row in enumerate(rows):
            with Image.open(files[row]) as image:
                images[place] = np.asarray(image.convert("RGB"))
        return images

    return Split(
        np.repeat(np.arange(len(classes)), list(map(len, listed))),
        read,
        [entry.name for entry in classes],
    )


def _torchvision(name: str, root: Path, train: bool) -> Split:
    from torchvision import datasets

    root.mkdir(parents=True, exist_ok=True)
    writable = os.access(root, os.W_OK)
    # Local peers start together, and only one of them should download.
    with FileLock(root / ".download.lock", timeout=3600) if writable else nullcontext():
        dataset = getattr(datasets, _TORCHVISION[name])(str(root), train=train, download=writable)
    classes = None if "mnist" in name else dataset.classes
    return Split(np.asarray(dataset.targets), np.asarray(dataset.data).__getitem__, classes)
