"""Spearman's correlation, as per-episode terms that give it an interval like any other statistic's."""

import math

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.stats.intervals import Smooth

#: Of the terms that `spearman_terms` gives.
spearman = Smooth(lambda totals: totals[..., 0] / totals[..., 1])


def spearman_terms(a: Float[Tensor, "episode point"], b: Float[Tensor, "episode point"]) -> Float[Tensor, "episode 2"]:
    """Terms whose ratio is the correlation, and whose spread is that of its influence function.

    A point moves the correlation through its own ranks and by shifting the ranks of all points above it.
    Resampling fixed ranks would miss the second part. Both arguments must be NaN in the same places.
    """
    usable = ~a.isnan()
    if not usable.any():
        return torch.full((len(a), 2), math.nan, dtype=torch.float64)
    n = int(usable.sum())
    weights = torch.full((n,), 1 / n, dtype=torch.float64, requires_grad=True)
    with torch.enable_grad():
        shares = weights / weights.sum()
        u, v = (_centred_mid_ranks(values[usable], shares) for values in (a, b))
        rho = (shares * u * v).sum() / ((shares * u * u).sum() * (shares * v * v).sum()).sqrt()
        (influence,) = torch.autograd.grad(rho, weights)
    if any(values[usable].min() == values[usable].max() for values in (a, b)):
        rho = torch.tensor(math.nan)
    linearised = torch.zeros(a.shape, dtype=torch.float64).masked_scatter(usable, rho.detach() + influence)
    return torch.stack([linearised.sum(1), usable.sum(1).double()], -1)


def _centred_mid_ranks(values: Float[Tensor, " point"], shares: Float[Tensor, " point"]) -> Float[Tensor, " point"]:
    distinct, level = values.unique(return_inverse=True)
    mass = shares.new_zeros(len(distinct)).index_add(0, level, shares)
    return (mass.cumsum(0) - mass / 2 - 0.5)[level]
