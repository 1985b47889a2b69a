"""How far a run on Mushrooms ended from the optimum, as SciPy finds it."""

import numpy as np
from safetensors.numpy import load_file
from scipy.optimize import root
from scipy.special import expit

from dasgd_node.data.catalogue import read_source
from dasgd_node.launch.comparison.results import Result
from dasgd_node.node.folder import MODEL
from dasgd_node.topology.schema import Topology
from scripts.paper.topologies import L2


class Optima:
    """The paper's objective counts peers equally, and `auto`'s counts samples equally."""

    def __init__(self) -> None:
        self._found: dict[tuple[int, bool], np.ndarray] = {}

    def distance(self, result: Result) -> float:
        """From the run's saved model to the optimum of its method's objective."""
        topology = result.case.seeded(result.seed)
        key = result.seed, topology.algorithm.name == "auto"
        if key not in self._found:
            self._found[key] = _optimum(topology, pooled=key[1])
        (x,) = load_file(result.folder / topology.ids[0] / MODEL).values()
        return float(np.linalg.norm(x - self._found[key]))


def _optimum(topology: Topology, pooled: bool) -> np.ndarray:
    """Only the gap w between the two logits' weights bears on the fit, so x is (-w/2, w/2)."""
    shards = [read_source(topology, peer).open({}).train for peer in topology.ids]
    parts = [shard.take(np.arange(len(shard)), False) for shard in shards]
    inputs, labels = (np.concatenate(part).astype(float) for part in zip(*parts, strict=True))
    shares = np.concatenate([np.full(len(s), 1 if pooled else 1 / len(s)) for s in shards])
    shares = shares / shares.sum()

    def gradient_and_hessian(w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p = expit(inputs @ w)
        hessian = (inputs.T * (shares * p * (1 - p))) @ inputs + L2 / 2 * np.eye(len(w))
        return inputs.T @ (shares * (p - labels)) + L2 / 2 * w, hessian

    w = root(gradient_and_hessian, np.zeros(inputs.shape[1]), jac=True, tol=1e-14).x
    return np.stack([-w / 2, w / 2])
