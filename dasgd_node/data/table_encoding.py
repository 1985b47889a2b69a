"""One meaning for every column, and the rows as model inputs."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dasgd_node.data.cells import column_key
from dasgd_node.data.columns import MAX_CATEGORIES, ColumnKind, ColumnReader, ColumnSummary
from dasgd_node.data.moments import FEWEST_PEOPLE, LIMIT, WILD_LIMIT, Moments, noisy_scales
from dasgd_node.data.noisy_counts import INPUTS_SHARE, MAX_VALUES, NoisyCounter
from dasgd_node.data.people import NARROW
from dasgd_node.data.problems import Problems, TooLittle
from dasgd_node.data.words import Categorical, places_among, vocabulary
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact

Column = TypeVar("Column", bound=ColumnKind)

BUCKETS = 1024
# The inputs that the words of all other buckets share: few, unless many people have such words.
SPARE_INPUTS = (4, 16)
# Values this many times larger or smaller than an earlier run's are in another unit.
OTHER_UNIT = 20
_HOLDS = {"number": "numbers", "date": "dates", "category": "words"}


class Feature(BaseModel):
    """A standardised value or one input a category, then one more if values may be missing.

    A value is clipped at `limit` under privacy, or if its column has wild cells. Under privacy
    words are hashed: each of `buckets` has an input, and all other words share `spare` more.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    kind: Literal["number", "date", "category"]
    mean: float = 0
    deviation: float = 1
    categories: list[str] = []
    flags_missing: bool = False
    limit: float | None = None
    buckets: list[int] = []
    spare: int = 0

    @property
    def width(self) -> int:
        return (len(self.categories) + len(self.buckets) + self.spare or 1) + self.flags_missing

    def slots_of(self, buckets: np.ndarray) -> np.ndarray:
        slots = len(self.buckets) + np.arange(BUCKETS) % self.spare
        slots[self.buckets] = np.arange(len(self.buckets))
        return slots[buckets]

    def continuing(self, earlier: "Feature", match_case: bool | None) -> "Feature":
        """On the earlier scale, with the earlier categories or buckets and any new ones."""
        if earlier.categories and self.spare:
            # Privacy releases no word that could be added.
            return earlier
        known = places_among(self.categories, earlier.categories, match_case)
        new = [word for word, place in zip(self.categories, known, strict=True) if place < 0]
        changes = {
            "mean": earlier.mean,
            "deviation": earlier.deviation,
            "limit": self.limit or earlier.limit,
            "flags_missing": self.flags_missing or (earlier.flags_missing and not self.spare),
        }
        if not self.spare:
            return self.model_copy(update=changes | {"categories": earlier.categories + new})
        buckets = list(dict.fromkeys(earlier.buckets + self.buckets))
        spare = max(self.spare, earlier.spare)
        return self.model_copy(update=changes | {"buckets": buckets, "spare": spare})

    def sources_in(self, earlier: "Feature", match_case: bool | None) -> list[int]:
        """For each input, the one of `earlier` that the same value would set, or -1."""
        if earlier.spare and self.spare:
            shared = len(earlier.buckets) + np.arange(self.spare) % earlier.spare
            found = [*earlier.slots_of(np.array(self.buckets, np.int64)), *shared]
        elif earlier.spare:
            words = Categorical(self.categories, np.arange(len(self.categories)))
            found = list(earlier.slots_of(words.buckets(BUCKETS, match_case)))
        elif self.kind == "category":
            found = places_among(self.categories, earlier.categories, match_case)
        else:
            found = [0]
        flag = earlier.width - 1 if earlier.flags_missing else -1
        found += [-1] * (self.width - self.flags_missing - len(found)) + [flag] * self.flags_missing
        return list(map(int, found))


@dataclass(frozen=True)
class EncodedRows:
    """Each column sets one input of a row, so one-hot inputs exist only a batch at a time."""

    slots: np.ndarray
    values: np.ndarray
    width: int
    targets: Tensor

    def __len__(self) -> int:
        return len(self.slots)

    def take(self, rows: np.ndarray, training: bool) -> list[Tensor]:
        inputs = np.zeros((len(rows), self.width))
        inputs[np.arange(len(rows))[:, None], self.slots[rows]] = self.values[rows]
        return [torch.from_numpy(inputs), self.targets[rows]]


