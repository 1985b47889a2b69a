"""A run, put together from as many of its nodes' folders as are at hand."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from dasgd_node.errors import InputError
from dasgd_node.node.folder import METRICS
from dasgd_node.report.nodes import (
    Array,
    NodeRecord,
    find_node_folders,
)
from dasgd_node.report.upgrade import read_upgraded
from dasgd_node.report.wording import SCORES
from dasgd_node.scores.findings import Findings, ScoresFile


@dataclass(frozen=True)
class Run:
    """`weights` and `settings` are empty if no folder states them."""

    nodes: list[NodeRecord]
    weights: dict[str, dict[str, float]]
    settings: dict[str, Any]

    @cached_property
    def furthest(self) -> NodeRecord:
        """The node that knows most about how the run went."""
        # The node that meets a failure first may set off interruptions at the others.
        return max(
            self.nodes,
            key=lambda node: (
                node.finished,
                node.state == "diverged",
                node.iterations,
                node.state not in ("unfinished", "interrupted"),
                node.summary is not None,
            ),
        )

    @cached_property
    def peers(self) -> list[str]:
        """The ids of the whole network, also those whose folders are not at hand."""
        known = self.weights or self.furthest.peers
        return list(dict.fromkeys([*known, *(node.id for node in self.nodes)]))

    @property
    def finished(self) -> bool:
        return self.furthest.finished

    @property
    def state(self) -> str:
        return self.furthest.state

    @property
    def scores(self) -> dict[str, float]:
        """The network's final scores, or else its latest, the most telling first.

        With no test samples, the training loss stands in.
        """
        for keys in (SCORES, ["train_loss"]):
            if found := {k: value for k in keys if (value := self.furthest.last(k)) is not None}:
                return found
        return {}

    @property
    def score_files(self) -> list[ScoresFile]:
        return [node.scores for node in self.nodes if node.scores]

    @property
    def findings(self) -> Findings | None:
        """None until the run has finished, and in the folders of older releases."""
        return next((file.network for file in self.score_files), None)

    @property
    def epsilon(self) -> float | None:
        """What a private run has spent, or until it has a summary, a bound on that."""
        return self.furthest.last("epsilon")

    @property
    def epochs(self) -> float:
        return self.furthest.last("epochs") or self.furthest.last("epoch") or 0

    @property
    def seconds(self) -> float:
        return max(node.last("seconds") or 0 for node in self.nodes)

    @property
    def bytes_sent(self) -> float:
        return sum(node.last("bytes_sent") or 0 for node in self.nodes)

    @property
    def settled_from(self) -> int | None:
        """The iteration at which settling began, if the run got that far."""
        node = self.furthest
        start = (node.summary or node.saved).settled_from
        return start if start is not None and start <= node.iterations else None

    def curve(self, key: str, against: str = "epoch") -> tuple[Array, Array]:
        """For each iteration, the mean of a key of metrics.jsonl over the nodes that have it."""
        rows = np.hstack(
            [
                np.array([node.columns[name] for name in ("iteration", against, key)])
                for node in self.nodes
                if {against, key} <= node.columns.keys()
            ]
            or [np.empty((3, 0))]
        )
        iterations, x, y = rows[:, ~np.isnan(rows).any(axis=0)]
        _, group, count = np.unique(iterations, return_inverse=True, return_counts=True)
        return np.bincount(group, x) / count, np.bincount(group, y) / count


def load_run(*folders: Path) -> Run:
    """Read the node folders in or under `folders`. Raises InputError unless they are of one run."""
    for folder in folders:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder; name the --out folder of a run")
    nodes: dict[str, NodeRecord] = {}
    # The first folder to state each fact about the run, and what it stated.
    stated: dict[str, tuple[Path, Any]] = {}
    for node in read_upgraded(find_node_folders(folders)):
        folder = node.folder
        for name, fact in {
            "settings": node.start.settings,
            "run ids": node.run,
        }.items():
            if fact and stated.setdefault(name, (folder, fact))[1] != fact:
                raise InputError(
                    f"{stated[name][0]} and {folder} are of different runs (their {name} differ); "
                    "report on one run at a time"
                )
        if (twin := nodes.setdefault(node.id, node)) is not node:
            raise InputError(
                f"{twin.folder} and {folder} are both folders of {node.id}; leave one of them out"
            )
    if not nodes:
        where = ", ".join(map(str, folders))
        raise InputError(f"no run in {where}: no folder there holds a {METRICS}")
    facts = {name: fact for name, (_, fact) in stated.items()}
    ordered = [nodes[peer] for peer in sorted(nodes, key=_counting_order)]
    # The list of peers may have changed, and the node that got furthest saw the last one.
    graphs = (node.start.weights for node in sorted(ordered, key=lambda node: -node.iterations))
    return Run(ordered, next(filter(None, graphs), {}), facts.get("settings", {}))


def _counting_order(peer: str) -> str:
    """n2 before n10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(40), peer)
