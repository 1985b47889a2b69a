"""A NumPy archive a peer."""

import hashlib
import zipfile
import zlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.files import FileSource
from dasgd_node.data.moments import FEWEST_PEOPLE, LIMIT, Moments, noisy_scales
from dasgd_node.data.noisy_counts import INPUTS_SHARE, NoisyCounter
from dasgd_node.data.people import Identities, array_keys
from dasgd_node.data.source import Arrays, Examples
from dasgd_node.data.spec import by_number
from dasgd_node.data.targets import Target
from dasgd_node.data.words import text_keys
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.model import BUILT_IN_MODELS, TORCHVISION_MODELS
from dasgd_node.topology.schema import Topology

MAX_BYTES = 16 << 30
# The values from which the scale is estimated.
SCALE_VALUES = 4_000_000
# The same under privacy, for each sample and channel.
VALUES_A_SAMPLE = 64
INPUTS = ("x", "inputs", "images", "features", "data", "arr_0")
TARGETS = ("y", "targets", "target", "labels", "label", "arr_1")


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an .npz file by their names in lower case. An .npy file's one is `x`."""
    try:
        if isinstance(loaded := np.load(path, allow_pickle=False), np.ndarray):
            return {"x": loaded}
        with loaded:
            if sum(member.file_size for member in loaded.zip.infolist()) > MAX_BYTES:
                raise InputError(f"{path} unpacks to over {MAX_BYTES >> 30} GiB; use a factory")
            return {name.lower(): loaded[name] for name in loaded}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise InputError(
            f"{path} is damaged, is not a NumPy file, or holds Python objects; "
            "save plain arrays with numpy.savez(path, x=inputs, y=targets)"
        ) from None


def pick(arrays: dict[str, np.ndarray], names: tuple[str, ...], part: str) -> np.ndarray | None:
    """The first array called one of `names`, alone or as in `x_train` and `train_images`."""
    forms = ("{0}_{1}", "{1}_{0}") + ("{0}",) * (part == "train")
    keys = (form.format(name.lower(), part) for name in names for form in forms)
    return next((arrays[key] for key in keys if key in arrays), None)


def as_samples(array: np.ndarray, where: str) -> Tensor:
    """Finite numbers, with at least one axis a sample, in a type that torch computes with."""
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise InputError(f"{where} must be samples of numbers, not {array.dtype} {array.shape}")
    if array.dtype.kind == "f" and not (finite := np.isfinite(array)).all():
        sample = finite.reshape(len(array), -1).all(1).argmin()
        raise InputError(f"{where}: sample {sample} holds NaN or infinity")
    if array.dtype not in (np.uint8, np.float32, np.float64):
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
    array = np.require(array, requirements=["C", "W"])
    return torch.from_numpy(array[:, None] if array.ndim == 1 else array)


@dataclass
class NpzContent:
    digest: str
    target: Target
    identities: Identities
    inputs: Tensor


