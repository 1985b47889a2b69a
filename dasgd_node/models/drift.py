"""Warnings about new inputs that are plainly unlike those that a model was trained on.

All that a model keeps of its data is each column's categories, or its mean and deviation.
"""

import logging
import math
from collections.abc import Iterator, Sequence

import numpy as np

from dasgd_node.data.array_encoding import ArrayEncoding
from dasgd_node.data.columns import ColumnReader
from dasgd_node.data.new_inputs import NewInputs
from dasgd_node.data.source import Arrays
from dasgd_node.data.table_encoding import BUCKETS, SPARE_INPUTS, Feature, TableEncoding

log = logging.getLogger("dasgd")

# A column is far off if over a quarter of its values, and at least so many, lie so many deviations
# from the mean. By Chebyshev's inequality, at most a sixteenth of the training rows did.
FAR = ((3, 4), (1, 20))
# A single value is worth naming from this many deviations on.
WILD = 100
# Values that are this many times smaller are in another unit, if so many different ones are.
SHRUNK = 20
FEWEST_SHRUNK = 10
# Fewer will do where the mean is over two deviations from zero, as at most a fifth were near it.
FEWEST_SHRUNK_FROM_AFAR = 3
MOST_WARNINGS = 10
# The values of an array that are looked at.
INSPECTED = 1 << 20


def warn_of_drift(inputs: NewInputs) -> None:
    found: list[str] = []
    if inputs.reader and isinstance(inputs.encoding, TableEncoding):
        found = list(_in_table(inputs.reader, inputs.encoding))
    elif isinstance(inputs.examples, Arrays) and isinstance(inputs.encoding, ArrayEncoding):
        found = list(_in_arrays(inputs.examples, inputs.encoding))
    for message in found[:MOST_WARNINGS]:
        log.warning("%s, %s", inputs.where, message)
    if len(found) > MOST_WARNINGS:
        more = len(found) - MOST_WARNINGS
        log.warning("%s: %d more columns are unlike the training data", inputs.where, more)


def _in_table(reader: ColumnReader, encoding: TableEncoding) -> Iterator[str]:
    for feature in encoding.columns:
        cells = reader.table.column(feature.name)
        if feature.kind == "category":
            words, missing = reader.words(cells)
            gaps = missing[words.codes]
            problem = _unseen(reader, feature, encoding.match_case)
        else:
            gaps = np.isnan(values := reader.quantities(cells, feature.kind))
            # A date has no unit, and new ones are rightly later than all that were trained on.
            problem = None
            if feature.kind == "number":
                scale = feature.mean, feature.deviation
                problem = _off_scale(values[~gaps], *scale, "row", cells.rows[~gaps])
        if not problem and gaps.all() and not feature.flags_missing:
            problem = "no row has a value, and the model was not trained without one"
        if problem:
            yield f"column '{cells.name}': {problem}"


def _unseen(reader: ColumnReader, feature: Feature, match_case: bool | None) -> str | None:
    cells = reader.table.column(feature.name)
    words, missing = reader.words(cells)
    filled = ~missing[words.codes]
    if feature.spare:
        unseen = filled & ~np.isin(words.buckets(BUCKETS, match_case), feature.buckets)
        # Privacy keeps only the commonest words, so others are odd only if those covered most rows.
        if feature.spare != SPARE_INPUTS[0] or 2 * unseen.sum() <= filled.sum():
            return None
        known = ""
    else:
        unseen = filled & (words.places_in(feature.categories, match_case) < 0)
        known = f"; it knows {_some(feature.categories)}"
    if not unseen.any():
        return None
    counts = np.bincount(words.codes[unseen])
    commonest = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)][:6]
    examples = _some([words.spellings[code] for code in commonest])
    return (
        f"{unseen.sum():,} of {len(unseen):,} rows, first row {cells.rows[unseen.argmax()]}, have "
        f"a category that the model has not learnt ({examples}){known}"
    )


def _some(words: Sequence[str]) -> str:
    return ", ".join(f"'{word:.40}'" for word in words[:5]) + ", ..." * (len(words) > 5)


def _in_arrays(arrays: Arrays, encoding: ArrayEncoding) -> Iterator[str]:
    stored = arrays.tensors[0]
    samples = np.arange(0, len(stored), max(1, stored.numel() // INSPECTED))
    arranged = encoding.arranged(stored[samples]).numpy()
    # One scale for all, such as a division by 255, is no measurement.
    if len(encoding.mean) != arranged.shape[1] or encoding.deviation == [255]:
        return
    part = "feature" if arranged.ndim == 2 else "channel"
    for place, scale in enumerate(zip(encoding.mean, encoding.deviation, strict=True)):
        values = arranged[:, place].astype(float).ravel()
        names = samples.repeat(len(values) // len(samples))
        if problem := _off_scale(values, *scale, "sample", names):
            yield f"{part} {place}: {problem}"


def _off_scale(
    values: np.ndarray, mean: float, deviation: float, heading: str, names: np.ndarray
) -> str | None:
    if not len(values):
        return None
    distances = np.abs(values - mean) / deviation
    far = any((distances > by).sum() >= max(fewest, len(values) // 4 + 1) for fewest, by in FAR)
    small = SHRUNK * math.sqrt(np.square(values).mean()) < math.hypot(mean, deviation)
    trained = f"the training data had a mean of {mean:.4g} and a deviation of {deviation:.4g}"
    enough = FEWEST_SHRUNK_FROM_AFAR if abs(mean) > 2 * deviation else FEWEST_SHRUNK
    if far or (small and len(np.unique(values)) >= enough):
        return (
            f"the values run from {values.min():.4g} to {values.max():.4g}, and {trained}; "
            "if they are in another unit, convert them, or the predictions are wrong"
        )
    if (wild := distances > WILD).any():
        first, others = wild.argmax(), f", like {wild.sum() - 1:,} more" * bool(wild.sum() > 1)
        return f"{values[first]:g} in {heading} {names[first]} is far off{others}; {trained}"
    return None
