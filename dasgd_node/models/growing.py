"""An earlier run's weights, moved into a model with more inputs or classes.

On rows that hold nothing new, the grown model gives the earlier classes their earlier outputs.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

Weights = Mapping[str, Tensor]


def with_inputs(saved: Weights, fresh: Weights, wider: Weights, sources: Sequence[int]) -> Weights:
    """`sources` has each input's earlier place or -1. `wider` is `fresh` with one more input.

    An axis that grows with the inputs is taken to end in equally many entries for each.
    """
    moved = dict(saved)
    for name in saved.keys() & fresh.keys() & wider.keys():
        like = fresh[name]
        for axis in range(like.ndim if saved[name].ndim == like.ndim else 0):
            if (each := wider[name].shape[axis] - like.shape[axis]) > 0:
                lead = like.shape[axis] - each * len(sources)
                owned = [
                    lead + each * s + k if s >= 0 else -1 for s in sources for k in range(each)
                ]
                # Weights that read a new input start at zero. What it owns itself starts afresh.
                filler = torch.zeros_like(like) if axis else like
                moved[name] = _gathered(moved[name], axis, [*range(lead), *owned], filler)
    return moved


def with_classes(saved: Weights, head: Weights, sources: Sequence[int]) -> Weights:
    """`head` has the last layer's fresh tensors, and `sources` each class's earlier place or -1."""
    fitting = (name for name in head if name in saved and len(head[name]) == len(sources))
    return {**saved, **{name: _gathered(saved[name], 0, sources, head[name]) for name in fitting}}


def _gathered(old: Tensor, axis: int, sources: Sequence[int], filler: Tensor) -> Tensor:
    """A tensor that cannot be gathered is left as it is, for the loading to refuse."""
    places = torch.tensor(sources)
    others = [slice(None) if other == axis else slice(size) for other, size in enumerate(old.shape)]
    taken = old.index_select(axis, places.clamp(0, old.shape[axis] - 1))
    if max(sources) >= old.shape[axis]:
        return old
    new = (places < 0).view([-1 if other == axis else 1 for other in range(old.ndim)])
    # Another axis may not have grown yet.
    filler = filler.detach()[tuple(others)].to(old)
    return torch.where(new, filler, taken) if filler.shape == taken.shape else old
