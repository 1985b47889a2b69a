"""Whether the sites mean the same by a column or a class, since nobody sees the pooled rows.

Only what is plainly different is refused. Sites may lack classes, and their means may differ.
"""

import logging
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from dasgd_node.data.noisy_counts import NoisyCounter
from dasgd_node.data.words import meanings, stands_for_a_pair
from dasgd_node.privacy.gate import Fact

log = logging.getLogger("dasgd")

# Sites are compared in a column only if this many of their people have a value other than 0.
FEWEST_TO_COMPARE = 10
# Values that are this many times as large, and as far apart, are in other units.
OTHER_UNITS = 8
# So are those that are twice as large, if this many deviations lie between the sites.
APART = 6
# Under privacy, this many powers of two with nobody in them part two units.
EMPTY_OCTAVES = 2


class Profile(BaseModel):
    """A site's means and deviations of a column, and of the logarithms of its values' sizes."""

    model_config = ConfigDict(allow_inf_nan=False)

    count: int
    mean: float
    deviation: float
    log_mean: float
    log_deviation: float

    @classmethod
    def of(cls, values: np.ndarray, people: int) -> "Profile | None":
        """`people` have a value other than 0. A constant column says nothing of its unit."""
        if people < FEWEST_TO_COMPARE or values.min() == values.max():
            return None
        logs = np.log(np.abs(values[values != 0]))
        return cls(
            count=people,
            mean=values.mean(),
            deviation=max(values.std(), 1e-150),
            log_mean=logs.mean(),
            log_deviation=logs.std(),
        )

    @property
    def codes(self) -> str | None:
        """Only a column of two neighbouring whole numbers has this variance for its mean."""
        low = math.floor(self.mean)
        variance = (self.mean - low) * (low + 1 - self.mean)
        coded = low in (0, 1) and math.isclose(variance, self.deviation**2, rel_tol=1e-7)
        return f"{low} and {low + 1}" if coded else None

    def differs_from(self, other: "Profile", here: str, there: str) -> str | None:
        """A change of unit stretches values and their spread alike, and keeps their shape."""
        if self.codes and other.codes and self.codes != other.codes:
            return f"is coded {self.codes} {here}, but {other.codes} {there}"
        shift = self.log_mean - other.log_mean
        stretch = math.log(self.deviation / other.deviation) * math.copysign(1, shift)
        narrow, wide = sorted((self.log_deviation, other.log_deviation))
        doubt = 3 * wide * math.sqrt(1 / self.count + 1 / other.count)
        large = abs(shift) > math.log(OTHER_UNITS) + doubt / 2 and wide <= 2.5 * narrow + 1e-6
        large = large and stretch > max(abs(shift) / 2, math.log(OTHER_UNITS / 2))
        apart = abs(shift) > max(math.log(2), APART * wide) and abs(stretch - abs(shift)) < 0.3
        if not (large or apart):
            return None
        factor = float(f"{math.exp(abs(shift)):.2g}")
        size = "larger" if shift > 0 else "smaller"
        return f"is about {factor:,g} times {size} {here} than {there}, as if in other units"


