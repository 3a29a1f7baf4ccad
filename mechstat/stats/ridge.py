"""Ridge regression from running sums, so that memory doesn't grow with the data."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

# Relative to the features' mean variance. The smallest still damps directions that hold only rounding.
_PENALTIES = torch.logspace(-8, 3, 23, dtype=torch.float64)


class Linear(NamedTuple):
    weight: Float[Tensor, "feature target"]
    x_mean: Float[Tensor, " feature"]
    y_mean: Float[Tensor, " target"]

    def __call__(self, x: Float[Tensor, "*batch feature"]) -> Float[Tensor, "*batch target"]:
        return (x - self.x_mean) @ self.weight + self.y_mean


class Ridge:
    def __init__(self) -> None:
        self._gram = torch.zeros((), dtype=torch.float64)
        self._n_features = 0

    @property
    def n_rows(self) -> int:
        return int(self._gram[0, 0]) if self._gram.ndim else 0

    @property
    def can_fit(self) -> bool:
        """Whether there are rows enough, and the targets vary by more than rounding."""
        if self.n_rows < 2:
            return False
        first = 1 + self._n_features
        squares, means = self._gram.diagonal()[first:].sum() / self.n_rows, self._gram[0, first:] / self.n_rows
        return bool(squares - means.square().sum() > 1e-12 * squares)

    def add(self, x: Float[Tensor, "row feature"], y: Float[Tensor, "row target"]) -> None:
        rows = F.pad(torch.cat([x, y], 1), (1, 0), value=1)
        self._gram, self._n_features = self._gram + rows.T @ rows, x.shape[1]

    def fit(self) -> Linear:
        """The penalty is the one with the least generalised cross-validation error."""
        n, d = self.n_rows, self._n_features
        mean = self._gram[0, 1:] / n
        covariance = self._gram[1:, 1:] / n - mean.outer(mean)
        variances, directions = torch.linalg.eigh(covariance[:d, :d])
        variances, cross = variances.clamp_min(0), directions.T @ covariance[:d, d:]
        # The floor keeps a constant stream, whose variance is rounding, from fitting anything.
        scale = variances.mean() + 1e-6 * mean[:d].square().mean() + 1e-30
        damped = variances + _PENALTIES[:, None] * scale
        kept = variances / damped
        residual = covariance[d:, d:].trace() - (cross.square().sum(1) * (2 - kept) / damped).sum(1)
        spent = kept.sum(1) / (n - 1)
        # Near interpolation the estimate is 0/0, and would favour the worst fit of all.
        error = (residual.clamp_min(0) / (1 - spent) ** 2).masked_fill(spent > 0.5, torch.inf)
        return Linear(directions @ (cross / damped[error.argmin()][:, None]), mean[:d], mean[d:])
