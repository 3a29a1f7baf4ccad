"""Two centred isotropic Gaussians whose standard deviations are uniform on a range."""

import math

import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float, Int
from numpy.polynomial.legendre import leggauss
from torch import Tensor

_NODES, _WEIGHTS = (torch.from_numpy(array) for array in leggauss(48))
# The integrand is dropped where it lies this many nats under its peak.
_NEGLIGIBLE = 40.0


def variance_llr(x: Float[Tensor, "episode dim"], sigma: Float[Tensor, "episode 2"]) -> Float[Tensor, " episode"]:
    """Log-likelihood ratio of N(0, sigma_1² I) against N(0, sigma_0² I)."""
    log_density = -x.shape[-1] * sigma.log() - x.square().sum(-1, keepdim=True) / (2 * sigma**2)
    return log_density[:, 1] - log_density[:, 0]


def class_energies(
    context_x: Float[Tensor, "episode point dim"], context_y: Int[Tensor, "episode point"]
) -> tuple[Float[Tensor, "episode 2"], Float[Tensor, "episode 2"]]:
    """The sufficient statistics: each class's number of points and total squared norm."""
    member = F.one_hot(context_y.long(), 2).to(context_x.dtype)
    energy = einsum(member, context_x.square().sum(-1), "episode point cls, episode point -> episode cls")
    return member.sum(1), energy


def variance_bayes(
    context_x: Float[Tensor, "episode point dim"],
    context_y: Int[Tensor, "episode point"],
    query_x: Float[Tensor, "episode dim"],
    sigma_range: tuple[float, float],
) -> Float[Tensor, " episode"]:
    """Log Bayes factor for the query's class, with both sigmas integrated out."""
    dim = query_x.shape[-1]
    count, energy = class_energies(context_x, context_y)
    query_energy = query_x.square().sum(-1, keepdim=True)
    with_query = log_scale_integral(dim * (count + 1), energy + query_energy, sigma_range)
    log_predictive = with_query - log_scale_integral(dim * count, energy, sigma_range)
    return log_predictive[:, 1] - log_predictive[:, 0]


def log_scale_integral(
    power: Float[Tensor, "*batch"], energy: Float[Tensor, "*batch"], sigma_range: tuple[float, float]
) -> Float[Tensor, "*batch"]:
    """log of the integral of sigma^-power exp(-energy / (2 sigma²)) over the range.

    In t = log(sigma) the log integrand is concave, so Gauss-Legendre nodes can be placed on each side of
    its peak, over just the stretch that matters. A fixed grid misses the peak once it gets narrow.
    """
    low, high = math.log(sigma_range[0]), math.log(sigma_range[1])
    peak = torch.where(power > 1, (energy / (power - 1)).log() / 2, high).clamp(low, high)
    curvature = energy * (-2 * peak).exp()
    slope = 1 - power + curvature

    # At a distance d from the peak the log integrand has fallen by |slope| d, and by at least
    # curvature d² more on the left, or curvature d² / (1 + d) on the right.
    spread, by_slope = _NEGLIGIBLE / curvature, _NEGLIGIBLE / slope.abs()
    left = torch.stack([peak - low, by_slope, spread.sqrt()]).amin(0)
    right = torch.stack([high - peak, by_slope, spread / 2 + (spread**2 / 4 + spread).sqrt()]).amin(0)

    reach = torch.stack([-left, right], -1)[..., None]
    t = peak[..., None, None] + reach * (_NODES.to(energy) + 1) / 2
    log_integrand = (1 - power[..., None, None]) * t - energy[..., None, None] * (-2 * t).exp() / 2
    return (log_integrand + (reach.abs() * _WEIGHTS.to(energy) / 2).log()).logsumexp((-2, -1))
