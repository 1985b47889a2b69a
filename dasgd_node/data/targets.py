"""What is to be predicted: whether it is a class or a quantity, and which classes there are."""

import logging
import math
import re
import string
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel
from torch import Tensor

from dasgd_node.data.card import OWN_CLASSES
from dasgd_node.data.comparison import other_coding
from dasgd_node.data.noisy_counts import (
    LABEL_NOISE,
    MAX_CLASSES,
    MAX_VALUES,
    TARGETS_SHARE,
    NoisyCounter,
    label_thresholds,
    too_few_classes,
)
from dasgd_node.data.people import People, array_keys
from dasgd_node.data.problems import TooLittle
from dasgd_node.data.spec import MAX_NUMBERED_CLASS
from dasgd_node.data.words import Categorical, vocabulary, word_key
from dasgd_node.errors import InputError
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.topology.data import TaskKind

# Whole numbers with more different values than this are taken for a quantity.
FEW_VALUES = 20
QUANTILES = 10
# Under privacy, usual labels are counted by name, and all others by their hash.
_USUAL_WORDS = ("yes", "no", "true", "false", "positive", "negative", *string.ascii_lowercase)
_USUAL = [
    *map(str, range(MAX_NUMBERED_CLASS)),
    "-1",
    *sorted({form(word) for word in _USUAL_WORDS for form in (str.lower, str.title, str.upper)}),
]
_FRACTIONS = len(_USUAL)
LABEL_BUCKETS = 4096
# The bytes of a name that can be spelt out, with the zero that ends it.
NAME_BYTES = 40
# A class stands out from the noise by this many deviations if its name can be spelt out.
NAMEABLE = 12
# The most of the budget that spelling out and naming classes take between them.
NAMES_SHARE = 0.36 * TARGETS_SHARE
# What a class that was counted but not named is called, before its slot.
UNNAMED = "unnamed class "
log = logging.getLogger("dasgd")


@dataclass(frozen=True)
class Target:
    """One file's targets as text, as numbers, or both. `codes` says that numbers name classes."""

    where: str
    text: pa.Array | None
    numbers: np.ndarray | None
    codes: bool = False

    def __len__(self) -> int:
        return len(self.text if self.numbers is None else self.numbers)  # type: ignore[arg-type]

    @cached_property
    def labels(self) -> Categorical:
        if self.text is None:
            raise InputError(f"{self.where} has several values a sample, so it holds no classes")
        return Categorical.of(self.text)

    def columns(self) -> list[np.ndarray]:
        """The keys by which rows' targets are compared."""
        return [self.labels.keys(True)] if self.numbers is None else array_keys(self.numbers)

    def encoded(self, classes: Sequence[str] | None, match_case: bool | None) -> Tensor:
        """Numbers for a regression. Else places in `classes`, and -1 for any other label."""
        if classes is None:
            if self.numbers is None:
                raise InputError(f"{self.where} holds words, but the run predicts a number")
            return torch.tensor(self.numbers, dtype=torch.float64)
        places = self.labels.places_in(classes, match_case)
        for name, rows in self._unnamed(classes, match_case):
            places[rows & (places < 0)] = classes.index(name)
        return torch.from_numpy(places)

    def own_names(self, classes: Sequence[str], match_case: bool | None) -> dict[str, str]:
        """What this file calls the classes that privacy has left unnamed."""
        return {
            name: self.labels.spellings[np.bincount(self.labels.codes[rows]).argmax()]
            for name, rows in self._unnamed(classes, match_case)
            if rows.any()
        }

    def _unnamed(
        self, classes: Sequence[str], match_case: bool | None
    ) -> list[tuple[str, np.ndarray]]:
        """Each unnamed class, with a mask of the rows whose label hashes to it."""
        if not (names := [name for name in classes if re.fullmatch(rf"{UNNAMED}\d+", name)]):
            return []
        slots = _slots_of(self.labels, match_case)
        return [(name, slots == int(name.removeprefix(UNNAMED))) for name in names]


