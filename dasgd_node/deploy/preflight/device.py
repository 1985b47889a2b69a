"""The checks that need no neighbour: data, model, accelerator and memory."""

import os
import resource
import sys
import time
from collections.abc import Generator

import torch

from dasgd_node.deploy.preflight import Finding
from dasgd_node.errors import DasgdError, InputError
from dasgd_node.objective.task import Given, Task
from dasgd_node.privacy.gate import Gate
from dasgd_node.topology.data import FILE_KINDS
from dasgd_node.topology.reading import parse_topology
from dasgd_node.topology.schema import Topology

# Copies of the trained values beyond the model's own: x, trackers, gradients, moments, the last
# good point and a checkpoint; and for each neighbour, two parcels in and one out of two vectors.
COPIES, COPIES_A_NEIGHBOUR = 12, 6


def check_device(topology: Topology, me: str) -> Generator[Finding, None, dict[str, str]]:
    """Load everything as the node would and take a gradient. Returns the model's shapes."""
    shapes: dict[str, str] = {}
    from_files = topology.data_of(topology.peer(me)).name in FILE_KINDS
    try:
        task = Task(_alone(topology, me) if from_files else topology, me, Given(), local_index=0)
        shapes = dict(task.shapes)
        try:
            terms = task.negotiate(Gate.alone(me))
        except InputError as error:
            if not from_files or len(topology.peers) == 1:
                raise
            # Classes and columns are settled by all peers: one class at a site is no fault.
            mend = "nothing, if the other peers' data makes up for it; the model was not tried"
            yield Finding("data", f"it can be read, but taken alone: {error}", mend)
            yield _accelerator(task.device, topology.peer(me).device)
            return shapes
        yield Finding("data", f"{terms.samples[me]:,} training samples")
        learner = task.learner(terms)
        x = learner.flat.read()
        learner.gradient(x, 0)
        began = time.perf_counter()
        gradient = learner.gradient(x, 1)[0]
        if not gradient.isfinite().all():
            raise InputError("the first gradient is not finite; check the loss and inputs' scale")
        seconds = time.perf_counter() - began
    except DasgdError as error:
        yield Finding.of("data and model", error)
        return shapes
    yield Finding("model", f"{len(x):,} trained values; a gradient takes {seconds * 1e3:.3g} ms")
    yield _accelerator(task.device, topology.peer(me).device)
    neighbours = len(topology.weights.rows[me])
    yield _memory(task.device, x.nbytes * COPIES, x.nbytes * COPIES_A_NEIGHBOUR * neighbours)
    return shapes


def _alone(topology: Topology, me: str) -> Topology:
    """Files are shared out by comparing all peers' digests, which are not to be had yet."""
    kept = topology.model_dump(
        mode="json", exclude_unset=True, exclude={"peers", "graph", "edges", "network"}
    )
    peer = topology.peer(me).model_dump(mode="json", exclude_unset=True)
    return parse_topology(kept | {"peers": [peer], "edges": []}, topology.folder)


def _accelerator(device: torch.device, wanted: str) -> Finding:
    if device.type == "cuda":
        return Finding("accelerator", f"{device}, {torch.cuda.get_device_name(device)}")
    if wanted == "auto" and any(map(os.path.exists, ("/dev/nvidia0", "/etc/nv_tegra_release"))):
        return Finding(
            "accelerator",
            f"this device has an NVIDIA GPU, but torch {torch.__version__} cannot use it",
            "install a CUDA build of torch that fits the driver, or set `device: cpu`",
        )
    return Finding("accelerator", "mps" if device.type == "mps" else "none; the CPU computes")


def _memory(device: torch.device, state: int, buffers: int) -> Finding:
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
