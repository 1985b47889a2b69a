"""Random draws as a function of where they happen, so that a resume needs no generator state."""

import hashlib
import random

import numpy as np
import torch


def derive(*where: object) -> int:
    """A 32-bit seed for a place in the run, such as (seed, peer, "batch", iteration)."""
    return int.from_bytes(hashlib.blake2b(repr(where).encode(), digest_size=4).digest(), "big")


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators that a model on `device` draws from. Cheaper than torch.manual_seed."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    elif device.type == "mps":
        torch.mps.manual_seed(seed)


def seed_everything(seed: int) -> None:
    """Seed all that a user's factory or dataset might draw from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)
