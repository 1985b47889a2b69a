"""A device proves itself before it trains: its gradient must agree with the plain CPU's.

Some releases of PyTorch give wrong gradients on some devices and layouts, and raise no error. The
model moves from place to place for the proof, so there is never a second copy of it.

The model stays in evaluation mode, where nothing is drawn at random, and where BatchNorm does not
blow rounding errors up layer by layer. A small stand-in tries the kernels of training mode.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dasgd_node.data.seeds import seed_everything
from dasgd_node.models.devices import CPU, allow_tf32, first_line, has_tf32, name_of

PROOF_ROWS = 4
# A tensor's gradient may be off by these shares of its own length and of the whole gradient's.
# Rounding stays below that even at 16 bits, and a wrong kernel is off by about its whole length.
OWN_ERROR, WHOLE_ERROR = 0.2, 0.01
# The most multiplications that the CPU is given for the model's own proof: a fraction of a second
# where it will also train, and some seconds where it vouches for an accelerator.
MOST_WORK_FOR_CPU, MOST_WORK_FOR_ACCELERATOR = 1e9, 5e10

# Runs a model on a few rows that it puts on the given device.
Forward = Callable[[torch.device], Any]


@dataclass(frozen=True)
class Placement:
    """Where a model computes, how its filters lie, and whether CUDA may shorten its products."""

    device: torch.device
    channels_last: bool = False
    tf32: bool = False

    def __str__(self) -> str:
        return name_of(self.device) + ", channels-last" * self.channels_last + ", TF32" * self.tf32

    def apply(self, model: nn.Module) -> None:
        model.to(self.device)
        if has_filters(model):
            layout = torch.channels_last if self.channels_last else torch.contiguous_format
            model.to(memory_format=layout)
        if self.device.type == "cuda":
            allow_tf32(self.tf32)


PLAIN = Placement(CPU)


def has_filters(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Conv2d) for layer in model.modules())


def placements(device: torch.device, channels_last: bool, tf32: bool) -> list[Placement]:
    """All that are allowed, from the fastest down to the plain CPU."""
    return [
        Placement(*choice)
        for place in dict.fromkeys([device, CPU])
        for choice in product(
            [place],
            dict.fromkeys([channels_last, False]),
            dict.fromkeys([tf32 and has_tf32(place), False]),
        )
    ]


def prove(
    model: nn.Module, forward: Forward, multiplications: float, wanted: list[Placement]
) -> tuple[Placement, list[str]]:
    """Leave the model in the first placement that passes. Also tells why each before it failed.

    A model that is too large for the CPU, or whose gradient cannot be compared, only has to run.
    """
    if wanted == [PLAIN]:
        return PLAIN, []
    most = MOST_WORK_FOR_CPU if wanted[0].device == CPU else MOST_WORK_FOR_ACCELERATOR
    # A scripted model's recurrent layers cannot be told from the rest, and cuDNN needs that.
    scripted = any(isinstance(layer, torch.jit.ScriptModule) for layer in model.modules())
    own = _reference(model, forward) if multiplications <= most and not scripted else None
    stand_in = _stand_in()
    witnesses = [
        (*stand_in, _gradient(*stand_in, PLAIN)),
        *([(model, forward, own)] if own else []),
    ]
    failures = []
    for placement in wanted[:-1]:
        try:
            if not all(_agree(_gradient(m, run, placement), right) for m, run, right in witnesses):
                failures.append(f"{placement} gives another gradient than the plain CPU")
                continue
            if not own:
                placement.apply(model)
                with torch.no_grad():
                    forward(placement.device)
            return placement, failures
        except Exception as error:
            failures.append(f"{placement} fails with {first_line(error)}")
    PLAIN.apply(model)
    return PLAIN, failures


def _reference(model: nn.Module, forward: Forward) -> list[Tensor] | None:
    """None if the CPU gives no gradient, or one that rests on draws, which devices make apart."""
    try:
        gradient = _gradient(model, forward, PLAIN)
    except Exception:
        return None
    drew = not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())
    return gradient if not drew and 0 < _length(gradient) < torch.inf else None


def _gradient(model: nn.Module, forward: Forward, placement: Placement) -> list[Tensor]:
    """Of a fixed random sum of the outputs, for each trained tensor, on the CPU."""
    placement.apply(model)
    seed_everything(0)
    random = torch.Generator().manual_seed(0)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.zero_grad()
    try:
        with _recurrent_layers_training(model):
            leaves = tree_leaves(forward(placement.device))
            outputs = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
            sums = [
                (out * torch.randn(out.shape, generator=random).to(out)).sum() for out in outputs
            ]
            torch.autograd.backward(sums)
        return [torch.zeros(()) if p.grad is None else p.grad.to_dense().cpu() for p in trained]
    finally:
        model.zero_grad()


@contextmanager
def _recurrent_layers_training(model: nn.Module) -> Iterator[None]:
    """cuDNN gives their gradient only in training mode. Their dropout is off meanwhile."""
    kept = {m: (m.training, m.dropout) for m in model.modules() if isinstance(m, nn.RNNBase)}
    try:
        for layer in kept:
            layer.training, layer.dropout = True, 0.0
        yield
    finally:
        for layer, old in kept.items():
            layer.training, layer.dropout = old


def _agree(found: list[Tensor], reference: list[Tensor]) -> bool:
    slack = WHOLE_ERROR * _length(reference)
    return all(
        (own - right).norm() <= OWN_ERROR * right.norm() + slack
        for own, right in zip(found, reference, strict=True)
    )


def _length(gradient: list[Tensor]) -> float:
    return float(torch.stack([part.norm().double() for part in gradient]).norm())


def _stand_in() -> tuple[nn.Module, Forward]:
    """The usual layers, among them all whose kernels are known to have been wrong."""
    seed_everything(0)
    images = torch.randn(PROOF_ROWS, 3, 16, 16)
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.AvgPool2d(3, 2, 1),
        nn.GroupNorm(2, 8),
        nn.Flatten(2),
        nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True),
        nn.Linear(16, 4),
    )
    return model, lambda device: model(images.to(device))
