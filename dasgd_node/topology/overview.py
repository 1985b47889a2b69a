"""What a topology implies, without loading a model."""

from dasgd_node.errors import InputError
from dasgd_node.topology.model import PAPER_MODEL_SIZES
from dasgd_node.topology.rounds import MIX_X_EVERY, gossip_plan
from dasgd_node.topology.schema import Topology


def copies_an_iteration(topology: Topology) -> float:
    """How many times an iteration a peer sends each neighbour the trained values, at most."""
    method = topology.algorithm.spec
    if method.sums:
        # A tree crosses each of its links once in each direction.
        return 1
    vectors: float = method.vectors[topology.training.batch_size == "full"]
    if not method.reads("mixing_rounds"):
        vectors += 1 / MIX_X_EVERY
    return len(gossip_plan(topology.weights, topology.algorithm).steps) * vectors


def overview(topology: Topology) -> dict[str, str]:
    """Facts by heading."""
    weights = topology.weights
    degrees = [len(row) for row in weights.rows.values()]
    peers = f"{len(degrees)} peer{'s' * (len(degrees) > 1)}"
    edges = f"{sum(degrees) // 2} edge{'s' * (sum(degrees) != 2)}"
    return {
        "graph": f"{peers}, {edges}, diameter {weights.diameter}",
        **({"relays": _relays(topology)} if topology.links.relays else {}),
        "spectral gap": f"{1 - weights.rho:.4g} (rho = {weights.rho:.4g})",
        "mixing": f"{topology.algorithm.name}: {_mixing(topology)}",
        "traffic": _traffic(topology, degrees),
        "quorum": f"{topology.quorum} connected peers go on if others fail",
        "privacy": _privacy(topology),
    }


def _relays(topology: Topology) -> str:
    names = ", ".join(peer for peer in topology.ids if peer in topology.links.relays)
    return f"{names}, with no data; the rest of this counts only the peers that hold some"


def _privacy(topology: Topology) -> str:
    if budget := topology.budget:
        members = "any one member" if budget.colluders == 1 else f"any {budget.colluders} members"
        return (
            f"epsilon {budget.epsilon:g} and delta {budget.delta:g} for each person, "
            f"against {members} and whoever gets the model"
        )
    if topology.privacy:
        return "trusted: members can work out one another's rows"
    try:
        topology.require_privacy_choice()
    except InputError:
        return (
            "not stated, so real devices will refuse to start; "
            "add `privacy: {epsilon: 3}` or `privacy: trusted`"
        )
    return "not stated, so no noise is added; public data or a single peer needs none"


def _mixing(topology: Topology) -> str:
    algorithm = topology.algorithm
    if algorithm.spec.sums:
        return f"the exact sum over trees, in at most {2 * topology.weights.diameter} hops"
    plan = gossip_plan(topology.weights, algorithm)
    if algorithm.spec.reads("mixing_rounds"):
        result = f"W^{algorithm.mixing_rounds}"
    else:
        result = "the exact average" if plan.exact else "the average to rounding (Chebyshev)"
    rounds = "1 round gives" if len(plan.steps) == 1 else f"{len(plan.steps)} rounds give"
    return f"{rounds} {result}"


def _traffic(topology: Topology, degrees: list[int]) -> str:
    values = PAPER_MODEL_SIZES.get(topology.model.name or "")
    megabytes = (values or 1e6) * (8 if topology.training.dtype == "float64" else 4) / 1e6
    unit = "MB" if values else "MB for each million trained values"
    most = copies_an_iteration(topology) * max(degrees)
    if not topology.algorithm.spec.sums:
        sent = f"{most:.3g} model copies an iteration: {most * megabytes:.3g} {unit}"
        return f"the busiest peer sends {sent}"
    mean = 2 * (len(degrees) - 1) / len(degrees)
    if topology.network.traffic == "low":
        return "3 bits a value, every few iterations; `--link RATE` forecasts the bytes"
    copies = "copy" if mean == 1 else "copies"
    return (
        f"a peer sends {mean:.3g} model {copies} an iteration on average, "
        f"and none over {most:.3g}: {mean * megabytes:.3g} {unit}, or less if rounded"
    )
