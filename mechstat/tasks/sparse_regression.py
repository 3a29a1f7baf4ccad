"""Sparse linear regression: does a model find the few coordinates that matter?"""

import math
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from mechstat.core.descriptions import described
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.family import Family
from mechstat.core.forms import Pairs
from mechstat.core.limits import limit_episode_size
from mechstat.core.outputs import Prediction, Real
from mechstat.core.queries import Queries
from mechstat.core.task import Counterfactual, Predictor, Statistic, Task, added_later
from mechstat.oracles.pools import in_pieces
from mechstat.oracles.regression import JITTER, posterior_predictive
from mechstat.oracles.sparse import lasso_weights, support_posterior
from mechstat.tasks._labelled import pinned, standard_normal
from mechstat.tasks._pairs import (
    NOISELESS_RIDGE_PENALTY,
    Weights,
    assemble,
    at_each_query,
    least_squares,
    observed,
    rerun,
    signal,
    true_weights,
)

#: Bayes visits every support. This many allow 5 coordinates of 20, or 3 of 47.
MAX_SUPPORTS = 2**14
# The lasso's penalty comes from the noise, and is set as if there were at least this much.
_LEAST_NOISE = 0.01


class SparseRegression(Task):
    """Predict y = w · x + noise, where the hidden weights w are mostly zero, and new in each episode.

    The other `sparsity` coordinates, the support, are a uniform choice. They and x are standard normal. With
    `last_query_only`, only the last point's response counts.
    """

    dim: PositiveInt = 10
    sparsity: PositiveInt = 3
    n_points: PositiveInt = 20
    noise_std: NonNegativeFloat = 0.0
    last_query_only: bool = added_later(False)

    output = Real()

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.sparsity <= self.dim, f"sparsity={self.sparsity} can't exceed dim={self.dim}.")
        limit_episode_size(self, self.n_points * self.dim**2, "Lower dim or n_points.")
        require(
            math.comb(self.dim, self.sparsity) <= MAX_SUPPORTS,
            f"Exact Bayes visits every support, and {self.sparsity} of {self.dim} coordinates can be chosen in more "
            f"ways than the limit of {MAX_SUPPORTS:,}. Lower dim or sparsity.",
        )

    @property
    def form(self) -> Pairs:
        return Pairs(self.dim, self.n_points)

    def counted_queries(self) -> Queries:
        return -1 if self.last_query_only else None

    def draw(self, n: int, rng: np.random.Generator, w: Any = None) -> Episodes:
        support = torch.from_numpy(rng.random((n, self.dim)).argsort(1) < self.sparsity)
        weights = pinned("w", w, standard_normal(rng, n, self.dim).where(support, 0))
        x = standard_normal(rng, n, self.n_points, self.dim)
        return assemble(x, self.noise_std * standard_normal(rng, n, self.n_points), _latents(weights))

    def oracle(self, episodes: Episodes) -> Prediction:
        return signal(episodes.inputs["x"], episodes.latents["w"])[..., None]

    def bayes(self, episodes: Episodes) -> Prediction:
        """Bayes runs ridge regression on every support, and weighs the supports by their evidence."""
        return self._posterior_mean(episodes)[..., :1]

    def estimators(self) -> dict[str, Predictor]:
        return {"lasso": self._lasso, "least_squares": partial(least_squares, self.dim), "ridge": self._ridge}

    def statistics(self) -> dict[str, Statistic]:
        support = described("Which coordinates have a weight.", partial(at_each_query, "support"))
        return {"support_posterior": self._support_posterior, "support": support, "w": true_weights}

    def counterfactuals(self) -> dict[str, Counterfactual]:
        changes: dict[str, Counterfactual] = {"resample_w": self._resample_w, "negate_w": self._negate_w}
        return changes if self.sparsity == self.dim else {**changes, "move_support": self._move_support}

    def families(self) -> list[Family]:
        return [Family("lasso", _lasso_at, penalty=(1e-3, 1e2))]

    def _posterior_mean(self, episodes: Episodes) -> Float[Tensor, "episode query 1+dim"]:
        x, y = observed(episodes)
        supports = torch.tensor(list(combinations(range(self.dim), self.sparsity)), device=x.device)
        posterior = partial(support_posterior, max(self.noise_std**2, JITTER))
        return in_pieces(posterior, (x, y), supports, self.sparsity * (self.n_points + self.sparsity)).mean

    def _support_posterior(self, episodes: Episodes) -> Float[Tensor, "episode query dim"]:
        """For each coordinate, the probability that it has a weight, given the points so far."""
        return self._posterior_mean(episodes)[..., 1:]

    def _lasso(self, episodes: Episodes) -> Prediction:
        """The lasso, with the penalty that noise alone would seldom overcome."""
        seen = torch.arange(episodes.targets.shape[1], dtype=torch.float64)
        return _lasso_at(episodes, max(self.noise_std, _LEAST_NOISE) * (2 * seen * math.log(self.dim)).sqrt())

    def _ridge(self, episodes: Episodes) -> Prediction:
        """Ridge regression, which knows the weights' variance but not that they are sparse."""
        penalty = self.noise_std**2 * self.dim / self.sparsity or NOISELESS_RIDGE_PENALTY
        return posterior_predictive(*observed(episodes), torch.ones(1, self.dim, dtype=torch.bool), penalty)[0]

    def _resample_w(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """The same points, with responses from new weights on the same coordinates."""
        w = episodes.latents["w"]
        return self._with_weights(episodes, standard_normal(rng, *w.shape).where(w != 0, 0))

    def _negate_w(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """The same points, with responses from the negated weights."""
        return self._with_weights(episodes, -episodes.latents["w"])

    def _move_support(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """Move one weight to a coordinate that had none."""
        w = episodes.latents["w"]
        lots = torch.from_numpy(rng.random(w.shape)) + (w != 0)
        pair = torch.stack([lots.argmax(1), lots.argmin(1)], 1)
        return self._with_weights(episodes, w.scatter(1, pair, w.gather(1, pair.flip(1))))

    def _with_weights(self, episodes: Episodes, w: Weights) -> Episodes:
        return rerun(episodes, _latents(w), self.noise_std)


def _latents(w: Weights) -> dict[str, Tensor]:
    return {"support": (w != 0).long(), "w": w}


def _lasso_at(episodes: Episodes, penalty: float | Float[Tensor, " point"]) -> Prediction:
    x, y = observed(episodes)
    penalties = torch.as_tensor(penalty, dtype=x.dtype, device=x.device).expand(x.shape[1])
    return (x * lasso_weights(x, y, penalties)).sum(-1, keepdim=True)
