"""Cox's partial likelihood, with Breslow's rule for ties.

A batch is one site's, so each site is a stratum with a baseline hazard of its own.
"""

import torch
from torch import Tensor


def cox_loss(risks: Tensor, target: Tensor) -> Tensor:
    """The negative log-likelihood for each row. `target` has a time and an event in each row.

        sum over events i of (log sum over j with t_j >= t_i of exp(r_j)) - r_i

    It is divided by the rows and not the events. Peers are weighted by their rows, so their
    average is then the whole likelihood, and a batch with no event has a loss of zero.
    """
    if risks.numel() != len(target):
        raise ValueError(f"survival needs one risk a row, and the output is {tuple(risks.shape)}")
    earliness, order = (-target[:, 0]).sort(stable=True)
    risks, events = risks.flatten()[order], target[order, 1]
    last_tied = torch.searchsorted(earliness, earliness, right=True) - 1
    return (events * (risks.logcumsumexp(0)[last_tied] - risks)).mean()