class NpzSource(FileSource[NpzContent, ArrayEncoding]):
    encoding_type = ArrayEncoding

    def __init__(self, topology: Topology, peer_id: str) -> None:
        super().__init__(topology, peer_id)
        arrays = read_arrays(path := topology.resolve(str(self.spec.path)))
        self.train, self.test = self._content(arrays, path, "train"), None
        if self.spec.test:
            arrays = read_arrays(path := topology.resolve(self.spec.test))
        has_test = pick(arrays, INPUTS, "test") is not None
        if self.spec.test or has_test:
            self.test = self._content(arrays, path, "test" if has_test else "train")

    @property
    def target_name(self) -> str:
        name = super().target_name or TARGETS[0]
        return TARGETS[0] if name.lower() in TARGETS else name

    def agree_on_classes(self, gate: Gate, counter: NoisyCounter | None) -> list[str] | None:
        classes = super().agree_on_classes(gate, counter)
        return classes and by_number(classes)

    def agree_on_inputs(self, gate: Gate, counter: NoisyCounter | None) -> ArrayEncoding:
        inputs = self.train.inputs
        own = list(inputs.shape[1:]), inputs.dtype == torch.uint8
        shared = gate.share(Fact.SIZES, own, tuple[list[int], bool])
        for peer, other in shared.items():
            if other != own:
                found = [f"{'bytes' if b else 'numbers'} of shape {s}" for s, b in (own, other)]
                raise InputError(f"samples are {found[0]} at {self.peer_id}, {found[1]} at {peer}")
        shape, in_bytes = own
        encoding = ArrayEncoding(shape=shape)
        model = self.topology.model
        if model.from_hub or model.name in (*BUILT_IN_MODELS, *TORCHVISION_MODELS):
            self._standardise(encoding, gate, counter)
        elif in_bytes:
            encoding.mean, encoding.deviation = [0], [255]
        arranged = encoding.arranged(inputs[:0]).shape
        if len(arranged) != 4 and self.spec.augment not in (None, "none"):
            raise InputError(f"data.augment is for images, not samples of shape {shape}")
        if len(arranged) == 4 and arranged[1] in (1, 3) and in_bytes:
            encoding.white = 255
        return encoding

    def examples(
        self, content: NpzContent, rows: np.ndarray, targets: Tensor, encoding: ArrayEncoding
    ) -> Examples:
        if (shape := list(content.inputs.shape[1:])) != encoding.shape:
            raise InputError(f"{content.target.where} has samples of {shape}, not {encoding.shape}")
        inputs = content.inputs if len(rows) == len(content.inputs) else content.inputs[rows]
        return Arrays((inputs, targets), partial(encoding.inputs, augment=self.spec.augment))

    def _standardise(
        self, encoding: ArrayEncoding, gate: Gate, counter: NoisyCounter | None
    ) -> None:
        inputs, shape = self.train.inputs, encoding.shape
        if len(shape) == 2:
            encoding.channel = "absent"
        elif len(shape) == 3 and shape[2] <= 4 < shape[0]:
            encoding.channel = "last"
        if counter:
            scales = noisy_scales(counter, _channels(encoding.arranged(inputs)), INPUTS_SHARE)
            encoding.mean = [scale.mean for scale in scales]
            encoding.deviation, encoding.limit = [scale.deviation for scale in scales], LIMIT
            return
        # A rare feature's scale needs every row, and a channel's only a few images.
        step = 1 if len(shape) == 1 else max(1, inputs.numel() // SCALE_VALUES)
        people = self.train.identities.linked
        step = min(step, max(1, len(people) // FEWEST_PEOPLE))
        rows = np.flatnonzero(people.of_row % step == 0)
        sample = encoding.arranged(inputs if step == 1 else inputs[rows])
        # Sums run many times faster where each channel's values lie together.
        own = Moments.of(sample.movedim(1, 0).flatten(1).numpy().T, len(people), len(inputs))
        if not (moments := Moments.pooled(gate.share(Fact.MOMENTS, own, Moments).values())).count:
            raise InputError(f"no peer has the {FEWEST_PEOPLE} people that scaling samples takes")
        encoding.mean, encoding.deviation = moments.mean, moments.deviation

    def _content(self, arrays: dict[str, np.ndarray], path: Path, part: str) -> NpzContent:
        names = tuple(self.spec.targets) or TARGETS
        x, y = pick(arrays, INPUTS, part), pick(arrays, names, part)
        if x is None or y is None:
            raise InputError(f"{path} needs arrays `x` and `{names[0]}`; it has {list(arrays)}")
        inputs = as_samples(x, f"the inputs of {path}")
        if y.shape[:1] != x.shape[:1]:
            raise InputError(f"{path} has {len(x)} inputs, but targets of shape {y.shape}")
        digest = hashlib.sha256(inputs.numpy().data)
        digest.update(y.tobytes())
        target, group = self._target(y, f"the target of {path}"), None
        if name := self.spec.group_name:
            group = _group_keys(pick(arrays, (name,), part), len(x), f"`{name}` in {path}")
        identities = Identities.of([*array_keys(inputs.numpy()), *target.columns()], group)
        return NpzContent(digest.hexdigest(), target, identities, inputs)

    def _target(self, y: np.ndarray, where: str) -> Target:
        y = y.ravel() if y.size == len(y) else y
        if y.dtype.kind in "US" and y.ndim == 1:
            return Target(where, pa.array(y.tolist()).cast(pa.string()), None)
        numbers = as_samples(y, where).numpy().reshape(y.shape)
        one_hot = y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all()
        if one_hot and self.task != "regression" and self.topology.training.loss != "bce":
            numbers = y.argmax(1)
        text = pa.array(numbers).cast(pa.string()) if numbers.ndim == 1 else None
        return Target(where, text, numbers, codes=numbers.dtype.kind != "f")


def _channels(arranged: Tensor) -> list[np.ndarray]:
    """Each feature or channel, with the values at the same few places of every sample."""
    values, shape = arranged.numpy(), arranged.shape[2:]
    if shape:
        places = np.random.RandomState(0).permutation(shape.numel())[:VALUES_A_SAMPLE]
        values = values.reshape(*values.shape[:2], -1)[..., places]
    return list(values.swapaxes(0, 1))


def _group_keys(ids: np.ndarray | None, samples: int, where: str) -> np.ndarray:
    if ids is None:
        raise InputError(f"there is no array {where}, which data.group names")
    if ids.size != samples or ids.dtype.kind not in "iufUS":
        raise InputError(
            f"{where} must hold a number or word for each of the {samples} samples, "
            f"not {ids.dtype} {ids.shape}"
        )
    return text_keys(pa.array(ids.ravel().astype(str)))
