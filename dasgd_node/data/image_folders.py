"""A folder of pictures a peer, with one subfolder a class."""

import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.files import FileSource
from dasgd_node.data.hub import ModelFiles
from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.people import Identities, fingerprints
from dasgd_node.data.source import Examples
from dasgd_node.data.targets import Target
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.data import Augmentation
from dasgd_node.topology.model import BUILT_IN_MODELS, TORCHVISION_MODELS, Model
from dasgd_node.topology.schema import Topology

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
CACHE_BYTES = 1 << 30
# Below this many pixels, handing an image to a thread takes longer than decoding it.
THREADED_PIXELS = 64 * 64
_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}
# Images decoded before any peer is awaited. The rest are read as training reaches them.
INSPECTED = 200
EXCERPT_BYTES = 4096
# ImageNet's scale, which pretrained models expect and which serves any other as well.
SCALES = {3: ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]), 1: ([114.5], [57.6])}
IMAGENET_SIDE = 224
BUILT_IN_SIDE = 64
_PARTS = ("train", "training"), ("test", "testing", "val", "valid", "validation")


def entries(folder: str | Path) -> list[os.DirEntry[str]]:
    """A folder's content by name, without what operating systems leave there."""
    try:
        with os.scandir(folder) as listing:
            found = [e for e in listing if not e.name.startswith(".") and e.name not in _LITTER]
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    return sorted(found, key=lambda entry: entry.name)


def is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def image_files(folder: str | Path) -> Iterator[str]:
    """The images in a folder and below it."""
    for entry in entries(folder):
        if entry.is_dir():
            yield from image_files(entry.path)
        elif is_image(entry.name):
            yield entry.path


def class_folders(folder: Path, warn: Callable[[str], None]) -> tuple[list[str], pa.Array]:
    """The images in a folder's subfolders, and the name of the subfolder that holds each."""
    listing = entries(folder)
    classes = {entry.name: list(image_files(entry.path)) for entry in listing if entry.is_dir()}
    files = [file for members in classes.values() for file in members]
    if not files:
        raise InputError(f"{folder} has no images in class folders, such as cat/1.jpg")
    if loose := [entry.name for entry in listing if is_image(entry.name) and entry.is_file()]:
        warn(f"{folder}: {len(loose)} images in no class folder are left out ({loose[0]})")
    names = [os.fsencode(name).decode(errors="replace").strip() for name in classes]
    members = np.repeat(np.arange(len(names)), list(map(len, classes.values())))
    return files, pa.array(names).take(members)