class TableEncoding(BaseModel):
    kind: Literal["table"] = "table"
    columns: list[Feature]
    missing: list[str] | None = None
    match_case: bool | None = None
    # False where files have no header, so that the columns' names are their positions.
    header: bool | None = None

    @property
    def layout(self) -> object:
        """Equal for two encodings that can read the same data."""
        return [(column_key(feature.name), feature.kind) for feature in self.columns]

    def continuing(self, earlier: "TableEncoding") -> "TableEncoding":
        """This encoding, with each column that `earlier` has too read as it was there."""
        columns = []
        for feature in self.columns:
            if found := earlier.find(feature):
                _require_same_unit(feature, found[0])
            columns.append(feature.continuing(found[0], self.match_case) if found else feature)
        return self.model_copy(update={"columns": columns})

    def sources_in(self, earlier: "TableEncoding") -> list[int]:
        """For each input, the one of `earlier` that the same row would set, or -1."""
        sources = []
        for feature in self.columns:
            old, start = earlier.find(feature) or (None, 0)
            places = feature.sources_in(old, self.match_case) if old else [-1] * feature.width
            sources += [start + place if place >= 0 else -1 for place in places]
        return sources

    def find(self, like: Feature) -> tuple[Feature, int] | None:
        """The feature of the same name and kind, with the place of its first input."""
        start = 0
        for feature in self.columns:
            if (column_key(feature.name), feature.kind) == (column_key(like.name), like.kind):
                return feature, start
            start += feature.width
        return None

    def misfit(self, feature: Feature, reader: ColumnReader) -> str | None:
        """How most of a column's cells fall outside what its feature was made for, if they do."""
        cells = reader.table.column(feature.name)
        if feature.spare:
            known = np.isin(_buckets(reader, feature, self.match_case), feature.buckets or [])
        elif feature.kind == "category":
            words, missing = reader.words(cells)
            known = (words.places_in(feature.categories, self.match_case) >= 0)[
                ~missing[words.codes]
            ]
        else:
            read = reader.quantities(cells, feature.kind)
            if not len(read := read[~np.isnan(read)]) or feature.kind != "number":
                return None
            sizes = math.hypot(read.mean(), read.std()), math.hypot(feature.mean, feature.deviation)
            if read.std() == 0 or feature.deviation == 1 or max(sizes) <= OTHER_UNIT * min(sizes):
                return None
            return (
                f"is about {read.mean():.3g} ± {read.std():.3g} here, and "
                f"{feature.mean:.3g} ± {feature.deviation:.3g} in the run"
            )
        if 2 * known.sum() >= len(known):
            return None
        return f"has categories that the run does not know in {1 - known.mean():.0%} of its cells"

    def rows(self, reader: ColumnReader, rows: np.ndarray, targets: Tensor) -> EncodedRows:
        """A missing number counts as the mean, and an unknown category sets no input."""
        # Columns are written several times faster this way, and only wide rows are read slower.
        order: Literal["F", "C"] = "F" if len(self.columns) <= NARROW else "C"
        slots = np.empty((len(rows), len(self.columns)), np.int32, order)
        values = np.empty_like(slots, np.float64)
        start = 0
        for place, feature in enumerate(self.columns):
            cells = reader.table.column(feature.name)
            if feature.spare:
                gaps, value = np.zeros(1, bool), np.ones(1)
                slot = feature.slots_of(_buckets(reader, feature, self.match_case)[rows])
            elif feature.kind == "category":
                words, missing = reader.words(cells)
                gaps = missing[words.codes[rows]]
                codes = words.places_in(feature.categories, self.match_case)[rows]
                slot, value = codes.clip(0), codes >= 0
            else:
                read = reader.quantities(cells, feature.kind)[rows]
                gaps = np.isnan(read)
                slot, value = np.zeros(1, int), (read - feature.mean) / feature.deviation
                if feature.limit:
                    value = value.clip(-feature.limit, feature.limit)
            slots[:, place] = start + np.where(gaps, feature.width - 1, slot)
            values[:, place] = np.where(gaps, feature.flags_missing, value)
            start += feature.width
        return EncodedRows(slots, values, start, targets)


def _require_same_unit(now: Feature, then: Feature) -> None:
    """A date moves on by nature, and a column that was constant has no unit to compare."""
    if now.kind != "number" or 1.0 in (now.deviation, then.deviation):
        return
    sizes = [math.hypot(feature.mean, feature.deviation) for feature in (now, then)]
    if max(sizes) > OTHER_UNIT * min(sizes):
        raise InputError(
            f"the column '{now.name}' is about {now.mean:.3g} ± {now.deviation:.3g} now, and was "
            f"{then.mean:.3g} ± {then.deviation:.3g} in the run that this one starts from; write "
            "it in that unit, give it another name, or start afresh"
        )


