"""A folder of pictures a peer, with one subfolder a class."""

import hashlib
import logging
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from torch import Tensor

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.files import FileSource
from dasgd_node.data.pictures import Pictures, decode, entries, image_files, is_image, opened
from dasgd_node.data.source import Examples
from dasgd_node.data.targets import Target
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.model import BUILT_IN_MODELS, TORCHVISION_MODELS, Model
from dasgd_node.topology.schema import Topology

# Images decoded before any peer is awaited. The rest are read as training reaches them.
INSPECTED = 200
# ImageNet's scale, which pretrained models expect and which serves any other as well.
SCALES = {3: ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]), 1: ([114.5], [57.6])}
IMAGENET_SIDE = 224
BUILT_IN_SIDE = 64
_PARTS = ("train", "training"), ("test", "testing", "val", "valid", "validation")


@dataclass
class HeldFolder:
    digest: str
    target: Target
    files: list[str]
    # The median height and width.
    size: tuple[int, int]


class ImageFolderSource(FileSource[HeldFolder, ArrayEncoding]):
    encoding_type = ArrayEncoding

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        self.task = "classification"
        root = topology.resolve(str(self.spec.path))
        folders = [entry for entry in entries(root) if entry.is_dir()]
        parts = {e.name.lower(): e.path for e in folders if _is_a_part(e.name.lower(), e.path)}
        train, test = (next((parts[n] for n in names if n in parts), None) for names in _PARTS)
        if train:
            self.spec = self.spec.model_copy(update={"path": train, "test": self.spec.test or test})
        self.read_both(self._read)

    def agree_on_inputs(self, gate: Gate) -> ArrayEncoding:
        usual = np.median(
            list(gate.share(Fact.SIZES, self.train.size, tuple[int, int]).values()), axis=0
        )
        size = self.spec.image_size or _size_for(self.topology.model, usual)
        mean, deviation = SCALES[channels := self.spec.channels or 3]
        return ArrayEncoding(
            shape=[*size, channels], channel="last", mean=mean, deviation=deviation, white=255
        )

    def examples(
        self, held: HeldFolder, rows: np.ndarray, targets: Tensor, encoding: ArrayEncoding
    ) -> Examples:
        files = [held.files[row] for row in rows.tolist()]
        return Pictures(files, targets, encoding, self.spec.augment, self.spec.workers)

    def _read(self, folder: Path) -> HeldFolder:
        listing = entries(folder)
        classes = {entry.name: list(image_files(entry.path)) for entry in listing if entry.is_dir()}
        files = [file for members in classes.values() for file in members]
        if not files:
            raise InputError(f"{folder} has no images in class folders, such as cat/1.jpg")
        if loose := [entry.name for entry in listing if is_image(entry.name) and entry.is_file()]:
            message = f"{folder}: {len(loose)} images in no class folder are left out ({loose[0]})"
            self.say(message, logging.WARNING)
        digest, sizes = hashlib.sha256(), []
        start = len(str(folder))
        digest.update(os.fsencode("\n".join(file[start:] for file in files).replace(os.sep, "/")))
        for place in np.unique(np.linspace(0, len(files) - 1, INSPECTED).astype(int)):
            decode(files[place], 8, 8, 3)
            digest.update(Path(files[place]).read_bytes())
            with opened(files[place]) as image:
                sizes.append((image.height, image.width))
        names = [os.fsencode(name).decode(errors="replace").strip() for name in classes]
        members = np.repeat(np.arange(len(names)), list(map(len, classes.values())))
        target = Target(str(folder), pa.array(names).take(members), None)
        height, width = np.median(sizes, axis=0).astype(int).tolist()
        return HeldFolder(digest.hexdigest(), target, files, (height, width))


def _is_a_part(name: str, folder: str) -> bool:
    """Whether it holds class folders. `train` may be a class itself, and `test` have no labels."""
    if not any(name in names for names in _PARTS):
        return False
    listing = entries(folder)
    return any(e.is_dir() for e in listing) and not any(is_image(e.name) for e in listing)


def _size_for(model: Model, usual: np.ndarray) -> list[int]:
    """The images' own size, within what the model can take and a CPU can afford."""
    name = model.name or ""
    if name == "inception_v3":
        return [299, 299]
    if name in TORCHVISION_MODELS and (model.pretrained or model.weights or "vit" in name):
        return [IMAGENET_SIDE] * 2
    longest = BUILT_IN_SIDE if name in BUILT_IN_MODELS else IMAGENET_SIDE
    pools_often = name in TORCHVISION_MODELS or name.startswith("cifar")
    shortest = 64 if name == "alexnet" else 32 if pools_often else 1
    return np.rint(usual * min(1, longest / usual.max())).clip(shortest).astype(int).tolist()
