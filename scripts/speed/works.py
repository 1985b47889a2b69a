"""What is raced: a data set, a model, an accuracy, and where each side's search ended."""

from dataclasses import dataclass

# The epochs that a run with a schedule may be given.
BUDGETS = (0.5, 0.75, 1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12, 16)


@dataclass(frozen=True)
class Work:
    """A side starts at its budget here, and takes the next until its saved model is good enough."""

    data: str
    model: str
    target: float
    flower_rate: float
    adamw_rate: float
    # In epochs: for dasgd, for dasgd with local steps, and for DistributedDataParallel.
    budget: float
    local_budget: float
    ddp_budget: float


WORKS = {
    work.data: work
    for work in (
        Work("mnist", "mnist-cnn", 0.975, 0.3, 0.03, 1.25, 2, 2.5),
        Work("cifar10", "cifar10-cnn", 0.78, 0.03, 0.01, 1.25, 2, 2),
        # No constant of dasgd's default method was chosen on this one.
        Work("fashion-mnist", "mlp", 0.88, 0.01, 0.003, 1, 2.5, 4),
    )
}
