"""Named graphs, and walks over any graph."""

import itertools
import math
import random
from collections.abc import Hashable, Iterable, Mapping
from typing import Literal, TypeVar

GraphName = Literal["ring", "complete", "star", "torus", "exponential", "random-regular"]
Pair = tuple[int, int]
Vertex = TypeVar("Vertex", bound=Hashable)


def named_graph(name: GraphName, count: int, degree: int, seed: int) -> list[Pair]:
    """The edges of a named graph on peers 0 to count - 1."""
    everyone = range(count)
    pairs: Iterable[Pair]
    match name:
        case "ring":
            pairs = _circulant(count, [1])
        case "complete":
            pairs = itertools.combinations(everyone, 2)
        case "star":
            pairs = ((0, i) for i in everyone)
        case "exponential":
            pairs = _circulant(count, [2**k for k in range((count - 1).bit_length())])
        case "torus":
            pairs = _torus(count)
        case "random-regular":
            pairs = _random_regular(count, degree, seed)
    return sorted(_undirected(pairs))


def distances(neighbours: Mapping[Vertex, Iterable[Vertex]], *starts: Vertex) -> dict[Vertex, int]:
    """Hops from the nearest start to every vertex that can be reached."""
    hops = dict.fromkeys(starts, 0)
    queue = list(starts)
    for vertex in queue:
        for other in neighbours[vertex]:
            if other not in hops:
                hops[other] = hops[vertex] + 1
                queue.append(other)
    return hops


def _undirected(pairs: Iterable[Pair]) -> set[Pair]:
    return {(min(pair), max(pair)) for pair in pairs if pair[0] != pair[1]}


def _circulant(count: int, offsets: Iterable[int]) -> list[Pair]:
    return [(i, (i + offset) % count) for offset in offsets for i in range(count)]


def _torus(count: int) -> list[Pair]:
    rows = max(k for k in range(1, math.isqrt(count) + 1) if count % k == 0)
    if rows == 1:
        raise ValueError(f"{count} peers do not fill a torus; use a ring, or rows x columns peers")
    width = count // rows
    across = [(i, i - i % width + (i + 1) % width) for i in range(count)]
    return across + _circulant(count, [width])


def _random_regular(count: int, degree: int, seed: int) -> set[Pair]:
    if not 2 <= degree < count or count * degree % 2:
        raise ValueError(
            f"no connected graph gives each of {count} peers {degree} neighbours; "
            "degree must be at least 2, below the number of peers, and even if that is odd"
        )
    # Only `random()` is promised to repeat across Python versions, and all peers must draw the
    # same graph. Swaps keep every degree, and sparing the ring keeps the graph connected.
    draw = random.Random(seed).random
    ring = _undirected(_circulant(count, [1]))
    offsets = [*range(2, degree // 2 + 1), *([count // 2] if degree % 2 else [])]
    chords = sorted(_undirected(_circulant(count, offsets)))
    taken = ring | set(chords)
    for _ in range(20 * len(chords)):
        i, j = int(draw() * len(chords)), int(draw() * len(chords))
        (a, b), (c, d) = chords[i], chords[j][:: 1 if draw() < 0.5 else -1]
        swapped = _undirected([(a, c), (b, d)])
        if i != j and len(swapped) == 2 and not swapped & taken:
            taken -= {chords[i], chords[j]}
            taken |= swapped
            chords[i], chords[j] = sorted(swapped)
    return taken
