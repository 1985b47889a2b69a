"""Running whatever the studies still lack."""

import itertools
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from dasgd_node.launch.comparison.results import Result
from dasgd_node.launch.comparison.running import compare
from dasgd_node.topology.schema import Topology
from scripts.paper.studies import Study

log = logging.getLogger("dasgd")


def run_studies(
    studies: Mapping[str, Study],
    topologies: Mapping[str, Topology],
    seeds: Sequence[int],
    out: Path,
    with_auto: bool,
    leaving: threading.Event,
) -> dict[str, list[Result]]:
    """The paper's methods run seed by seed, so that an early stop leaves whole figures."""
    results = {}
    stages = [False, True] if with_auto else [False]
    for auto, count in itertools.product(stages, range(1, len(seeds) + 1)):
        for name, study in studies.items():
            cases = [c for c in study.cases if auto or c.settings["algorithm.name"] != "auto"]
            used = seeds[: 1 if study.one_seed else count]
            log.info("study: %s", name)
            results[name] = compare(
                topologies[study.data], cases, out / study.data, used, leaving=leaving
            )
    return results
