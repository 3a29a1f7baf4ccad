"""Wald's sequential probability ratio test, and rival ways to accumulate evidence."""

import math

import torch
from jaxtyping import Bool, Float, Int
from scipy.special import log_ndtr
from torch import Tensor

Evidence = Float[Tensor, "episode step"]


def leaky_sum(increments: Evidence, retention: float) -> Evidence:
    """A running sum that keeps the share `retention` of its total at each step."""
    total = increments.clone()
    for t in range(1, total.shape[1]):
        total[:, t] += retention * total[:, t - 1]
    return total


def sign_llr(increments: Evidence, separation: float) -> Evidence:
    """The log-likelihood ratio of the increments' signs alone, for unit Gaussians `separation` apart."""
    return increments.sign().cumsum(1) * float(log_ndtr(separation / 2) - log_ndtr(-separation / 2))


def wald_test(
    llr: Evidence, false_alarm: float, miss: float
) -> tuple[Int[Tensor, " episode"], Bool[Tensor, " episode"], Int[Tensor, " episode"]]:
    """The observations used, whether a boundary was reached, and the decision.

    A test that reaches no boundary decides at the last step, by the sign.
    """
    lower, upper = math.log(miss / (1 - false_alarm)), math.log((1 - miss) / false_alarm)
    outside = (llr <= lower) | (llr >= upper)
    stopped = outside.any(1)
    step = torch.where(stopped, outside.int().argmax(1), llr.shape[1] - 1)
    return step + 1, stopped, (llr.gather(1, step[:, None])[:, 0] > 0).long()
