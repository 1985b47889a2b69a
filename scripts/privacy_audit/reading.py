"""Reading rows back from the gradients of the built-in `mlp`.

Where one sample alone activates a unit of the first layer, the unit's weight gradient divided by
its bias gradient is that sample. Every unit of every received gradient gives such a candidate.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.stats import fisher_exact

from dasgd_node.data.datasets import given_source
from dasgd_node.objective.task import Given
from scripts.privacy_audit.recording import PEERS, Recording, record

FEATURES = 16
# How far each class's mean lies from zero in each feature, before standardising.
CLASS_SHIFT = 0.4
TEST_ROWS = 20
CANDIDATES_AT_ONCE = 4096


@dataclass(frozen=True)
class Matches:
    """Of `rows` that were trained on and as many that never were, those near some candidate."""

    rows: int
    trained: int
    unseen: int

    @property
    def chance(self) -> float:
        """Of so large an excess of trained rows, if training on a row made no difference."""
        table = [[found, self.rows - found] for found in (self.trained, self.unseen)]
        return float(fisher_exact(table, alternative="greater").pvalue)


@dataclass(frozen=True)
class Distances:
    """From each row to its nearest candidate: the root mean square over features, in deviations."""

    trained: np.ndarray
    unseen: np.ndarray

    def within(self, tolerance: float) -> Matches:
        trained, unseen = (int((part <= tolerance).sum()) for part in (self.trained, self.unseen))
        return Matches(len(self.trained), trained, unseen)


def read_back(privacy: Any, rows_a_site: int, seed: int | None = None) -> Distances:
    """Train with default settings, and look for the other sites' rows in what the member got."""
    random = np.random.default_rng(seed)
    trained = [_made_up(rows_a_site, random) for _ in PEERS]
    # With a test set, no row is held out for good.
    sites = [Given(source=given_source((own, _made_up(TEST_ROWS, random)))) for own in trained]
    candidates = _candidates(record({"model": "mlp", "privacy": privacy}, sites))
    others = np.concatenate([inputs for inputs, _ in trained[1:]])
    unseen, _ = _made_up(len(others), random)
    return Distances(_nearest(others, candidates), _nearest(unseen, candidates))


def _made_up(count: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Two overlapping normal classes. Each feature has mean 0 and deviation 1."""
    labels = random.integers(2, size=count)
    inputs = random.standard_normal((count, FEATURES)) + CLASS_SHIFT * (2 * labels[:, None] - 1)
    return (inputs / np.hypot(1, CLASS_SHIFT)).astype(np.float32), labels


def _candidates(recording: Recording) -> np.ndarray:
    weights, biases = recording.of_first_layer("weight"), recording.of_first_layer("bias")
    active = biases != 0
    return weights[active] / biases[active, None]


def _nearest(rows: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    wanted, parts = torch.from_numpy(rows), torch.from_numpy(candidates).split(CANDIDATES_AT_ONCE)
    nearest = [torch.cdist(wanted.double(), part.double()).amin(1) for part in parts]
    return torch.stack(nearest).amin(0).numpy() / np.sqrt(FEATURES)