class TargetKind(BaseModel):
    """What a peer tells of its targets before any label is sent."""

    words: bool
    whole: bool
    codes: bool
    different: int
    # Each person counts once for each value that they have.
    holders: int


def strata(encoded: Tensor) -> np.ndarray:
    """The groups that an uneven partition deals out: classes, or tenths of a quantity."""
    values = encoded.reshape(len(encoded), -1)[:, 0].numpy()
    if not encoded.is_floating_point():
        return values
    return values.argsort(kind="stable").argsort() * QUANTILES // len(values)


def agree_on_classes(
    gate: Gate,
    targets: Sequence[tuple[Target, People]],
    task: TaskKind | None,
    match_case: bool | None,
    column: str | None,
) -> list[str] | None:
    """The network's classes, or None for regression. The first of `targets` is trained on.

    Where they come from a `column`, a site that plainly codes it in another way is refused.
    """
    kinds = gate.share(Fact.TARGETS, _kind(*targets[0]), TargetKind)
    _require_alike({peer: kind.words for peer, kind in kinds.items()}, task)
    if (task or _likely_task(list(kinds.values()))) == "regression":
        return None
    own = [label for pair in targets for label in _labels(*pair, match_case, task)]
    shared = gate.share(Fact.CLASSES, own, list[str])
    if column:
        _require_one_coding(column, shared, match_case, gate.me)
    labels = (label for labels in shared.values() for label in labels)
    classes = vocabulary(labels, match_case, join=bool(column))
    if len(classes) < 2:
        raise TooLittle(f"all peers together have one class, '{classes[0]}'; two are needed")
    return classes


def _require_one_coding(
    column: str, labels: Mapping[str, Collection[str]], match_case: bool | None, me: str
) -> None:
    if found := other_coding(labels, match_case):
        message = (
            f"the target '{column}' holds {found[0]}; code it alike, or list all the classes "
            "under data.classes if they are different ones"
        )
        if found[1]:
            raise InputError(message)
        log.warning("%s", message, extra={"peer": me})


def _require_alike(worded: dict[str, bool], task: TaskKind | None) -> None:
    peers = {words: peer for peer, words in reversed(worded.items())}
    if task is None and len(peers) > 1:
        raise InputError(
            f"the target holds words at {peers[True]} and numbers at {peers[False]}; spell it "
            "alike, or set `task: classification` if these are different classes"
        )


def _kind(target: Target, people: People) -> TargetKind:
    numbers = target.numbers
    whole = numbers is not None and numbers.ndim == 1 and bool((numbers % 1 == 0).all())
    values, codes = np.unique(np.asarray(numbers), return_inverse=True) if whole else ((), None)
    return TargetKind(
        words=numbers is None,
        whole=whole,
        codes=target.codes,
        different=len(values),
        holders=0 if codes is None else int(people.count_by(codes, len(values)).sum()),
    )


def _likely_task(kinds: list[TargetKind]) -> TaskKind:
    if any(kind.words for kind in kinds):
        return "classification"
    most = max(kind.different for kind in kinds)
    repeat = 2 * sum(o.different for o in kinds) <= sum(o.holders for o in kinds)
    few = most <= FEW_VALUES or all(kind.codes for kind in kinds)
    whole = all(kind.whole for kind in kinds)
    return "classification" if whole and few and repeat else "regression"


def _labels(
    target: Target, people: People, match_case: bool | None, task: TaskKind | None
) -> list[str]:
    different = len(target.labels.spellings)
    if different > MAX_CLASSES:
        raise InputError(f"{target.where} has {different:,} classes; the limit is {MAX_CLASSES:,}")
    holders = target.labels.holders(people).sum()
    if task is None and different > FEW_VALUES and 2 * different > holders:
        raise InputError(
            f"{target.where} has {different:,} different values for {len(people):,} people, like "
            "an identifier or free text, so they are not sent as classes. If they are classes, "
            "set `task: classification`"
        )
    return sorted(target.labels.merged(match_case, target.where).spellings)


