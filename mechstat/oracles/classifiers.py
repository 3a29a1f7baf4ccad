"""Classical two-class rules fitted to the context. Each returns the query's logit of class 1."""

import math

import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from mechstat.oracles.variance import class_energies, variance_llr

Points = Float[Tensor, "episode point dim"]
Labels = Int[Tensor, "episode point"]
Query = Float[Tensor, "episode dim"]
Logit = Float[Tensor, " episode"]


def kernel(context_x: Points, context_y: Labels, query_x: Query, scale: float = 1.0) -> Logit:
    """Nadaraya-Watson with the kernel exp(scale x · x'). Infinite where the context holds one class."""
    scores = scale * einsum(context_x, query_x, "episode point dim, episode dim -> episode point")
    # The smoothed label rounds to 0 or 1 long before its logit stops being finite.
    log_mass = [scores.masked_fill(context_y != label, -math.inf).logsumexp(-1) for label in (0, 1)]
    return log_mass[1] - log_mass[0]


def centred_kernel(context_x: Points, context_y: Labels, query_x: Query) -> Logit:
    """The same kernel, after subtracting the context's mean from every point."""
    centroid = context_x.mean(1)
    return kernel(context_x - centroid[:, None], context_y, query_x - centroid)


def class_means(context_x: Points, context_y: Labels) -> Float[Tensor, "episode 2 dim"]:
    """NaN for a class that the context lacks."""
    member = F.one_hot(context_y.long(), 2).to(context_x.dtype)
    totals = einsum(member, context_x, "episode point cls, episode point dim -> episode cls dim")
    return totals / member.sum(1)[..., None]


def lda(context_x: Points, context_y: Labels, query_x: Query) -> Logit:
    """The likelihood ratio of two unit Gaussians at the class means."""
    means = class_means(context_x, context_y)
    difference, midpoint = means[:, 1] - means[:, 0], means.mean(1)
    return einsum(difference, query_x - midpoint, "episode dim, episode dim -> episode")


def qda(context_x: Points, context_y: Labels, query_x: Query) -> Logit:
    """The likelihood ratio of two centred isotropic Gaussians with maximum-likelihood variances."""
    count, energy = class_energies(context_x, context_y)
    return variance_llr(query_x, (energy / (count * query_x.shape[-1])).sqrt())