def usual_site(profiles: Mapping[str, Profile]) -> str:
    """The one in the middle, by the size of its values."""
    return sorted(profiles, key=lambda peer: profiles[peer].log_mean)[(len(profiles) - 1) // 2]


def unit_problems(name: str, profiles: Mapping[str, Profile], me: str) -> list[str]:
    """Each site whose column plainly differs. One that only lies far off is warned of."""
    usual, problems = profiles[there := usual_site(profiles)], []
    for peer, own in profiles.items():
        if difference := own.differs_from(usual, f"at {peer}", f"at {there}"):
            problems.append(mend_units(name, difference))
        elif peer == me and abs(own.mean - usual.mean) > APART * max(
            own.deviation, usual.deviation
        ):
            message = "the column '%s' averages %.4g at %s and %.4g at %s; check its unit"
            log.warning(message, name, own.mean, peer, usual.mean, there, extra={"peer": me})
    return problems


def mend_units(name: str, difference: str) -> str:
    return (
        f"the column '{name}' {difference}; convert it, or list it under data.accept "
        "if its values are right"
    )


def noisy_unit_problems(
    counter: NoisyCounter,
    names: Mapping[int, str],
    values: Sequence[np.ndarray],
    sizes: np.ndarray,
    noise: float,
    most: float,
) -> tuple[list[str], float]:
    """The same under privacy, and the share that it spent.

    `sizes` are the columns' released histograms, over powers of two around 1. Only if one has two
    humps is anything spent, to count each site's people in either.
    """
    own = [(place, cut) for place in names if (cut := _valley(sizes[place], noise)) is not None]
    if len(counter.gate.members) < 2 or not (split := counter.adopt(own, list[tuple[int, float]])):
        return [], 0.0
    sides = [np.select([abs(values[p]) > cut, abs(values[p]) > 0], [1, 0], -1) for p, cut in split]
    counts, noise, spent = counter.release_by_site(Fact.MOMENTS, sides, 2, most)
    problems = []
    for (place, _), (low, high) in zip(split, counts.swapaxes(1, 2), strict=True):
        small, large = (
            np.compress((one > 4 * noise) & (other < 0.1 * one + noise), counter.gate.members)
            for one, other in ((low, high), (high, low))
        )
        # A site that has values in both humps shows that they are the column's own.
        mixed = (np.minimum(low, high) > np.maximum(4 * noise, 0.1 * (low + high))).any()
        if len(small) and len(large) and not mixed:
            sites = f"at {', '.join(large)} than at {', '.join(small)}"
            problems.append(
                mend_units(names[place], f"is far larger {sites}, as if in other units")
            )
    return problems, spent


def _valley(sizes: np.ndarray, noise: float) -> float | None:
    """A size between two humps of a histogram that nearly nobody's value is near."""
    humps = np.flatnonzero(np.convolve(sizes, np.ones(2), "same") > 0.05 + 6 * noise)
    if len(humps) < 2 or (gaps := np.diff(humps)).max() <= EMPTY_OCTAVES:
        return None
    middle = humps[gaps.argmax()] + gaps.max() / 2 - 0.5
    return float(2.0 ** (middle - len(sizes) // 2))


def other_coding(
    words: Mapping[str, Collection[str]], match_case: bool | None
) -> tuple[str, bool] | None:
    """How some sites' classes or categories seem to recode the others', and whether plainly so."""
    meaning = meanings([word for own in words.values() for word in own], match_case)
    held = {peer: frozenset(meaning[word] for word in own) for peer, own in words.items()}
    forms = Counter(form for form in held.values() if len(form) > 1).most_common()
    if len(forms) < 2:
        return None
    (usual, agreeing), *others = forms
    everything = frozenset().union(*held.values())
    for odd, _ in others:
        if everything in (form for form, _ in forms) or len(odd) != len(usual):
            continue
        if all(key.removeprefix("-").isdecimal() for key in usual | odd):
            ours, theirs = (sorted(map(int, form)) for form in (usual, odd))
            shifted = set(np.subtract(ours, theirs)) in ({1}, {-1})
            signed = sorted((ours, theirs)) == [[-1, 1], [0, 1]]
            plain = suspect = len(forms) == 2 and (shifted or signed)
        else:
            suspect = all(odd.isdisjoint(form) for form, _ in forms if form != odd)
            plain = _abbreviates(usual, odd) or _abbreviates(odd, usual)
            plain |= agreeing > 1 or stands_for_a_pair(usual) or stands_for_a_pair(odd)
        if suspect:
            return f"{_held_at(odd, held, words)}, but {_held_at(usual, held, words)}", plain
    return None


def _abbreviates(short: Collection[str], long: Collection[str]) -> bool:
    return all(sum(word.startswith(start) for word in long) == 1 for start in short)


def _held_at(form: Any, held: Mapping[str, Any], words: Mapping[str, Collection[str]]) -> str:
    peers = [peer for peer in held if held[peer] == form]
    return f"{', '.join(sorted(set(words[peers[0]]))):.100} at {', '.join(peers):.100}"