@contextmanager
def opened(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        why = "it is damaged, or in a format that Pillow does not read" if unknown else error
        raise InputError(f"cannot read the image {file}: {why}; replace or remove it") from None


def decode(
    file: str,
    height: int,
    width: int,
    channels: int,
    resize: str = "bilinear",
    bits: int | None = None,
) -> np.ndarray:
    """Upright, on white where it is transparent, and stretched to (height, width, channels).

    White is 255. A grey picture of which `bits` are in use keeps its levels, as fractions.
    """
    with opened(file) as image:
        _load_upright(image, 2 * max(height, width))
        if _is_deep(image):
            # Pillow's own conversion clips 16 bits to 8.
            levels = np.asarray(image)
            if bits:
                image = Image.fromarray(levels.astype(np.float32) * (255 / (2**bits - 1)))
            else:
                image = Image.fromarray((levels // 257).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        if image.mode != "F":
            image = image.convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(image.resize((width, height), Image.Resampling[resize.upper()]))
    return np.broadcast_to(pixels.reshape(height, width, -1), (height, width, channels))


def _load_upright(image: Image.Image, least_side: int) -> None:
    # A JPEG decodes several times faster at a fraction of its size.
    image.draft(None, (least_side, least_side))
    ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "F":
        raise ValueError("its pixels are floating-point numbers, which belong in an .npz file")


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I")


def _measure(file: str) -> tuple[int, int, int]:
    """A picture's upright height and width, and the bits in use if it can have over 8, or 0."""
    with opened(file) as image:
        short, long = sorted(image.size)
        _load_upright(image, 64)
        bits = max(int(np.asarray(image).max()).bit_length(), 8) if _is_deep(image) else 0
        # Cameras and scanners have 10, 12, 14 or 16 bits, and need not reach the top one.
        bits += bits % 2
        return (long, short, bits) if image.height > image.width else (short, long, bits)


class ImageFiles:
    """Image files, decoded when first asked for. As many as fit in the cache stay decoded."""

    def __init__(
        self,
        files: Sequence[str],
        targets: Tensor,
        encoding: ArrayEncoding,
        augment: Augmentation | None = None,
        workers: int | None = None,
    ) -> None:
        self._files, self._targets = files, targets
        self._encoding, self._augment = encoding, augment
        channels, height, width = encoding.arranged(torch.empty(0, *encoding.shape)).shape[1:]
        options: dict[str, Any] = {"height": height, "width": width, "channels": channels}
        options |= {"resize": encoding.resize, "bits": encoding.bits}
        self._decode = partial(decode, **options)
        self._room = CACHE_BYTES
        self._cache: dict[int, np.ndarray] = {}
        if workers is None:
            workers = torch.get_num_threads() if height * width >= THREADED_PIXELS else 0
        self._map = ThreadPoolExecutor(workers, "dasgd-images").map if workers > 1 else map

    def __len__(self) -> int:
        return len(self._files)

    def take(self, rows: np.ndarray, training: bool) -> list[Tensor]:
        wanted, encoding = rows.tolist(), self._encoding
        new = [row for row in wanted if row not in self._cache]
        fresh = dict(zip(new, self._map(self._decode, [self._files[r] for r in new]), strict=True))
        if (needed := sum(pixels.nbytes for pixels in fresh.values())) <= self._room:
            self._cache |= fresh
            self._room -= needed
        pixels = np.stack([fresh[row] if row in fresh else self._cache[row] for row in wanted])
        stored = torch.from_numpy(pixels)
        if encoding.white != 255:
            stored = stored * ((encoding.white or 255) / 255)
        stored = stored.movedim(-1, 1) if encoding.channel == "first" else stored
        stored = stored.reshape(-1, *encoding.shape)
        return [encoding.inputs(stored, training, self._augment), self._targets[rows]]


@dataclass
class FolderContent:
    digest: str
    target: Target
    identities: Identities
    files: list[str]
    # The median height and width.
    size: tuple[int, int]
    # The most bits in use among the pictures that have over 8, or 0.
    bits: int


@dataclass(frozen=True)
class Pretraining:
    """How pictures were read for a model's published weights, with white as 1."""

    size: list[int]
    channels: int
    mean: list[float]
    deviation: list[float]
    resize: str | None

    def encoding(self, size: Sequence[int] | None, channels: int | None) -> ArrayEncoding:
        channels = channels or (1 if self.channels == 1 else 3)
        mean, deviation = (
            [255 * v for v in (part if len(part) == channels else [fmean(part)] * channels)]
            for part in (self.mean, self.deviation)
        )
        return ArrayEncoding(
            shape=[*(size or self.size), channels],
            channel="last",
            mean=mean,
            deviation=deviation,
            white=255,
            resize="bicubic" if self.resize == "bicubic" else "bilinear",
        )


class ImageFolderSource(FileSource[FolderContent, ArrayEncoding]):
    encoding_type = ArrayEncoding

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        self.task = "classification"
        train, test = train_and_test(topology.resolve(str(self.spec.path)))
        if train:
            self.spec = self.spec.model_copy(update={"path": train, "test": self.spec.test or test})
        self.read_both(self._read)

    def agree_on_inputs(self, gate: Gate, counter: NoisyCounter | None) -> ArrayEncoding:
        if counter:
            # The pictures' own sizes and depths are not public.
            name = self.topology.model.name
            side = 28 if name == "mnist-cnn" else 32 if name in BUILT_IN_MODELS else IMAGENET_SIDE
            usual, bits = np.array([side, side]), 16
        else:
            own = *self.train.size, self.train.bits
            measures = np.array(list(gate.share(Fact.SIZES, own, tuple[int, int, int]).values()))
            usual, bits = np.median(measures[:, :2], axis=0), int(measures[:, 2].max())
        if pretraining := self._pretraining():
            encoding = pretraining.encoding(self.spec.image_size, self.spec.channels)
        else:
            size = self.spec.image_size or _size_for(self.topology.model, usual)
            mean, deviation = SCALES[channels := self.spec.channels or 3]
            encoding = ArrayEncoding(
                shape=[*size, channels], channel="last", mean=mean, deviation=deviation, white=255
            )
        encoding.bits = bits or None
        return encoding

    def examples(
        self, content: FolderContent, rows: np.ndarray, targets: Tensor, encoding: ArrayEncoding
    ) -> Examples:
        files = [content.files[row] for row in rows.tolist()]
        return ImageFiles(files, targets, encoding, self.spec.augment, self.spec.workers)

    def continued(
        self, earlier: ArrayEncoding, inputs: ArrayEncoding, grows: bool
    ) -> ArrayEncoding:
        """Pictures can be given any size, so the earlier one stands unless a key is set."""
        free = not (self.spec.image_size or self.spec.channels)
        if free and (earlier.channel, earlier.white) == (inputs.channel, inputs.white):
            return earlier
        return super().continued(earlier, inputs, grows)

    def _pretraining(self) -> Pretraining | None:
        model = self.topology.model
        if model.from_hub:
            files = ModelFiles.find(model, self.topology.folder)
            (channels, *size), mean, deviation = files.image_inputs()
            resize = files.config.get("pretrained_cfg", files.config).get("interpolation")
            return Pretraining(size, channels, mean, deviation, resize)
        if model.name not in TORCHVISION_MODELS or not (model.pretrained or model.weights):
            return None
        from torchvision.models import get_model_weights

        published: Any = get_model_weights(model.name)
        # A file that was downloaded by hand is known by its name.
        by_file = {weights.url.rpartition("/")[2]: weights for weights in published}
        weights = by_file.get(Path(model.weights).name) if model.weights else published.DEFAULT
        if weights is None:
            return None
        stated = weights.transforms()
        size = [stated.crop_size[0]] * 2
        return Pretraining(size, 3, stated.mean, stated.std, stated.interpolation.value)

    def _read(self, folder: Path, training: bool) -> FolderContent:
        files, labels = class_folders(folder, partial(self.log, level=logging.WARNING))
        digest, measures = hashlib.sha256(), []
        start = len(str(folder))
        digest.update(os.fsencode("\n".join(file[start:] for file in files).replace(os.sep, "/")))
        for place in np.unique(np.linspace(0, len(files) - 1, INSPECTED).astype(int)):
            measures.append(_measure(files[place]))
            digest.update(Path(files[place]).read_bytes())
        target = Target(str(folder), labels, None)
        height, width, _ = np.median(measures, axis=0).astype(int).tolist()
        bits = max(bits for *_, bits in measures)
        identities = Identities.by_position(len(files))
        if training:
            identities = Identities.of([fingerprints(map(_excerpt, files))])
        return FolderContent(digest.hexdigest(), target, identities, files, (height, width), bits)


def _excerpt(file: str) -> bytes:
    """A file's size and middle, which tell it from others without reading all of it."""
    try:
        with open(file, "rb", buffering=0) as stream:
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(0, size - EXCERPT_BYTES) // 2)
            return size.to_bytes(8, "big") + stream.read(EXCERPT_BYTES)
    except OSError as error:
        raise InputError(f"cannot read the image {file}: {error.strerror}") from None


def train_and_test(root: Path) -> tuple[str | None, str | None]:
    """The folders in `root` that hold class folders to train on and to test on, if it has any."""
    folders = [entry for entry in entries(root) if entry.is_dir()]
    parts = {e.name.lower(): e.path for e in folders if _is_a_part(e.name.lower(), e.path)}
    train, test = (next((parts[n] for n in names if n in parts), None) for names in _PARTS)
    return train, test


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
    if name in TORCHVISION_MODELS and (model.weights or "vit" in name):
        return [IMAGENET_SIDE] * 2
    longest = BUILT_IN_SIDE if name in BUILT_IN_MODELS else IMAGENET_SIDE
    pools_often = name in TORCHVISION_MODELS or name.startswith("cifar")
    shortest = 64 if name == "alexnet" else 32 if pools_often else 1
    return np.rint(usual * min(1, longest / usual.max())).clip(shortest).astype(int).tolist()
