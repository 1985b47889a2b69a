"""How much data and training each image set gets."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """`batch` is a peer's. `every` is the iterations of five peers between evaluations."""

    train: int
    test: int
    epochs: int
    batch: int
    every: int


FULL = {
    "mnist": Size(60_000, 10_000, epochs=20, batch=128, every=47),
    "cifar10": Size(50_000, 10_000, epochs=80, batch=128, every=78),
    "cifar100": Size(50_000, 10_000, epochs=80, batch=128, every=78),
}
REDUCED = {
    "mnist": Size(4000, 1000, epochs=8, batch=16, every=25),
    "cifar10": Size(4000, 1000, epochs=6, batch=16, every=25),
    "cifar100": Size(4000, 1000, epochs=4, batch=32, every=10),
}
