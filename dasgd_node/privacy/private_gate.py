"""The gate under differential privacy: public facts pass as they are, and all else with noise."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor

from dasgd_node.collectives.sum import Piece, masked_mean
from dasgd_node.collectives.trees import all_gather, all_reduce, decide
from dasgd_node.errors import InputError
from dasgd_node.privacy.budget import Allocation, Budget, Spending
from dasgd_node.privacy.gate import Fact, Gate
from dasgd_node.privacy.masks import Masks, secret_normal
from dasgd_node.transport.group import Group
from dasgd_node.transport.tls import Identity

# What tells nothing of any person beyond the sites' sizes and columns, or is made of releases.
PUBLIC = {Fact.SETTINGS, Fact.SIZES, Fact.COLUMNS, Fact.STATE}
# `secret_normal` stays within this many deviations.
NOISE_REACH = 9
# Each member's noise spans at least this many integers, so that rounding it hides nothing.
LEAST_NOISE_STEPS = 64
# More people than a site can have.
MOST_PEOPLE = 2**32


class PrivateGate(Gate):
    """Making one is a collective call. Each release is on disk before any of it is sent.

    A release is a sum over the members. Each adds its share of the noise and masks that cancel
    only in the whole sum. `identity` is None only where all peers are threads of one process.
    """

    private = True

    def __init__(self, group: Group, budget: Budget, identity: Identity | None) -> None:
        super().__init__(group)
        self.budget = budget
        # A peer that has lost its folder learns here what the run has spent.
        budget.catch_up(all_reduce(group, "spending", budget.spending, Spending, Spending.most))
        self._masks = Masks(group, budget.privacy.colluders, identity)

    def noise(self, share: float) -> float:
        """The deviation of the noise that a release gets for this fraction of the budget."""
        return self.budget.whole_sigma / math.sqrt(share)

    def noisy_sum(self, fact: Fact, values: np.ndarray, share: float) -> np.ndarray:
        """Before training: the sum over all members plus noise, with the same bits at each.

        Adding or removing a person may change `values` by at most 1 in L2 norm, and their
        number may depend only on what is public or has been released.
        """
        self.budget.spend_on_preprocessing(sigma := self.noise(share))
        return self._sum(fact, values, sigma)

    def frequent(self, fact: Fact, counts: Mapping[str, float], share: float) -> list[str]:
        """Before training: the words whose count at some member, plus noise, passes a threshold.

        A person may add to at most one word, and at most 1. A word has no place in a sum until
        all know it, so each member adds the whole noise.
        """
        self.budget.spend_on_preprocessing(sigma := self.noise(share), word_lists=1)
        threshold = 1 - sigma * NormalDist().inv_cdf(self.budget.word_delta)
        noises = zip(counts.items(), secret_normal(len(counts)).tolist(), strict=True)
        own = sorted(word for (word, count), noise in noises if count + sigma * noise > threshold)
        told = all_gather(self._group, fact.name.lower(), own, list[str])
        return sorted({word for words in told.values() for word in words})

    def allocate(
        self,
        people: Sequence[int],
        tested: int,
        values: int,
        steps: int | None,
        epochs: float | None,
    ) -> Allocation:
        """The first member's plan for what is left, as `Budget.allocate` makes it."""

        def plan() -> Allocation | str:
            try:
                return self.budget.allocate(people, tested, values, steps, epochs)
            except InputError as error:
                return str(error)

        if isinstance(found := decide(self._group, "plan", plan, Allocation | str), str):
            raise InputError(f"{found:.500}")
        return found

    def noisy_gradients(self, pieces: Sequence[Piece], x: Tensor) -> None:
        """One planned step. The masks cancel only if all members took their gradients at this x."""
        allocation = self.budget.spend_on_step()
        context = hashlib.sha256(x.cpu().numpy().data).hexdigest() + allocation.model_dump_json()
        sigma, people = allocation.training.sigma, allocation.most_people
        self._release(Fact.GRADIENTS, pieces, sigma, people, context)

    def noisy_scores(self) -> Callable[[np.ndarray, float], np.ndarray] | None:
        """After training: spend one try at the scores, or give None if void ones have used all.

        The function is like `noisy_sum`, for shares of that try that add up to at most 1.
        """
        if (sigma := self.budget.spend_on_scores()) is None:
            return None
        shares: list[float] = []

        def release(values: np.ndarray, share: float) -> np.ndarray:
            shares.append(share)
            if math.fsum(shares) > 1:
                raise ValueError("the scores' releases pass their share of the budget")
            if self.budget.split_again and self.budget.spending.held_out_scores:
                # Its held-out people may have been trained on, so they have no budget for scores.
                values = np.zeros_like(values)
            return self._sum(Fact.SCORES, values, sigma / math.sqrt(share))

        return release

    def _admit(self, fact: Fact) -> str:
        if fact not in PUBLIC:
            raise InputError(
                f"under `privacy: {{epsilon: ...}}` a device does not tell {fact.value}; "
                "drop what asks for that, or choose `privacy: trusted`"
            )
        return super()._admit(fact)

    def _sum(self, fact: Fact, values: np.ndarray, sigma: float) -> np.ndarray:
        own = torch.tensor(values, dtype=torch.float64)
        piece = Piece("sum", self.members[0], own, [len(own)], own)
        self._release(fact, [piece], sigma, MOST_PEOPLE, repr(len(own)))
        return own.numpy() * len(self.members)

    def _release(
        self, fact: Fact, pieces: Sequence[Piece], sigma: float, people: int, context: str
    ) -> None:
        """Fill each piece's result from the noisy mean. No member has over `people` people."""
        members = len(self.members)
        # The members that do not collude add the whole variance between them.
        own_sigma = sigma / math.sqrt(max(members - self.budget.privacy.colluders, 1))
        bound = math.ceil(people + NOISE_REACH * own_sigma).bit_length()
        step_at_32_bits = math.ldexp(1, bound + members.bit_length() - 31)
        bits = 32 if own_sigma >= LEAST_NOISE_STEPS * step_at_32_bits else 64
        noisy = [
            replace(
                piece,
                values=secret_normal(len(piece.values)).mul_(own_sigma).add_(piece.values.cpu()),
                sizes=[len(piece.values)],
                bits_up=bits,
            )
            for piece in pieces
            if len(piece.values)
        ]
        tag = fact.name.lower()
        mask = self._masks.fresh(f"{tag} {context}")
        masked_mean(self._group, tag, noisy, {piece.name: (bound,) for piece in noisy}, mask)
