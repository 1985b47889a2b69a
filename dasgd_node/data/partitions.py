"""Disjoint shards of one labelled data set, for emulating peers."""

import numpy as np

from dasgd_node.data.people import People
from dasgd_node.topology.data import Data, Partition

FAVOURED_SHARE = 0.4


def own_rows(
    labels: np.ndarray, spec: Data, seed: int, index: int, count: int, people: People | None = None
) -> np.ndarray:
    """A peer's shard of the `spec.limit` rows that are used. No person is in two shards."""
    if count == 1 and (spec.limit or len(labels)) >= len(labels):
        return np.arange(len(labels))
    pool = np.random.RandomState(seed).permutation(len(labels))[: spec.limit]
    pooled = People.by(people.of_row[pool]) if people else People.one_a_row(len(pool))
    firsts = labels[pool[pooled.first_rows]]
    own = shard(firsts, spec.partition or "iid", spec.alpha, seed, index, count)
    return pool[np.isin(pooled.of_row, own)]


def shard(
    labels: np.ndarray, partition: Partition, alpha: float, seed: int, index: int, count: int
) -> np.ndarray:
    """The rows of peer `index` among `count`."""
    # The legacy generator's stream is frozen, so peers with different NumPy versions agree.
    random = np.random.RandomState(seed)
    order = random.permutation(len(labels))
    if partition == "iid" or count == 1:
        return np.sort(order[index::count])
    classes = np.unique(labels)
    rows = []
    for place, label in enumerate(classes):
        if partition == "dirichlet":
            shares = random.dirichlet(np.full(count, alpha))
        elif partition == "paper":
            shares = np.full(count, (1 - FAVOURED_SHARE) / (count - 1))
            shares[place % count] = FAVOURED_SHARE
        elif count >= len(classes):
            shares = (np.arange(count) * len(classes) // count == place).astype(float)
        else:
            shares = np.eye(count)[place * count // len(classes)]
        members = order[labels[order] == label]
        cuts = np.rint(np.cumsum(shares / shares.sum()) * len(members)).astype(int)
        rows.append(np.split(members, cuts[:-1])[index])
    return np.sort(np.concatenate(rows))
