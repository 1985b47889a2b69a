"""The checks that need no neighbour: data, model, accelerator and memory."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Generator

import torch

from dasgd_node.data.spec import DataSpec
from dasgd_node.deploy.preflight import Finding
from dasgd_node.deploy.preflight.budget import dry_negotiation, dry_task, quiet, tally_of
from dasgd_node.errors import DasgdError, InputError, StorageError
from dasgd_node.models.devices import CPU, name_of
from dasgd_node.node.system import require_supported_system
from dasgd_node.node.tally import tally_folder
from dasgd_node.objective.learner import Learner
from dasgd_node.objective.private import PrivateGradients
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.gate import Gate
from dasgd_node.topology.data import FILE_KINDS
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.schema import Topology
from dasgd_node.topology.settings import Privacy

# Copies of the trained values beyond the model's own: x, trackers, gradients, moments, the last
# good point and a checkpoint; and for each neighbour, two parcels in and one out of two vectors.
COPIES, COPIES_A_NEIGHBOUR = 12, 6
# One site has too few people for the run's own noise, so it is tried with next to none.
TRIAL_PRIVACY = Privacy.model_validate({"epsilon": 100})
TRIAL_PEOPLE = 64


def check_device(topology: Topology, me: str) -> Generator[Finding, None, dict[str, str]]:
    """Load everything as the node would and take a gradient. Returns the model's shapes."""
    require_supported_system()
    shapes: dict[str, str] = {}
    from_files = topology.data_of(topology.peer(me)).name in FILE_KINDS
    if privacy := topology.budget:
        yield _tally_folder()
    try:
        task = trial_task(topology, me)
        if privacy:
            yield Finding("tally", tally_of(task, privacy) or "nothing is spent on this data yet")
        shapes = dict(task.shapes)
        try:
            terms = trial_spec(topology, task, me)
        except InputError as error:
            # Under privacy, the classes of a factory's data are counted over all peers too.
            shared = (from_files or privacy) and len(topology.sites) > 1
            if not shared or (privacy and topology.data_of(topology.peer(me)).limit):
                raise
            # Classes and columns are settled by all peers: one class at a site is no fault.
            mend = "nothing, if the other peers' data makes up for it; the model was not tried"
            yield Finding("data", f"it can be read, but taken alone: {error}", mend)
            yield _accelerator(task.device, topology.peer(me).device, name_of(task.device))
            return shapes
        yield Finding("data", f"{terms.samples[me]:,} training samples")
        learner = task.learner(terms)
        x = learner.flat.read()
        what, take_gradient = trial_gradient(learner, x)
        take_gradient(0)
        began = time.perf_counter()
        gradient = take_gradient(1)
        if not gradient.isfinite().all():
            raise InputError("the first gradient is not finite; check the loss and inputs' scale")
        seconds = time.perf_counter() - began
    except DasgdError as error:
        yield Finding.of("data and model", error)
        return shapes
    yield Finding("model", f"{len(x):,} trained values; {what} takes {seconds * 1e3:.3g} ms")
    device = learner.model.device
    yield _accelerator(device, topology.peer(me).device, learner.model.description())
    neighbours = len(topology.weights.rows[me])
    yield _memory(device, x.nbytes * COPIES, x.nbytes * COPIES_A_NEIGHBOUR * neighbours)
    return shapes


def trial_task(topology: Topology, me: str) -> Task:
    if topology.budget:
        return dry_task(topology, me)
    from_files = topology.data_of(topology.peer(me)).name in FILE_KINDS
    return Task(alone(topology, me) if from_files else topology, me, Given(), 0)


def trial_spec(topology: Topology, task: Task, me: str) -> DataSpec:
    if not topology.budget:
        return task.negotiate(Gate.alone(me))
    if len(topology.sites) == 1:
        return dry_negotiation({me: task}, topology.budget)[0]
    with quiet(logging.WARNING):
        return dry_negotiation({me: task}, TRIAL_PRIVACY)[0]


def trial_gradient(learner: Learner, x: torch.Tensor) -> tuple[str, Callable[[int], torch.Tensor]]:
    """The kind of gradient that the run takes, and a function from an iteration to one."""
    if not learner.spec.private:
        return "a gradient", lambda iteration: learner.gradient(x, iteration)[0]
    gradients, samples = PrivateGradients(learner), learner.samples
    people = samples.secret_sample(1)[:TRIAL_PEOPLE]

    def take(_: int) -> torch.Tensor:
        total, loss = gradients.sum(x, people, samples.fetch)
        if people and loss is None:
            raise InputError("no person's gradient is finite; check the loss and inputs' scale")
        return total

    return f"a private gradient of {len(people)} people", take


def _tally_folder() -> Finding:
    folder = tally_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        mend = "set XDG_STATE_HOME to a folder that the node can write, and that outlasts the run"
        text = f"cannot write {folder}: {error.strerror}"
        return Finding("tally folder", text, mend, StorageError)
    return Finding("tally folder", f"{folder} can be written")


def alone(topology: Topology, me: str) -> Topology:
    """Files are shared out by comparing all peers' digests, which are not to be had yet."""
    kept = topology.model_dump(
        mode="json", exclude_unset=True, exclude={"peers", "graph", "edges", "network"}
    )
    peer = topology.peer(me).model_dump(mode="json", exclude_unset=True)
    return parse_topology(kept | {"peers": [peer], "edges": []}, topology.folder)


def _accelerator(device: torch.device, wanted: str, description: str) -> Finding:
    has_gpu = any(map(os.path.exists, ("/dev/nvidia0", "/etc/nv_tegra_release")))
    if device == CPU and wanted != "cpu" and (has_gpu or wanted != "auto"):
        return Finding(
            "accelerator",
            f"torch {torch.__version__} cannot use this device's GPU; computing on {description}",
            "install a build of torch that fits the GPU and its driver, or set `device: cpu`",
        )
    return Finding("accelerator", f"{'none; ' * (device == CPU)}computing on {description}")


def _memory(device: torch.device, state: int, buffers: int) -> Finding:
    # Windows has no such module, and imports this one for `dasgd check`.
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak *= 1 if sys.platform == "darwin" else 1024
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    pools = {"memory": (peak + state + buffers, total)}
    if device.type == "cuda":
        on_gpu = torch.cuda.max_memory_reserved(device) + state
        pools["GPU memory"] = on_gpu, torch.cuda.mem_get_info(device)[1]
    text = ", ".join(
        f"about {need / 1e9:.1f} of {has / 1e9:.1f} GB of {name}"
        for name, (need, has) in pools.items()
    )
    share = max(need / has for need, has in pools.values())
    mend = "lower training.batch_size, freeze layers or use a smaller model" if share > 0.8 else ""
    return Finding("memory", f"needs {text}", mend, InputError if share > 1 else None)
