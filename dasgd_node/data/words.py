"""Categories and labels: when two spellings mean the same."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from dasgd_node.data.people import People, scrambled
from dasgd_node.errors import InputError

# Short words whose case never carries meaning, unlike a letter's or a genotype's.
_CASELESS = {"no", "ok", "y", "n", "ja", "si"}
# Each family lists the ways to write one pair of answers.
_FAMILIES = (
    (("yes", "no"), ("y", "n"), ("true", "false"), ("t", "f"), ("ja", "nein"), ("oui", "non")),
    (("male", "female"), ("m", "f"), ("man", "woman")),
    (("positive", "negative"), ("pos", "neg")),
)
PAIRED = {word for family in _FAMILIES for pair in family for word in pair}


def word_key(word: str, match_case: bool | None) -> str:
    """The same for `New  York` and `new york.`, and for `1` and `1.0`."""
    tidy = " ".join(unicodedata.normalize("NFKC", word).split())
    tidy = re.sub(r"^(-?\d+)[.,]00?$", r"\1", tidy)
    tidy = re.sub(r"(?<=[^\W\d])\.$", "", tidy)
    return tidy if match_case else tidy.casefold()


def meanings(words: Iterable[str], match_case: bool | None) -> dict[str, str]:
    """A key for each word of one column. `Y` has that of `yes`, unless it may be a mere code."""
    keys = {word: word_key(word, match_case) for word in words}
    found = set(keys.values())
    letters = {key for key in found if len(key) == 1}
    for family in _FAMILIES:
        sides = {word: family[0][side] for pair in family for side, word in enumerate(pair)}
        plain = letters <= sides.keys() and len({sides[key] for key in letters}) == len(letters)
        if plain and any(found.issuperset(pair) for pair in family):
            return {word: sides.get(key, key) for word, key in keys.items()}
    return keys


def stands_for_a_pair(keys: Collection[str]) -> bool:
    """Whether these are just yes and no, or the like."""
    return any(set(keys) == set(pair) for family in _FAMILIES for pair in family)


def vocabulary(words: Iterable[str], match_case: bool | None, join: bool = False) -> list[str]:
    """The first spelling of each word, with whole numbers by value and the rest by alphabet.

    With `join`, words of one meaning count as one, under the commonest spelling.
    """
    keys, first = meanings(words := list(words), match_case), dict[str, str]()
    counts = Counter(word_key(word, match_case) for word in words)
    for word in sorted(words, key=lambda word: -counts[word_key(word, match_case)]):
        first.setdefault(keys[word] if join else word_key(word, match_case), word)
    first = {word_key(word, match_case): word for word in first.values()}

    def order(key: str) -> tuple[float, str]:
        return float(key) if re.fullmatch(r"-?[0-9]+", key) else np.inf, key

    return [first[key] for key in sorted(first, key=order)]


def text_keys(text: pa.Array) -> np.ndarray:
    """64 bits for each string, the same on any device, and 0 for an empty one."""
    _, offsets, content = (text := text.cast(pa.large_string())).buffers()
    bounds = np.frombuffer(offsets, np.int64)[text.offset : text.offset + len(text) + 1]
    letters, lengths = np.frombuffer(content or b"", np.uint8), np.diff(bounds)
    keys, longer = np.zeros(len(text), np.uint64), np.arange(len(text))
    for place in range(lengths.max(initial=0)):
        longer = longer[lengths[longer] > place]
        keys[longer] = scrambled(keys[longer] ^ letters[bounds[longer] + place])
    return keys


@dataclass(frozen=True)
class Categorical:
    """A column of words, as its different spellings and each row's place among them."""

    spellings: list[str]
    codes: np.ndarray

    @classmethod
    def of(cls, text: pa.Array) -> "Categorical":
        coded = text.dictionary_encode()
        return cls(coded.dictionary.to_pylist(), np.asarray(coded.indices))

    def keys(self, match_case: bool | None) -> np.ndarray:
        """64 bits for each row's word, however it is spelt."""
        words = [word_key(word, match_case) for word in self.spellings]
        return text_keys(pa.array(words, pa.large_string()))[self.codes]

    def buckets(self, count: int, match_case: bool | None) -> np.ndarray:
        """Each row's word, hashed to a number below `count`."""
        return (self.keys(match_case) % np.uint64(count)).astype(np.int64)

    def merged(self, match_case: bool | None, where: str) -> "Categorical":
        """With each word under its commonest spelling."""
        rows = np.bincount(self.codes, minlength=len(self.spellings))
        words: list[str] = []
        known: dict[str, int] = {}
        places = np.empty(len(rows), np.int64)
        for place in np.argsort(-rows, kind="stable"):
            word = self.spellings[place]
            places[place] = known.setdefault(key := word_key(word, match_case), len(words))
            if len(known) > len(words):
                words.append(word)
            usual = words[places[place]]
            doubtful = match_case is None and len(key) <= 2 and key not in _CASELESS
            if doubtful and word_key(usual, True) != word_key(word, True):
                raise InputError(
                    f"{where} has both '{usual}' and '{word}'; set data.match_case to true "
                    "if they differ in meaning, or to false if they do not"
                )
        return Categorical(words, places[self.codes])

    def holders(self, people: People) -> np.ndarray:
        """For each spelling, the number of people who have it."""
        return people.count_by(self.codes, len(self.spellings))

    def places_in(self, known: Sequence[str], match_case: bool | None) -> np.ndarray:
        """Each row's place in `known`, or -1."""
        places = {word_key(word, match_case): place for place, word in enumerate(known)}

        def place_of(word: str) -> int:
            if (key := word_key(word, match_case)) in places or key not in PAIRED:
                return places.get(key, -1)
            meaning = meanings([*known, word], match_case)
            return next((p for p, other in enumerate(known) if meaning[other] == meaning[word]), -1)

        found = list(map(place_of, self.spellings))
        return np.array(found, np.int64)[self.codes]


def places_among(words: list[str], known: Sequence[str], match_case: bool | None) -> list[int]:
    """Each word's place in `known`, or -1."""
    return list(map(int, Categorical(words, np.arange(len(words))).places_in(known, match_case)))
