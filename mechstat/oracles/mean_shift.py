"""Two unit Gaussians at shift ± mu, with mu uniform on the sphere and shift ~ N(0, shift_std² I)."""

import math

import torch
from einops import einsum
from jaxtyping import Float, Int
from scipy.special import ive
from torch import Tensor


def mean_shift_llr(
    x: Float[Tensor, "episode dim"], mu: Float[Tensor, "episode dim"], shift: Float[Tensor, "episode dim"]
) -> Float[Tensor, " episode"]:
    """Log-likelihood ratio of N(shift + mu, I) against N(shift - mu, I)."""
    # The covariances are equal, so the quadratic terms cancel.
    return 2 * einsum(mu, x - shift, "episode dim, episode dim -> episode")


def mean_shift_bayes(
    context_x: Float[Tensor, "episode point dim"],
    context_y: Int[Tensor, "episode point"],
    query_x: Float[Tensor, "episode dim"],
    shift_std: float,
) -> Float[Tensor, " episode"]:
    """Log Bayes factor for the query's class, with mu and the shift integrated out."""
    _, n_context, dim = context_x.shape
    signs = 2 * context_y.to(context_x.dtype) - 1
    shrinkage = shift_std**2 / (1 + (n_context + 1) * shift_std**2)
    total = context_x.sum(1) + query_x
    signed_total = einsum(signs, context_x, "episode point, episode point dim -> episode dim")

    def log_evidence(query_sign: int) -> Float[Tensor, " episode"]:
        # With the shift integrated out, the likelihood depends on mu only through exp(mu · pull).
        balance = signs.sum(1) + query_sign
        pull = signed_total + query_sign * query_x - shrinkage * balance[:, None] * total
        return shrinkage * balance**2 / 2 + log_sphere_average(pull.norm(dim=-1), dim)

    return log_evidence(+1) - log_evidence(-1)


def log_sphere_average(length: Float[Tensor, " episode"], dim: int) -> Float[Tensor, " episode"]:
    """log E[exp(mu · b)] for mu uniform on the unit sphere and |b| = length."""
    order = dim / 2 - 1
    scaled_bessel = torch.from_numpy(ive(order, length.cpu().numpy())).to(length.device)
    result = math.lgamma(order + 1) + scaled_bessel.log() + length - order * (length / 2).log()
    # `ive` underflows at a high order and a small argument, which is where the series converges fast.
    corner = (scaled_bessel < 1e-250) | (length < 1e-3)
    if corner.any():
        result[corner] = _log_series(length[corner] ** 2 / 4, order + 1)
    return result


def _log_series(z: Float[Tensor, " episode"], b: float) -> Float[Tensor, " episode"]:
    """log 0F1(; b; z), the sum over k of z^k / (k! b (b + 1) ... (b + k - 1))."""
    k = torch.arange(40 + math.ceil(3 * z.max() / b), dtype=z.dtype, device=z.device)
    log_terms = torch.xlogy(k, z[:, None]) - (k + 1).lgamma() - (k + b).lgamma() + math.lgamma(b)
    return log_terms.logsumexp(-1)