def noisy_classes(
    counter: NoisyCounter,
    target: Target,
    task: TaskKind | None,
    match_case: bool | None,
    column: str | None,
) -> list[str] | None:
    """The classes that enough people have to be released, or None for regression."""
    own = target.numbers is None, target.codes, target.text is None
    kinds = counter.gate.share(Fact.COLUMNS, own, tuple[bool, bool, bool])
    _require_alike({peer: kind[0] for peer, kind in kinds.items()}, task)
    words, codes, vectors = np.array(list(kinds.values())).T
    if task == "regression" or (task is None and vectors.any()):
        return None
    in_doubt = task is None and not words.any()
    slots = _label_slots(target, in_doubt, match_case)
    counts = counter.histogram(slots, _FRACTIONS + 1 + LABEL_BUCKETS)
    # A quantity needs the rest for its scale. Words need it for names, but less.
    most = (0.36 if in_doubt else 0.64) * TARGETS_SHARE
    (fractions,), noise, spent = counter.release(Fact.CLASSES, [counts], LABEL_NOISE, most)
    thresholds = np.full(len(fractions), 4.5)
    thresholds[:MAX_NUMBERED_CLASS] = label_thresholds(MAX_NUMBERED_CLASS)
    thresholds[MAX_NUMBERED_CLASS:_FRACTIONS] = 4
    found = _without_a_phantom(np.flatnonzero(fractions > thresholds * noise), fractions, noise)
    if in_doubt and _is_quantity(fractions, found, noise, bool(codes.all())):
        return None
    names = [_USUAL[slot] for slot in found if slot < _FRACTIONS]
    hashed = found[found > _FRACTIONS]
    # Noise alone lifts a bucket now and then, which is not worth spelling out.
    if len(hashed) and math.fsum(fractions[found[found < _FRACTIONS]]) < 1 - noise:
        hashed = hashed[np.argsort(-fractions[hashed], kind="stable")]
        wanted, named = hashed.tolist(), {}
        if fractions[hashed[0]] > NAMEABLE * noise:
            named = _released_names(counter, target.labels, slots, wanted, match_case)
            spent += NAMES_SHARE
        names += [named.get(slot, f"{UNNAMED}{slot}") for slot in wanted]
        if len(named) < len(wanted):
            log.info(
                "too few people for privacy to release %d class names, so each site keeps its own "
                "in %s; data.classes would put them in the model",
                len(wanted) - len(named),
                OWN_CLASSES,
            )
    if len(classes := vocabulary(names, match_case, join=bool(column))) < 2:
        raise too_few_classes(" or set `task: regression`," if in_doubt else "")
    left = min(TARGETS_SHARE - spent, 0.2 * TARGETS_SHARE)
    if column and 2 < len(classes) <= FEW_VALUES and len(counter.gate.members) > 1 and left > 1e-3:
        held = _noisy_holdings(counter, target, classes, match_case, left)
        _require_one_coding(column, held, match_case, counter.gate.me)
    return classes


def _without_a_phantom(found: np.ndarray, fractions: np.ndarray, noise: float) -> np.ndarray:
    """Among thousands of slots, noise lifts one now and then. A few classes leave it no room."""
    if len(found) not in (3, 4):
        return found
    weakest = found[fractions[found].argmin()]
    rest = found[found != weakest]
    doubtful = fractions[weakest] < 6 * noise
    return rest if doubtful and math.fsum(fractions[rest]) + fractions[weakest] / 2 > 1 else found


def _noisy_holdings(
    counter: NoisyCounter, target: Target, classes: list[str], match_case: bool | None, most: float
) -> dict[str, list[str]]:
    """Each site's classes, or nothing if the noise could hide a common one at some site."""
    codes = target.encoded(classes, match_case).numpy()
    (counts,), noise, _ = counter.release_by_site(Fact.CLASSES, [codes], len(classes), most)
    held = counts > 4 * noise
    if ((counts > 3 * noise) != held).any() or (counts.max(1) < 10 * noise).any():
        return {}
    sites = zip(counter.gate.members, held, strict=True)
    return {peer: np.compress(has, classes).tolist() for peer, has in sites}


