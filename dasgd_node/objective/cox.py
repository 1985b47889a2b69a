"""Cox's partial likelihood, with Breslow's rule for ties.

A batch is one site's, so each site is a stratum with a baseline hazard of its own.
"""

import torch
from torch import Tensor

# The loss of a model that gives all rows one risk.
EQUAL_RISKS = 1.0


def cox_loss(risks: Tensor, target: Tensor) -> Tensor:
    """The negative log-likelihood for each row. `target` has a time and an event in each row.

        1 + (sum over events i of (log mean over j with t_j >= t_i of exp(r_j)) - r_i) / rows

    Peers are weighted by their rows, so dividing by the rows and not the events makes their
    average the whole likelihood. The mean and the 1 leave the gradient as it is. They make
    batches of any size and any number of events comparable, or a first batch without events
    would make every later one look like a blow-up.
    """
    if risks.numel() != len(target):
        raise ValueError(f"survival needs one risk a row, and the output is {tuple(risks.shape)}")
    earliness, order = (-target[:, 0]).sort(stable=True)
    risks, events = risks.flatten()[order], target[order, 1]
    at_risk = torch.searchsorted(earliness, earliness, right=True)
    usual = risks.logcumsumexp(0)[at_risk - 1] - at_risk.to(risks.dtype).log()
    return EQUAL_RISKS + (events * (usual - risks)).mean()
