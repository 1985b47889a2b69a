"""The runs behind each figure and claim."""

from dataclasses import dataclass
from typing import Any

from dasgd_node.launch.comparison.cases import Case
from scripts.paper.sizes import Size
from scripts.paper.topologies import ONE_PEER, PEERS

DISTRIBUTED = ("paper", "auto", "dsgd", "gradient-tracking")
CENTRALISED = ("adam", "adaptive-sgd")
# The first value of each is the paper's default.
SWEEPS = {"beta": (1.3, 1.15, 1.05), "r": (0.99, 0.5, 0.1), "mixing_rounds": (10, 3, 1)}
BUDGETS = (50, 100, 150, 250, 350, 500)
BATCHES = (8, 32, 128, 512)
PAPERS_BATCH = 128
NOISY_ITERATIONS = 500


@dataclass(frozen=True)
class Study:
    """Studies of one data set share a folder, and with it any run that they have in common."""

    data: str
    cases: list[Case]
    one_seed: bool = False


def studies(sizes: dict[str, Size]) -> dict[str, Study]:
    """By name, in the order that they run."""
    extras = {"mnist": (), "cifar10": ("dadam",), "cifar100": ()}
    return {
        "convergence": Study(
            "mushrooms",
            [_case(m, f"{m} {n}", iterations=n) for m in DISTRIBUTED for n in BUDGETS],
            one_seed=True,
        ),
        **{f"mushrooms {key}": _sweep("mushrooms", key, iterations=100) for key in SWEEPS},
        "batches": Study(
            "mushrooms", [_noisy(m, f"{m} {b}", b) for m in ("paper", "auto") for b in BATCHES]
        ),
        "noise": Study("mushrooms", [_noisy(m, m, PAPERS_BATCH) for m in DISTRIBUTED]),
        "mushrooms": Study("mushrooms", [_case(m, m) for m in DISTRIBUTED]),
        **{
            data: Study(
                data,
                [_case(m, m) for m in (*DISTRIBUTED, *more)]
                + [_pooled(m, sizes[data]) for m in CENTRALISED],
            )
            for data, more in extras.items()
        },
        **{f"mnist {key}": _sweep("mnist", key) for key in SWEEPS},
    }


def _case(method: str, label: str, **settings: Any) -> Case:
    return Case(label, {"algorithm.name": method} | settings)


def _noisy(method: str, label: str, batch: int) -> Case:
    return _case(method, label, batch_size=batch, iterations=NOISY_ITERATIONS)


def _pooled(method: str, size: Size) -> Case:
    """One peer with all the data, so that BatchNorm is centralised too."""
    return _case(method, method, evaluate_every=PEERS * size.every, **ONE_PEER)


def _sweep(data: str, key: str, **settings: Any) -> Study:
    symbol = "M" if key == "mixing_rounds" else key
    cases = [_case("paper", f"{symbol} = {v}", **{key: v}, **settings) for v in SWEEPS[key]]
    cases.insert(1, _case("auto", "auto", **settings))
    return Study(data, cases, one_seed=True)
