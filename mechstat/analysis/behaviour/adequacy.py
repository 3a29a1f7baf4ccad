"""Whether the nearest account of a model is any good. Some estimator is nearest even to random weights."""

import math

import torch
from torch import Tensor

from mechstat.core.outputs import Output, PerQuery, Prediction, Targets
from mechstat.stats.fitting import Bounded, minimise

#: An account fits a model if it explains this share of what the best constant leaves.
FITS = 0.8
#: A distance is negligible below this much rounding, plus this share of the model's distance from the best constant.
NEGLIGIBLE, NEGLIGIBLE_SHARE = 1e-10, 1e-4


def best_constant(predictions: Prediction) -> Prediction:
    """The one prediction that is nearest to all of these. For KL divergence too, it is the mean on their own scale."""
    return predictions.nanmean((0, 1), keepdim=True)


def explained(output: Output, missed: PerQuery, predictions: Prediction) -> float:
    """1 - d(account, model) / d(best constant, model), given the first of those distances at each query."""
    spread = output.distance(best_constant(predictions), predictions)[~missed.isnan()].mean()
    if missed.nanmean() < NEGLIGIBLE:
        return 1.0
    return float(1 - missed.nanmean() / spread) if spread.isfinite() else math.nan


def constant_loss(output: Output, targets: Targets) -> float:
    """Of the best prediction that ignores the inputs."""

    def loss(constant: Prediction) -> Tensor:
        return output.loss(constant.expand(*targets.shape, -1), targets).mean()

    return float(loss(minimise(loss, torch.zeros(output.width, dtype=torch.float64), Bounded(-math.inf, math.inf))))


def how_little(share: float) -> str:
    """Ends a sentence that begins with the account's name."""
    if share <= 0:
        return "is no nearer to the model than a constant is"
    return f"explains only {share:.0%} of how the model's output varies"
