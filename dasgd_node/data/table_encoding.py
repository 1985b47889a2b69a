"""One meaning for every column, and the rows as model inputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from dasgd_node.data.columns import ColumnReader, ColumnSummary
from dasgd_node.data.csv_file import column_key
from dasgd_node.data.moments import FEWEST_PEOPLE, Moments
from dasgd_node.data.people import NARROW
from dasgd_node.data.words import vocabulary
from dasgd_node.errors import InputError

_HOLDS = {"number": "numbers", "date": "dates", "category": "words", "identifier": "words"}


class Feature(BaseModel):
    """A standardised value or one input a category, then one more if values may be missing."""

    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    kind: Literal["number", "date", "category"]
    mean: float = 0
    deviation: float = 1
    categories: list[str] = []
    flags_missing: bool = False

    @property
    def width(self) -> int:
        return (len(self.categories) or 1) + self.flags_missing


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

    @property
    def layout(self) -> object:
        """Equal for two encodings that can read the same data."""
        return [(column_key(feature.name), feature.kind) for feature in self.columns]

    def rows(self, reader: ColumnReader, rows: np.ndarray, targets: Tensor) -> EncodedRows:
        """A missing number counts as the mean, and an unknown category sets no input."""
        # Columns are written several times faster this way, and only wide rows are read slower.
        order: Literal["F", "C"] = "F" if len(self.columns) <= NARROW else "C"
        slots = np.empty((len(rows), len(self.columns)), np.int32, order)
        values = np.empty_like(slots, np.float64)
        start = 0
        for place, feature in enumerate(self.columns):
            cells = reader.table.column(feature.name)
            if feature.kind == "category":
                words, missing = reader.words(cells)
                gaps = missing[words.codes[rows]]
                codes = words.places_in(feature.categories, self.match_case)[rows]
                slot, value = codes.clip(0), codes >= 0
            else:
                read = reader.quantities(cells, feature.kind)[rows]
                gaps = np.isnan(read)
                slot, value = np.zeros(1, int), (read - feature.mean) / feature.deviation
            slots[:, place] = start + np.where(gaps, feature.width - 1, slot)
            values[:, place] = np.where(gaps, feature.flags_missing, value)
            start += feature.width
        return EncodedRows(slots, values, start, targets)


def agree_on_columns(
    peers: Mapping[str, Mapping[str, ColumnSummary]], match_case: bool | None
) -> tuple[list[Feature], list[str]]:
    """The features in alphabetical order, and each column that is left out with the reason."""
    features, left_out = [], []
    for key in sorted({key for summaries in peers.values() for key in summaries}):
        holders = {peer: summaries[key] for peer, summaries in peers.items() if key in summaries}
        name, found = next(iter(holders.values())).name, _combine(holders, match_case)
        if isinstance(found, Feature) and len(holders) < len(peers):
            lacking = ", ".join(peer for peer in peers if peer not in holders)
            if 2 * len(holders) >= len(peers):
                raise InputError(
                    f"the column '{name}' is missing at {lacking}; add it there under that name, "
                    "or list it under data.ignore"
                )
            found = f"only at {', '.join(holders)}"
        if isinstance(found, Feature):
            features.append(found)
        else:
            left_out.append(f"'{name}' ({found})")
    if not features:
        raise InputError(f"no column is left to learn from: {', '.join(left_out) or 'none given'}")
    return features, left_out


def _combine(holders: Mapping[str, ColumnSummary], match_case: bool | None) -> Feature | str:
    """A column's feature, or why it has none."""
    summaries = list(holders.values())
    name, gaps = summaries[0].name, any(summary.gaps for summary in summaries)
    kinds = {summary.kind for summary in summaries} - {"empty"}
    if "person" in kinds:
        return "it identifies people"
    holds = {_HOLDS[r.kind]: peer for peer, r in holders.items() if r.kind != "empty"}
    if len(holds) > 1:
        found = " and ".join(f"{what} at {peer}" for what, peer in holds.items())
        raise InputError(
            f"the column '{name}' holds {found}; write it alike, "
            "or list it under data.categorical or data.ignore"
        )
    if not kinds:
        return "empty"
    if "identifier" in kinds:
        return "an identifier or free text"
    if "category" in kinds:
        if words := vocabulary((word for r in summaries for word in r.categories), match_case):
            return Feature(name=name, kind="category", categories=words, flags_missing=gaps)
        return "too few people share its values"
    if not (moments := Moments.pooled(summary.moments for summary in summaries)).count:
        return f"no peer has values of {FEWEST_PEOPLE} people"
    return Feature(
        name=name,
        kind="date" if "date" in kinds else "number",
        mean=moments.mean[0],
        deviation=moments.deviation[0],
        flags_missing=gaps,
    )
