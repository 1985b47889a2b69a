"""Training from a script or a notebook. Nothing here starts the caller's program again."""

import json
import logging
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dasgd_node.api.arguments import (
    ModelLike,
    TopologyLike,
    build_topology,
    given_to,
    is_section,
)
from dasgd_node.api.finished import Location, load_model
from dasgd_node.api.isolation import isolated_from_caller
from dasgd_node.errors import InputError
from dasgd_node.node.folder import SUMMARY
from dasgd_node.objective.task import Given
from dasgd_node.report.wording import ending, score, shortfall

Callback = Callable[[dict[str, Any]], Any]


def join(
    model: ModelLike | None = None,
    data: Any = None,
    *,
    id: str,
    topology: TopologyLike | None = None,
    out: Location | None = None,
    on_metrics: Callback | None = None,
    on_finish: Callback | None = None,
    **settings: Any,
) -> nn.Module:
    """Take part in a network as the peer `id`, and return the model that all peers trained.

    `model` is an nn.Module, which is copied, or a `model` section. `data` is a Dataset, a
    DataLoader, a DataFrame, (inputs, targets), (train, test), a path or a `data` section. Either
    may be left to the topology.
    With `out`, the run is kept in `out/id`, and the same call resumes it.
    `on_metrics` is handed each iteration's row, and `on_finish` the summary. `settings` are the
    topology's sections, the keys of its `training` and `network`, the keys `target`, `event`,
    `time` and `task` of `data`, and `start_from`, a finished run's folder.
    """
    with _run_folder(out) as (folder, stack):
        from dasgd_node.node.life import Setup
        from dasgd_node.node.networked import local_peers, run_networked, share_of_threads

        network = build_topology(topology, model, None, {id: data}, settings)
        if network.peer(id).is_relay:
            raise InputError(
                f"{id} has `data: none`, so it gets no model; run it with `dasgd node`"
            )
        network.require_privacy_choice(given_data=data is not None and not is_section(data))
        nearby = local_peers(network, network.peer(id).id)
        torch.set_num_threads(share_of_threads(len(nearby)))
        given = _closing(stack, given_to(id, network, model, data, settings))
        setup = Setup(network, id, folder, given, on_metrics, nearby.index(id))
        leaving = threading.Event()
        # On a thread, so that Ctrl-C lands here and the node saves its state before it leaves.
        with ThreadPoolExecutor(1, "dasgd-node") as pool:
            try:
                pool.submit(run_networked, setup, leaving.is_set).result()
            finally:
                leaving.set()
        return _result(folder / id, folder / id, model, on_finish)


def simulate(
    model: ModelLike | None = None,
    datasets: Sequence[Any] | Any = None,
    *,
    topology: TopologyLike | None = None,
    out: Location | None = None,
    on_metrics: Callback | None = None,
    on_finish: Callback | None = None,
    **settings: Any,
) -> nn.Module:
    """Emulate every peer in this process, and return the model that they trained.

    `datasets` is a list with one peer's data in each place, in any form that `join` takes, or one
    `data` section for all peers. Without a topology the peers form a ring.
    """
    with _run_folder(out) as (folder, stack):
        from dasgd_node.launch import simulation
        from dasgd_node.node.life import Setup

        common = datasets is None or is_section(datasets)
        if not common and not (isinstance(datasets, list | tuple) and datasets):
            raise InputError("`datasets` must be a list with one data set a peer")
        own: dict[str | int, Any] = {} if common else dict(enumerate(datasets))
        network = build_topology(topology, model, datasets if common else None, own, settings)
        each = [None] * len(network.sites) if common else datasets
        if len(each) != len(network.sites):
            raise InputError(f"`datasets` has {len(each)} entries for {len(network.sites)} peers")
        setups = []
        for index, (peer, data) in enumerate(zip(network.sites, each, strict=True)):
            given = _closing(stack, given_to(peer, network, model, data, settings))
            setups.append(Setup(network, peer, folder, given, on_metrics, index))
        first = simulation.simulate(setups)["finished_peers"][0]
        return _result(folder / first, folder, model, on_finish)


@contextmanager
def _run_folder(out: Location | None) -> Iterator[tuple[Path, ExitStack]]:
    with isolated_from_caller(), ExitStack() as stack:
        folder = out or stack.enter_context(tempfile.TemporaryDirectory(prefix="dasgd-"))
        yield Path(folder).expanduser(), stack


def _closing(stack: ExitStack, given: Given) -> Given:
    if given.source:
        stack.callback(given.source.close)
    return given


def _result(
    peer: Path, summarised: Path, model: ModelLike | None, on_finish: Callback | None
) -> nn.Module:
    trained = load_model(peer, model=model if isinstance(model, nn.Module) else None)
    summary = json.loads((summarised / SUMMARY).read_bytes())
    verdict = summary.get("verdict")
    if warning := shortfall(verdict, summary.get("compared_with"), "epsilon" in summary):
        ended = ": ".join(filter(None, [ending(summary["stop_reason"], verdict), score(summary)]))
        logging.getLogger("dasgd").warning("The run %s. %s", ended, warning)
    if sites := ", ".join(summary.get("suspect_sites") or []):
        message = "The model does worse than chance at %s; check the labels there."
        logging.getLogger("dasgd").warning(message, sites)
    if on_finish:
        on_finish(summary)
    return trained
