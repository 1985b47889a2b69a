"""A comparison's runs, one after another."""

import gc
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from dasgd_node.errors import DasgdError, DivergedError, InputError, Interrupted
from dasgd_node.launch.comparison.cases import Case, Variant, refuse_too_many, validated
from dasgd_node.launch.comparison.folders import finished_runs, holding, place
from dasgd_node.launch.comparison.listing import ListedCase, ListedRun, Listing
from dasgd_node.launch.comparison.results import Result, read_result, write_table
from dasgd_node.launch.outcome import write_summary
from dasgd_node.launch.processes import Watch, launch
from dasgd_node.node.folder import MODEL
from dasgd_node.topology.schema import Topology
from dasgd_node.transport import node_pb2 as pb

log = logging.getLogger("dasgd")

SEEDS = (42, 1010, 2024)


def compare(
    topology: Topology,
    cases: Sequence[Case],
    out: Path,
    seeds: Sequence[int] = SEEDS,
    *,
    order: Literal["seed", "case"] = "seed",
    over_grpc: bool = False,
    leaving: threading.Event | None = None,
    watch: Watch | None = None,
) -> list[Result]:
    """Run whatever `out` still lacks, and return a result for each case and seed, case by case.

    By `seed`, every case runs with one seed before any runs with the next. A run that diverges
    is recorded. Any other failure is raised, and so is `Interrupted` once `leaving` is set.
    Progress goes to the logger `dasgd`, and the running nodes' statuses to `watch`.
    """
    seeds, leaving = list(dict.fromkeys(seeds)), leaving or threading.Event()
    variants = _validate(topology, cases, seeds)
    with holding(out):
        results = _plan(variants, seeds, out, over_grpc)
        queue = sorted(results, key=lambda run: seeds.index(run.seed) if order == "seed" else 0)
        due: dict[Path, Result] = {}
        for run in queue:
            if run.state == "unfinished":
                due.setdefault(run.folder, run)
        if kept := len({run.folder for run in results}) - len(due):
            log.info("%s has %d of the %d runs already", out, kept, kept + len(due))
        _try_loading([run.case for run in due.values()], leaving)
        for number, run in enumerate(due.values(), 1):
            if leaving.is_set():
                raise Interrupted("interrupted; the same command resumes")
            log.info("run %d of %d: %s, seed %d", number, len(due), run.case.label, run.seed)
            try:
                _run(run, over_grpc, leaving, watch)
            except DivergedError as error:
                log.warning("%s", error)
            except DasgdError as error:
                raise type(error)(f"case '{run.case.label}', seed {run.seed}: {error}") from None
            results = [
                read_result(old.case, old.seed, old.folder) if old.folder == run.folder else old
                for old in results
            ]
            write_table(results, out)
            # Nodes refer to themselves, and hold their data until they are collected.
            gc.collect()
    return results


def _validate(topology: Topology, cases: Sequence[Case], seeds: Sequence[int]) -> list[Variant]:
    refuse_too_many(len(cases) * len(seeds))
    labels = [case.label for case in cases]
    if not (cases and seeds):
        raise InputError("a comparison needs at least one case and one seed")
    if twice := [label for label in labels if labels.count(label) > 1]:
        raise InputError(f"two cases have the label '{twice[0]}'; give each its own")
    variants = [validated(topology, case) for case in cases]
    for seed in seeds:
        variants[0].seeded(seed)
    dropped = {v.topology.algorithm.name: v.dropped for v in variants if v.dropped}
    for method, keys in dropped.items():
        log.info("`%s` does not use the file's %s", method, ", ".join(keys))
    return variants


def _plan(
    variants: Sequence[Variant], seeds: Sequence[int], out: Path, over_grpc: bool
) -> list[Result]:
    """List every run in comparison.json and comparison.csv, as its folder now stands."""
    listed, results = [], []
    for case, folder in zip(variants, place(variants, out, over_grpc), strict=True):
        runs = [ListedRun(seed=seed, folder=f"{folder.name}/seed-{seed}") for seed in seeds]
        listed.append(ListedCase(label=case.label, settings=case.settings, runs=runs))
        results += [read_result(case, run.seed, out / run.folder) for run in runs]
    Listing(cases=listed).write(out)
    write_table(results, out)
    if others := finished_runs(out) - {result.folder for result in results}:
        log.info("finished runs in %s that are kept, but not compared now: %d", out, len(others))
    return results


def _run(run: Result, over_grpc: bool, leaving: threading.Event, watch: Watch | None) -> None:
    topology = run.case.seeded(run.seed)
    # A simulation sets its event when it ends, so each run has one of its own.
    leave = threading.Event()

    def attend(statuses: list[pb.StatusReply]) -> None:
        if leaving.is_set():
            leave.set()
        if watch:
            watch(statuses)

    if all((run.folder / peer / MODEL).exists() for peer in topology.sites):
        # An earlier call was killed between the last model and the summary.
        write_summary(topology, run.folder, seconds=0)
    elif over_grpc:
        launch(topology, run.folder, leave, attend)
    else:
        from dasgd_node.launch.simulation import simulate
        from dasgd_node.node.life import Setup

        ids = enumerate(topology.sites)
        simulate(
            [Setup(topology, peer, run.folder, local_index=i) for i, peer in ids], leave, attend
        )


def _try_loading(cases: Sequence[Variant], leaving: threading.Event) -> None:
    """Load what only later cases need, so that a wrong path fails now and not hours later.

    Each model, data, device and loss is tried once. The first case is about to try its own.
    """
    tried: set[str] = set()
    for case in cases:
        topology, training = case.topology, case.topology.training
        for peer in map(topology.peer, topology.sites):
            own = topology.data_of(peer), peer.device
            needs = repr((topology.model, training.functions, *own))
            if not (needs in tried or case is cases[0] or leaving.is_set()):
                try:
                    _load(topology, peer.id)
                except InputError as error:
                    raise InputError(f"case '{case.label}': {peer.id}: {error}") from None
            tried.add(needs)


def _load(topology: Topology, peer_id: str) -> None:
    from dasgd_node.objective.losses import measures
    from dasgd_node.objective.task import Given, Task

    Task(topology, peer_id, Given(), local_index=0)
    # A loss that is left out is a built-in one, and any of them stands for it here.
    measures(topology.training.loss or "mse", topology.training.metric, topology.folder)
