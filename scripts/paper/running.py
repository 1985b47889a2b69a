"""Running what the studies still lack, and finding what they have."""

import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dasgd_node.launch.comparison.cases import validated
from dasgd_node.launch.comparison.folders import place
from dasgd_node.launch.comparison.results import Result, read_result
from dasgd_node.launch.comparison.running import compare
from dasgd_node.topology.schema import Topology
from scripts.paper.studies import Study

log = logging.getLogger("dasgd")


@dataclass(frozen=True)
class Experiments:
    """`topologies` is by data set, and each has a folder of that name in `out`."""

    studies: Mapping[str, Study]
    topologies: Mapping[str, Topology]
    seeds: Sequence[int]
    out: Path

    def run(self, with_auto: bool, leaving: threading.Event) -> None:
        """Seed by seed, so that an early stop leaves whole figures. `auto` comes last."""
        stages = [False, True] if with_auto else [False]
        for auto, count in itertools.product(stages, range(1, len(self.seeds) + 1)):
            for name, study in self.studies.items():
                if study.one_seed and count > 1:
                    continue
                cases = [c for c in study.cases if auto or c.settings["algorithm.name"] != "auto"]
                log.info("study: %s", name)
                topology, folder = self.topologies[study.data], self.out / study.data
                compare(topology, cases, folder, self.seeds[:count], leaving=leaving)

    def results(self, study: Study) -> list[Result]:
        """Every planned run, finished or not."""
        variants = [validated(self.topologies[study.data], case) for case in study.cases]
        folders = place(variants, self.out / study.data, over_grpc=False)
        return [
            read_result(variant, seed, folder / f"seed-{seed}")
            for variant, folder in zip(variants, folders, strict=True)
            for seed in self.seeds[: 1 if study.one_seed else None]
        ]