def _label_slots(target: Target, in_doubt: bool, match_case: bool | None) -> np.ndarray:
    """Where each row is counted: under a usual label, as a fraction, or in a bucket."""
    whole = np.ones(len(target), bool)
    if in_doubt and target.numbers is not None:
        whole = target.numbers % 1 == 0
    slots = np.full(len(target), _FRACTIONS)
    labels = target.labels if whole.all() else Categorical.of(pa.array(target.text).filter(whole))
    slots[whole] = _slots_of(labels, match_case)
    return slots


def _slots_of(labels: Categorical, match_case: bool | None) -> np.ndarray:
    places = {label: place for place, label in enumerate(_USUAL)}
    usual = np.array([places.get(word_key(word, True), -1) for word in labels.spellings], np.int64)
    hashed = _FRACTIONS + 1 + labels.buckets(LABEL_BUCKETS, match_case)
    return np.where(usual[labels.codes] >= 0, usual[labels.codes], hashed)


def _is_quantity(fractions: np.ndarray, found: np.ndarray, noise: float, codes: bool) -> bool:
    """Numbers are classes if nearly all people have one of a few whole ones."""
    if fractions[_FRACTIONS] > 4 * noise:
        return True
    covered = math.fsum(fractions[found])
    if covered > max(0.5, 0.85 - 2 * noise * math.sqrt(len(found))):
        return len(found) > FEW_VALUES and not codes
    if codes or noise > 0.08:
        raise too_few_classes(" or set `task: regression`,")
    return True


def _released_names(
    counter: NoisyCounter,
    labels: Categorical,
    slots: np.ndarray,
    wanted: list[int],
    match_case: bool | None,
) -> dict[int, str]:
    """The labels in some of the slots `wanted`: spelt out by all sites, or else named by one."""

    def by_slot(names: list[str], among: list[int]) -> dict[int, str]:
        hashed = _slots_of(Categorical(names, np.arange(len(names))), match_case).tolist()
        return {slot: name for slot, name in zip(hashed, names, strict=True) if slot in among}

    # A name that noise has garbled hashes to another slot.
    spelt = _spelt_out(counter, labels, slots, wanted[: MAX_VALUES // (256 * NAME_BYTES)])
    names = by_slot(spelt, wanted)
    if lacking := [slot for slot in wanted if slot not in names]:
        firsts = counter.rows[counter.people.first_rows]
        codes = labels.codes[firsts[np.isin(slots[firsts], lacking)]]
        counts = Counter(labels.spellings[code] for code in codes.tolist())
        share = counter.share_for(LABEL_NOISE / 10, 0.1 * TARGETS_SHARE)
        names |= by_slot(sorted(counter.gate.frequent(Fact.CLASSES, counts, share)), lacking)
    return names


def _spelt_out(
    counter: NoisyCounter, labels: Categorical, slots: np.ndarray, wanted: list[int]
) -> list[str]:
    """Each person votes on every byte of their label, with votes of length 1 in all."""
    votes = np.zeros((len(wanted), NAME_BYTES, 256))
    holders = counter.histogram(labels.codes, len(labels.spellings))
    slot_of = np.zeros(len(holders), np.int64)
    slot_of[labels.codes] = slots
    for code in np.flatnonzero(np.isin(slot_of, wanted)):
        if len(name := list(labels.spellings[code].encode() + b"\0")) <= NAME_BYTES:
            ballot = votes[wanted.index(slot_of[code])]
            ballot[np.arange(len(name)), name] += holders[code] / math.sqrt(len(name))
    release = counter.release(Fact.CLASSES, [votes], LABEL_NOISE / 5, 0.26 * TARGETS_SHARE)
    # Close votes go to the bytes that names usually consist of.
    usual = np.isin(np.arange(256), list(f"\0 -_{string.ascii_lowercase}".encode()))
    winners = (release.fractions[0] + 0.7 * release.noise * usual).argmax(2).astype(np.uint8)
    return [name.tobytes().split(b"\0")[0].decode(errors="replace") for name in winners]
