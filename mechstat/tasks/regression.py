"""Linear regression in nested subspaces: does a model pick the smallest one that explains its context?"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from mechstat.core.descriptions import described
from mechstat.core.episodes import Episodes
from mechstat.core.errors import require
from mechstat.core.forms import Pairs
from mechstat.core.limits import limit_episode_size
from mechstat.core.outputs import Prediction, Real
from mechstat.core.queries import Queries
from mechstat.core.task import Counterfactual, Mixture, Predictor, Statistic, added_later
from mechstat.oracles.mixtures import running_evidence
from mechstat.oracles.pools import Posterior, in_pieces
from mechstat.oracles.regression import JITTER, normal_log_density, pool_posterior, posterior_predictive
from mechstat.stats.ridge import whitened_dots
from mechstat.tasks._labelled import pinned, standard_normal
from mechstat.tasks._levels import ascending, other_level, pinned_level, uniform_prior
from mechstat.tasks._pairs import (
    NOISELESS_RIDGE_PENALTY,
    Weights,
    assemble,
    fitted_weights,
    least_squares,
    observed,
    rerun,
    signal,
    true_weights,
)
from mechstat.tasks._pools import PooledTask

# Over a larger pool, `identify` would take minutes to refit the noise.
_MOST_MEMBERS_REFITTED = 2**12


class _Default(tuple[int, ...]):
    """Marks `active_dims` that nobody gave."""


class Regression(PooledTask):
    """Predict y = w · x, plus any noise. The weights w are hidden and differ between episodes. So does how many
    coordinates of x they use, if the task lists several `active_dims`.

    x and the first d coordinates of w are standard normal and the rest zero, with d uniform on `active_dims`
    (by default `dim // 2` and `dim`). Coordinates of x past `live_dims` are zero, for a curriculum. With
    `pool_size`, each w is one of that many, which `pool_seed` draws once and `pool` holds. With
    `last_query_only`, only the last point's response counts.
    """

    dim: PositiveInt = 10
    active_dims: tuple[PositiveInt, ...] | None = None
    n_points: PositiveInt = 40
    noise_std: NonNegativeFloat = 0.0
    live_dims: PositiveInt | None = None
    last_query_only: bool = added_later(False)

    output = Real()

    _POSTERIOR, _HYPOTHESIS = "dim_posterior", "dim"
    _LEVEL, _VALUES = "active_dim", "w"

    def __post_init__(self) -> None:
        super().__post_init__()
        levels = ascending("active_dims", self._levels)
        object.__setattr__(self, "active_dims", _Default(levels) if self.active_dims is None else levels)
        require(self._levels[-1] <= self.dim, f"active_dims={self._levels} can't exceed dim={self.dim}.")
        require((self.live_dims or 0) <= self.dim, f"live_dims={self.live_dims} can't exceed dim={self.dim}.")
        size = self.n_points * (self.dim + len(self._levels)) + len(self._levels) * self.dim**2
        limit_episode_size(self, size, "Lower dim or n_points, or list fewer active_dims.")
        self._limit_pool(self.dim, "Lower pool_size or dim.")

    def replace(self, **parameters: Any) -> Self:
        """The default `active_dims` follow a new `dim`. Those that were given stay, even if they equal the default."""
        follow = {"active_dims": None} if isinstance(self.active_dims, _Default) else {}
        return super().replace(**follow | parameters)

    @property
    def form(self) -> Pairs:
        return Pairs(self.dim, self.n_points)

    def counted_queries(self) -> Queries:
        return -1 if self.last_query_only else None

    def draw(
        self, n: int, rng: np.random.Generator, active_dim: Any = None, w: Any = None, unseen: bool = False
    ) -> Episodes:
        if active_dim is not None:
            active_dim = pinned_level("active_dim", active_dim, 1)
            require(active_dim <= self.dim, f"A pinned active_dim can't exceed dim={self.dim}.")
        if self._uses_pool(unseen, w):
            latents = self._draw_members(n, active_dim, rng)
        else:
            latents = self._draw_fresh(n, active_dim, w, rng)
        x = standard_normal(rng, n, self.n_points, self.dim)
        x[..., self.live_dims or self.dim :] = 0
        return assemble(x, self.noise_std * standard_normal(rng, n, self.n_points), latents)

    def oracle(self, episodes: Episodes) -> Prediction:
        return signal(episodes.inputs["x"], episodes.latents["w"])[..., None]

    def bayes(self, episodes: Episodes) -> Prediction:
        """Bayes runs ridge regression, which with no noise is least squares, and weighs any rival subspaces by their
        evidence.

        On a pool, it weighs the pool's weights instead.
        """
        return super().bayes(episodes)

    def estimators(self) -> dict[str, Predictor]:
        fits = {
            f"least_squares_{d}": described(f"Least squares on the first {d} coordinates.", partial(least_squares, d))
            for d in self._rival_dims
        }
        return {**fits, "ridge": self._ridge, **self._pool_estimators()}

    def statistics(self) -> dict[str, Statistic]:
        found: dict[str, Statistic] = {self._POSTERIOR: self.posterior, "w": true_weights}
        for d in self._rival_dims:
            description = f"The weights that least squares finds on the first {d} coordinates."
            found[f"least_squares_w_{d}"] = described(description, partial(fitted_weights, d))
        return found

    def counterfactuals(self) -> dict[str, Counterfactual]:
        changes: dict[str, Counterfactual] = {}
        if self._can_resample:
            changes["resample_w"] = self._resample_w
        if not self._draws_from_pool:
            changes["negate_w"] = self._negate_w
        if len(self._possible_levels) > 1:
            changes["resample_dim"] = self._resample_dim
        return changes

    def not_refitted(self) -> Sequence[str]:
        too_slow = self._draws_from_pool and len(self._pool.values) > _MOST_MEMBERS_REFITTED
        return ["noise_std"] if too_slow else []

    def relations(self) -> dict[str, tuple[str, Statistic]]:
        found: dict[str, tuple[str, Statistic]] = {}
        for d in (d for d in self._levels if d < self.dim):
            alike = f"points like its own in the first {d} coordinates"
            found[f"dot_{d}"] = alike, partial(_dots, d)
            found[f"whitened_dot_{d}"] = f"{alike}, once whitened", partial(_whitened_dots, d)
        return found

    @property
    def _levels(self) -> tuple[int, ...]:
        return self._half_and_full if self.active_dims is None else self.active_dims

    @property
    def _half_and_full(self) -> tuple[int, ...]:
        return (self.dim // 2, self.dim) if self.dim > 1 else (1,)

    @property
    def _rival_dims(self) -> list[int]:
        """A control that has one active dimension is compared with the default pair as well."""
        return sorted({*self._levels, *(self._half_and_full if len(self._levels) == 1 else ())})

    @property
    def _prior(self) -> tuple[Any, ...]:
        return _draw_w, self.dim

    @property
    def _noise_variance(self) -> float:
        return max(self.noise_std**2, JITTER)

    def _draw_fresh(self, n: int, active_dim: int | None, w: Any, rng: np.random.Generator) -> dict[str, Tensor]:
        active = torch.from_numpy(rng.choice(self._levels, n))
        if active_dim is not None:
            active.fill_(active_dim)
        weights = pinned("w", w, _draw_w(self.dim, active, rng))
        if w is not None:
            used = len(np.trim_zeros(weights[0].numpy(), "b"))
            require(used <= (active_dim or used), f"This w has {used} active dimensions, not {active_dim}.")
            active.fill_(active_dim or used)
        return self._outside(active, weights)

    def _unpooled_mixture(self, episodes: Episodes) -> Mixture:
        x, y = observed(episodes)
        mean, variance = posterior_predictive(x, y, _mask(self.dim, torch.tensor(self._levels)), self._noise_variance)
        return Mixture(
            names=tuple(f"dim_{d}" for d in self._levels),
            prior=uniform_prior(self._levels, x.device),
            predictions=mean[..., None],
            log_evidence=running_evidence(normal_log_density(y[..., None], mean, variance))[:, :-1],
        )

    def _posterior_over(self, values: Tensor, level: int, episodes: Episodes) -> Posterior:
        return in_pieces(partial(pool_posterior, self._noise_variance), observed(episodes), values, self.n_points)

    def _ridge(self, episodes: Episodes) -> Prediction:
        """Ridge regression on all coordinates."""
        penalty = self.noise_std**2 or NOISELESS_RIDGE_PENALTY
        return posterior_predictive(*observed(episodes), _mask(self.dim, torch.tensor([self.dim])), penalty)[0]

    def _resample_w(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """The same points, with responses from other weights."""
        active = episodes.latents["active_dim"]
        return self._rerun(episodes, active, _draw_w(self.dim, active, rng), rng)

    def _negate_w(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """The same points, with responses from the negated weights."""
        return self._rerun(episodes, episodes.latents["active_dim"], -episodes.latents["w"], rng)

    def _resample_dim(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """Another active dimension. Outside a pool, the coordinates of w that both subspaces have stay as they were."""
        before = episodes.latents["active_dim"]
        active = other_level(before, self._levels, rng)
        shared = _mask(self.dim, before.minimum(active))
        w = episodes.latents["w"].where(shared, _draw_w(self.dim, active, rng))
        return self._rerun(episodes, active, w, rng)

    def _rerun(
        self, episodes: Episodes, active: Int[Tensor, " episode"], w: Weights, rng: np.random.Generator
    ) -> Episodes:
        return rerun(episodes, self._changed(episodes, active, w, rng), self.noise_std)


def _mask(dim: int, active: Int[Tensor, " n"]) -> Bool[Tensor, "n dim"]:
    return torch.arange(dim) < active[:, None]


def _draw_w(dim: int, active: Int[Tensor, " episode"], rng: np.random.Generator) -> Weights:
    return standard_normal(rng, len(active), dim).where(_mask(dim, active), 0)


def _dots(active_dim: int, episodes: Episodes) -> Float[Tensor, "episode dest source"]:
    x = episodes.inputs["x"][..., :active_dim]
    return x @ x.mT


def _whitened_dots(active_dim: int, episodes: Episodes) -> Float[Tensor, "episode dest source"]:
    return whitened_dots(episodes.inputs["x"][..., :active_dim])
