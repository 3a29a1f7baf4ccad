"""Classes that are isotropic Gaussians with unknown parameters, under conjugate priors.

Densities are the query's under each class. With equally likely classes their logs are the logits.
"""

import math
from typing import NamedTuple

import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.oracles.classifiers import Labels, Points, Query

Means = Float[Tensor, "episode cls dim"]
PerClass = Float[Tensor, "episode cls"]


class Summary(NamedTuple):
    """Each class's sufficient statistics."""

    size: PerClass
    total: Means
    #: The sum of squared norms.
    energy: PerClass


def summarise(context_x: Points, context_y: Labels, n_classes: int) -> Summary:
    member = F.one_hot(context_y.long(), n_classes).to(context_x.dtype)
    total = einsum(member, context_x, "episode point cls, episode point dim -> episode cls dim")
    energy = einsum(member, context_x.square().sum(-1), "episode point cls, episode point -> episode cls")
    return Summary(member.sum(1), total, energy)


def gaussian_log_density(x: Query, means: Means, variance: PerClass) -> PerClass:
    distance = (x[:, None] - means).square().sum(-1)
    return -(distance / variance + x.shape[-1] * (2 * math.pi * variance).log()) / 2


def student_log_density(x: Query, means: Means, squared_scale: PerClass, freedom: PerClass) -> PerClass:
    distance, dim = (x[:, None] - means).square().sum(-1), x.shape[-1]
    spread, power = freedom * squared_scale, (freedom + dim) / 2
    normaliser = power.lgamma() - (freedom / 2).lgamma() - dim / 2 * (math.pi * spread).log()
    return normaliser - power * (distance / spread).log1p()


def maximum_likelihood(summary: Summary) -> tuple[Means, PerClass]:
    """Each class's sample mean and variance. NaN where it has too few points: none, or under two."""
    means = summary.total / summary.size[..., None]
    scatter = summary.energy - summary.size * means.square().sum(-1)
    return means, (scatter / (summary.size * means.shape[-1])).masked_fill(summary.size < 2, math.nan)


def mean_posterior(summary: Summary, mean_std: float) -> tuple[Means, PerClass]:
    """The mean and variance of each class's mean. Both variances are in units of the class's own."""
    variance = 1 / (summary.size + mean_std**-2)
    return variance[..., None] * summary.total, variance


def precision_posterior(summary: Summary, mean_std: float, shape: float) -> tuple[PerClass, PerClass]:
    """The shape and rate of each class's Gamma-distributed precision, from the prior Gamma(shape, shape)."""
    means, _ = mean_posterior(summary, mean_std)
    scatter = summary.energy - (means * summary.total).sum(-1)
    return shape + summary.size * means.shape[-1] / 2, shape + scatter / 2
