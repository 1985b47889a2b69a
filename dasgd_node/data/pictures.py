"""Finding image files and decoding them."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.errors import InputError
from dasgd_node.topology.data import Augmentation

SUFFIXES = (
    *(".png", ".jpg", ".jpeg", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".heic", ".heif"),
)
CACHE_BYTES = 1 << 30
# Below this many pixels, handing an image to a thread takes longer than decoding it.
THREADED_PIXELS = 64 * 64
_LITTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN"}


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


@contextmanager
def opened(file: str) -> Iterator[Image.Image]:
    try:
        with Image.open(file) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, UnidentifiedImageError)
        why = "it is damaged, or in a format that Pillow does not read" if unknown else error
        raise InputError(f"cannot read the image {file}: {why}; replace or remove it") from None


def decode(file: str, height: int, width: int, channels: int) -> np.ndarray:
    """Upright, on white where it is transparent, and stretched to (height, width, channels)."""
    with opened(file) as image:
        # A JPEG decodes several times faster at a fraction of its size.
        image.draft(None, (2 * max(height, width),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "F":
            raise ValueError("its pixels are floating-point numbers, which belong in an .npz file")
        if image.mode.startswith("I"):
            # Pillow's own conversion clips 16 bits to 8.
            image = Image.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("L" if channels == 1 else "RGB")
        pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
    return pixels.reshape(height, width, channels)


class Pictures:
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
        self._decode = partial(decode, height=height, width=width, channels=channels)
        self._room = CACHE_BYTES // (channels * height * width)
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
        if len(self._cache) + len(fresh) <= self._room:
            self._cache |= fresh
        pixels = np.stack([fresh[row] if row in fresh else self._cache[row] for row in wanted])
        stored = torch.from_numpy(pixels)
        if encoding.white != 255:
            stored = stored * ((encoding.white or 255) / 255)
        stored = stored.movedim(-1, 1) if encoding.channel == "first" else stored
        stored = stored.reshape(-1, *encoding.shape)
        return [encoding.inputs(stored, training, self._augment), self._targets[rows]]
