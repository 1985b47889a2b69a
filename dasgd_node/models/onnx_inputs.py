"""What an ONNX file takes, and its preprocessing as torch operations."""

import datetime
import math
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor, nn

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.columns import MISSING
from dasgd_node.data.table_encoding import BUCKETS, Feature, TableEncoding
from dasgd_node.data.words import PAIRED, Categorical

# Beyond so many deviations from zero, single precision would blur a feature's values.
FAR_FROM_ZERO = 100
# The codes of a word that is no category, and of a missing one.
UNSEEN, GAP = -1, -2
_EPOCH = datetime.date(1970, 1, 1)


@dataclass(frozen=True)
class Port:
    """One input of the file. Where it takes words, `codes` are the numbers that stand for them."""

    name: str
    dtype: type
    meaning: str
    shape: list[int] = field(default_factory=list)
    codes: dict[str, int] | None = None


class ArrayInputs(nn.Module):
    """One input, of samples as the run stored them."""

    def __init__(self, encoding: ArrayEncoding, dtype: torch.dtype) -> None:
        super().__init__()
        self._encoding = encoding
        scales = zip(encoding.mean, encoding.deviation, strict=True)
        blurred = any(abs(mean) > FAR_FROM_ZERO * deviation for mean, deviation in scales)
        stored = torch.empty(0, dtype=torch.float64 if blurred else dtype).numpy().dtype.type
        meaning = "samples as the run stored them"
        if encoding.white:
            meaning = f"pictures from 0 to {encoding.white:g}, resized with {encoding.resize}"
        self.groups = [[Port("input", stored, meaning, encoding.shape)]]

    def forward(self, stored: Tensor) -> Tensor:
        return self._encoding.standardised(stored, stored.dtype)

    def made_up(self, count: int) -> tuple[Any, dict[str, np.ndarray]]:
        """Samples as `predict` takes them, and as the file does."""
        ((port,),), encoding = self.groups, self._encoding
        random, shape = np.random.RandomState(0), (count, *port.shape)
        values: np.ndarray
        if encoding.white or port.dtype is np.int64:
            values = random.randint(int(encoding.white or 1) + 1, size=shape).astype(port.dtype)
        else:
            values = random.standard_normal(shape).astype(port.dtype)
            if encoding.mean:
                by_channel = encoding.arranged(torch.from_numpy(values)).movedim(1, -1).numpy()
                by_channel[:] = by_channel * encoding.deviation + encoding.mean
        return values, {port.name: values}


class TableInputs(nn.Module):
    """One input a column. `forward` takes the numbers side by side, and then the words' codes."""

    def __init__(self, encoding: TableEncoding) -> None:
        super().__init__()
        self._encoding, features = encoding, encoding.columns
        self._numeric = [feature for feature in features if feature.kind != "category"]
        self._worded = [feature for feature in features if feature.kind == "category"]
        self.groups = [
            list(map(self._port, part)) for part in (self._numeric, self._worded) if part
        ]
        scales = [(f.mean, f.deviation, f.limit or math.inf) for f in self._numeric]
        self._scales = torch.tensor(scales, dtype=torch.float64).reshape(-1, 3).T.contiguous()
        self._marks = []
        for mark in encoding.missing or []:
            with suppress(ValueError):
                self._marks.append(torch.tensor(float(mark), dtype=torch.float64))
        buckets = np.arange(BUCKETS)
        self._slots = [torch.tensor(f.slots_of(buckets)) for f in self._worded if f.spare]
        # `forward` lays out all numbers, all their gaps, and each word's inputs in turn.
        count = len(self._numeric)
        order: list[int] = []
        numbers, words = 0, 2 * count
        for feature in features:
            if feature.kind == "category":
                order += range(words, words := words + feature.width)
            else:
                order += [numbers, count + numbers][: feature.width]
                numbers += 1
        self._order = torch.tensor(order)

    def forward(self, *groups: Tensor) -> Tensor:
        parts, slots = [], iter(self._slots)
        if self._numeric:
            numbers, (mean, deviation, limit) = groups[0], self._scales
            gaps = numbers.isnan()
            for mark in self._marks:
                gaps = gaps | (numbers == mark)
            values = ((numbers - mean) / deviation).minimum(limit).maximum(-limit)
            parts += [values.where(~gaps, torch.zeros_like(mean)), gaps]
        for place, feature in enumerate(self._worded):
            codes = groups[-1][:, place, None]
            if feature.spare:
                codes = next(slots)[codes]
            known = range(feature.width - feature.flags_missing)
            parts.append(codes == torch.tensor([*known, *[GAP] * feature.flags_missing]))
        return torch.cat([part.double() for part in parts], 1).index_select(1, self._order)

    def made_up(self, count: int) -> tuple[Any, dict[str, np.ndarray]]:
        """Rows with gaps, far values and new words, for `predict` and for the file."""
        random = np.random.RandomState(0)
        typed: dict[str, list[Any]] = {}
        fed = {}
        for feature in self._numeric:
            spread = random.standard_normal(count) * random.choice([1, 10], count)
            values = feature.mean + feature.deviation * spread
            values[random.rand(count) < 0.2] = np.nan
            typed[feature.name] = values.tolist()
            if feature.kind == "date":
                values = values.round().clip(-300_000, 300_000)
                typed[feature.name] = [
                    None if math.isnan(day) else str(_EPOCH + datetime.timedelta(day))
                    for day in values
                ]
            fed[feature.name] = values
        for feature in self._worded:
            words = random.choice([*feature.categories, "", "a new word"], count).tolist()
            typed[feature.name], fed[feature.name] = words, np.array(words, object)
            if feature.spare:
                hashed = Categorical.of(pa.array(words))
                fed[feature.name] = hashed.buckets(BUCKETS, self._encoding.match_case)
        rows = [dict(zip(typed, row, strict=True)) for row in zip(*typed.values(), strict=True)]
        return rows, fed

    def _port(self, feature: Feature) -> Port:
        if feature.spare:
            return Port(feature.name, np.int64, "the word's `bucket`, from docs/predicting.md")
        if feature.kind != "category":
            unit = "days since 1970" if feature.kind == "date" else "a number"
            return Port(feature.name, np.float64, f"{unit}, or NaN")
        missing, known = self._encoding.missing, feature.categories
        words = Categorical.of(pa.array(_spellings([*known, *sorted(PAIRED)])))
        places = words.places_in(known, self._encoding.match_case).tolist()
        codes = {word: at for word, at in zip(words.spellings, places, strict=True) if at >= 0}
        codes |= dict.fromkeys(_spellings(["", *(MISSING if missing is None else missing)]), GAP)
        return Port(feature.name, np.object_, "a category, or ''", codes=codes)


def _spellings(words: list[str]) -> list[str]:
    """ONNX compares words byte for byte, so it is given each in the usual cases."""
    cases = (str, str.lower, str.upper, str.title, str.capitalize)
    return list(dict.fromkeys(case(word) for word in words for case in cases))
