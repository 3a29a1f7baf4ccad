"""Linear regression with standard normal weights on the first few coordinates, fitted to every prefix."""

import math

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Inputs = Float[Tensor, "episode point dim"]
Responses = Float[Tensor, "episode point"]
PerHypothesis = Float[Tensor, "episode point hypothesis"]

#: The least noise variance that Bayes assumes. A subspace that fits noiseless data would otherwise have
#: infinite evidence. It covers the rounding of y to float32; 1e-7 would blur the posterior.
JITTER = 1e-12


def least_squares_weights(x: Inputs, y: Responses) -> Float[Tensor, "episode point dim"]:
    """The least-squares fit of minimum norm to the points before each point."""
    weights = torch.zeros_like(x)
    for t in range(1, x.shape[1]):
        weights[:, t] = (torch.linalg.pinv(x[:, :t]) @ y[:, :t, None])[..., 0]
    return weights


def posterior_predictive(
    x: Inputs, y: Responses, active: Bool[Tensor, "hypothesis dim"], noise_variance: float
) -> tuple[PerHypothesis, PerHypothesis]:
    """The mean and variance of each y given the points before it, with weights on `active` coordinates.

    The mean is ridge regression with the penalty `noise_variance`. This is Potter's filter, which updates
    a square root of the weights' covariance: the covariance itself would lose the jitter to rounding.
    """
    # Each episode and hypothesis is one batch entry, and its vectors are rows.
    root = torch.diag_embed(active.to(x)).repeat(len(x), 1, 1)
    w = torch.zeros_like(root[:, :1])
    xs, ys = (data.repeat_interleave(len(active), 0).split(1, 1) for data in (x, y[..., None]))
    means, variances = [], []
    for x_t, y_t in zip(xs, ys, strict=True):
        spread, mean = x_t.bmm(root), x_t.bmm(w.mT)
        variance = spread.bmm(spread.mT) + noise_variance
        gain = spread.bmm(root.mT) / variance
        w.addcmul_(gain, y_t - mean)
        root.addcmul_(gain.mT, spread / (1 + (noise_variance / variance).sqrt()), value=-1)
        means.append(mean.view(len(x), -1))
        variances.append(variance.view(len(x), -1))
    return torch.stack(means, 1), torch.stack(variances, 1)


def normal_log_density(y: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    return -((y - mean) ** 2 / variance + (2 * math.pi * variance).log()) / 2
