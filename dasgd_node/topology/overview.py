"""What a topology implies, without loading a model."""

from dasgd_node.topology.methods import METHODS
from dasgd_node.topology.model import PAPER_MODEL_SIZES
from dasgd_node.topology.rounds import MIX_X_EVERY, PROBE_EVERY, training_plan
from dasgd_node.topology.schema import Topology


def copies_an_iteration(topology: Topology) -> float:
    """How many times an iteration a peer sends each neighbour the trained values."""
    plan = training_plan(topology.weights, topology.algorithm)
    method, full = METHODS[topology.algorithm.name], topology.training.batch_size == "full"
    vectors: float = method.vectors[full]
    if topology.algorithm.name == "auto":
        vectors += (1 / MIX_X_EVERY if plan.exact else 1) + (0 if full else 1 / PROBE_EVERY)
    elif not method.reads("mixing_rounds"):
        vectors += 1 / MIX_X_EVERY
    return len(plan.steps) * vectors


def overview(topology: Topology) -> dict[str, str]:
    """Facts by heading."""
    weights, algorithm = topology.weights, topology.algorithm
    degrees = [len(row) for row in weights.rows.values()]
    plan = training_plan(weights, algorithm)
    if METHODS[algorithm.name].reads("mixing_rounds"):
        result = f"W^{algorithm.mixing_rounds}"
    elif plan.exact:
        result = "the exact average"
    else:
        result = f"the average to {'1%' if algorithm.name == 'auto' else 'rounding'} (Chebyshev)"
    rounds = "1 round gives" if len(plan.steps) == 1 else f"{len(plan.steps)} rounds give"
    copies = copies_an_iteration(topology) * max(degrees)
    values = PAPER_MODEL_SIZES.get(topology.model.name or "")
    megabytes = copies * (values or 1e6) * (8 if topology.training.dtype == "float64" else 4) / 1e6
    noisy = topology.training.batch_size != "full"
    rounded = ", or less if rounded" if algorithm.name == "auto" and noisy else ""
    return {
        "graph": f"{len(degrees)} peers, {sum(degrees) // 2} edges, diameter {weights.diameter}",
        "spectral gap": f"{1 - weights.rho:.4g} (rho = {weights.rho:.4g})",
        "mixing": f"{algorithm.name}: {rounds} {result}",
        "traffic": f"the busiest peer sends {copies:.3g} model copies an iteration: "
        f"{megabytes:.3g} MB{'' if values else ' for each million trained values'}{rounded}",
        "quorum": f"{topology.quorum} connected peers go on if others fail",
    }