def agree_on_columns(
    peers: Mapping[str, Mapping[str, Column]],
    fit: Callable[[Feature, list[Column]], Feature | str],
) -> tuple[list[Feature], list[str]]:
    """The features in alphabetical order, and each column that is left out with the reason.

    `fit` completes a feature from what its holders told, or says why it is left out.
    """
    features, left_out, problems = [], [], Problems()
    for key in sorted({key for summaries in peers.values() for key in summaries}):
        holders = {peer: summaries[key] for peer, summaries in peers.items() if key in summaries}
        name = next(iter(holders.values())).name
        with problems.noting():
            if isinstance(found := _feature(holders), Feature):
                found = fit(found, list(holders.values()))
            if isinstance(found, Feature) and len(holders) < len(peers):
                lacking = ", ".join(peer for peer in peers if peer not in holders)
                if 2 * len(holders) >= len(peers):
                    raise InputError(
                        f"the column '{name}' is missing at {lacking}; add it there under that "
                        "name, or list it under data.ignore"
                    )
                found = f"only at {', '.join(holders)}"
            if isinstance(found, Feature):
                features.append(found)
            else:
                left_out.append(f"'{name}' ({found})")
    problems.refuse()
    if not features:
        raise TooLittle(f"no column is left to learn from: {', '.join(left_out) or 'none given'}")
    return features, left_out


def _feature(holders: Mapping[str, ColumnKind]) -> Feature | str:
    """A column's feature by name and kind alone, or why it has none."""
    name = next(iter(holders.values())).name
    kinds = {column.kind for column in holders.values()} - {"empty"}
    if "person" in kinds:
        return "it identifies people"
    if "identifier" in kinds:
        return "an identifier or free text"
    holds = {_HOLDS[r.kind]: peer for peer, r in holders.items() if r.kind != "empty"}
    if len(holds) > 1:
        found = " and ".join(f"{what} at {peer}" for what, peer in holds.items())
        raise InputError(
            f"the column '{name}' holds {found}; write it alike, "
            "or list it under data.categorical or data.ignore"
        )
    if not kinds:
        return "empty"
    return Feature.model_validate({"name": name, "kind": kinds.pop()})


def fit_exactly(
    feature: Feature, summaries: Sequence[ColumnSummary], match_case: bool | None
) -> Feature | str:
    """A feature with its categories or scale, or why it has none."""
    feature.flags_missing = any(summary.gaps for summary in summaries)
    if feature.kind == "category":
        words = (word for summary in summaries for word in summary.categories)
        feature.categories = vocabulary(words, match_case, join=True)
        return feature if feature.categories else "too few people share its values"
    if not (moments := Moments.pooled(summary.moments for summary in summaries)).count:
        return f"no peer has values of {FEWEST_PEOPLE} people"
    feature.mean, feature.deviation = moments.mean[0], moments.deviation[0]
    feature.limit = WILD_LIMIT if any(summary.wild for summary in summaries) else None
    return feature


def fit_privately(
    features: Sequence[Feature],
    reader: ColumnReader,
    counter: NoisyCounter,
    match_case: bool | None,
    accepted: Collection[str],
) -> None:
    """Give all features their scales and buckets from noisy counts. No word is released."""
    worded = [feature for feature in features if feature.kind == "category"]
    numeric = [feature for feature in features if feature.kind != "category"]
    # A scale is harder to find and to do without than a bucket.
    each = INPUTS_SHARE / (len(worded) + 4 * len(numeric))
    if numeric:
        columns = [reader.quantities(reader.table.column(f.name), f.kind) for f in numeric]
        compared = {
            place: feature.name
            for place, feature in enumerate(numeric)
            if feature.kind == "number" and column_key(feature.name) not in accepted
        }
        scales = noisy_scales(counter, columns, 4 * each * len(numeric), compared)
        for feature, scale in zip(numeric, scales, strict=True):
            feature.mean, feature.deviation = scale.mean, scale.deviation
            feature.flags_missing, feature.limit = scale.gaps > 0, LIMIT
    for start in range(0, len(worded), MAX_VALUES // BUCKETS):
        some = worded[start : start + MAX_VALUES // BUCKETS]
        counts = [counter.histogram(_buckets(reader, f, match_case), BUCKETS) for f in some]
        found, noise, _ = counter.release(Fact.CATEGORIES, counts, 0.004, each * len(some) / 4)
        for feature, fractions in zip(some, found, strict=True):
            # A bucket that only noise has lifted costs no more than an input that stays 0.
            common = np.flatnonzero(fractions > 3.3 * noise)[:MAX_CATEGORIES]
            feature.buckets = common.tolist()
            feature.spare = SPARE_INPUTS[math.fsum(fractions[common]) < 0.9]


def _buckets(reader: ColumnReader, feature: Feature, match_case: bool | None) -> np.ndarray:
    """Each row's bucket. Missing values count as one more word."""
    words = reader.words_or_blank(reader.table.column(feature.name))
    return words.buckets(BUCKETS, match_case)
