"""Markov chains of mixed order: does a model pick the simplest order that explains its context?"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor

from mechstat.core.descriptions import described
from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, require
from mechstat.core.forms import Tokens
from mechstat.core.limits import limit_episode_size
from mechstat.core.outputs import Categorical, Prediction
from mechstat.core.task import Counterfactual, Mixture, Predictor, Statistic
from mechstat.oracles.markov import (
    chain_probabilities,
    ngram_counts,
    ngram_log_probabilities,
    pool_posterior,
    table_order,
    unigram_pool_posterior,
)
from mechstat.oracles.mixtures import running_evidence
from mechstat.oracles.pools import Posterior, in_pieces
from mechstat.tasks._levels import ascending, other_level, pinned_level, uniform_prior
from mechstat.tasks._noise import next_token_episodes, noise_behind
from mechstat.tasks._pools import PooledTask

Orders = Int[Tensor, " episode"]
Transitions = Float[Tensor, "episode row vocab"]


class Markov(PooledTask):
    """Predict the next token of a Markov chain. Its transition probabilities are hidden, and differ between episodes.
    So does its order, which is how many tokens it looks back, if the task lists several orders.

    The order is uniform on `orders`. Each row of the transition table is Dirichlet(`concentration`), and the first
    k tokens of an order-k chain are uniform. A row's index is its context read in base `vocab`, oldest token first.
    With `pool_size`, each chain is one of that many, which `pool_seed` draws once and `pool` holds.
    """

    orders: tuple[NonNegativeInt, ...] = (1, 3)
    vocab: PositiveInt = 3
    length: PositiveInt = 300
    concentration: PositiveFloat = 1.0

    _POSTERIOR, _HYPOTHESIS = "order_posterior", "order"
    _LEVEL, _VALUES = "order", "transitions"

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "orders", ascending("orders", self.orders))
        require(self.vocab >= 2, f"vocab must be at least 2, not {self.vocab}.")
        self._limit(self.orders[-1])
        self._limit_pool(self.vocab ** (self.orders[-1] + 1), "Lower pool_size, the order or vocab.")

    @property
    def output(self) -> Categorical:
        return Categorical(self.vocab)

    @property
    def form(self) -> Tokens:
        return Tokens(self.vocab, self.length)

    def draw(
        self, n: int, rng: np.random.Generator, order: Any = None, transitions: Any = None, unseen: bool = False
    ) -> Episodes:
        orders = torch.from_numpy(rng.choice(self.orders, n))
        noise = torch.from_numpy(rng.random((n, self.length + 1)))
        if order is not None:
            order = pinned_level("order", order, 0)
            self._limit(order)
        if self._uses_pool(unseen, transitions):
            latents = self._draw_members(n, order, rng)
        elif transitions is not None:
            order, table = self._pinned_chain(order, transitions)
            latents = self._outside(orders.fill_(order), table.repeat(n, 1, 1))
        elif order is not None:
            latents = self._outside(orders.fill_(order), self._draw_transitions(orders, order, rng))
        else:
            latents = self._outside(orders, self._draw_transitions(orders, self.orders[-1], rng))
        return next_token_episodes(_walk(latents["order"], latents["transitions"], noise), latents)

    def oracle(self, episodes: Episodes) -> Prediction:
        return _own_probabilities(episodes)[:, 1:].log()

    def bayes(self, episodes: Episodes) -> Prediction:
        """Bayes predicts from smoothed counts of what followed the current context, at each order, and weighs the
        orders by their evidence.

        On a pool, it weighs the pool's chains instead.
        """
        return super().bayes(episodes)

    def estimators(self) -> dict[str, Predictor]:
        found: dict[str, Predictor] = {
            f"order_{order}{suffix}": described(
                f"The frequencies of {_counted(order)}, {smoothing}.", partial(self._ngram, order, pseudocount)
            )
            for suffix, pseudocount, smoothing in (
                ("", 1.0, "with one added to each count"),
                ("_raw", 0.0, "as they are, and no answer before there is any count"),
            )
            for order in range(self.orders[-1] + 2)
        }
        found |= self._pool_estimators()
        if self.pool_size is not None and self.orders == (1,):
            found["memorising_unigram"] = self._memorising_unigram
        return found

    def statistics(self) -> dict[str, Statistic]:
        counts = {
            f"counts_{order}": described(f"The counts of {_counted(order)}.", partial(self._counts, order))
            for order in range(self.orders[-1] + 1)
        }
        return {self._POSTERIOR: self.posterior, **counts}

    def counterfactuals(self) -> dict[str, Counterfactual]:
        changes: dict[str, Counterfactual] = {}
        if self._can_resample:
            changes["resample_chain"] = self._resample_chain
        if len(self._possible_levels) > 1:
            changes["resample_order"] = self._resample_order
        return changes

    def not_refitted(self) -> Sequence[str]:
        """Another concentration would draw another pool."""
        return ["concentration"] if self._draws_from_pool else []

    @property
    def _levels(self) -> tuple[int, ...]:
        return self.orders

    @property
    def _prior(self) -> tuple[Any, ...]:
        return _draw_pool, self.vocab, self.orders[-1], self.concentration

    def _unpooled_mixture(self, episodes: Episodes) -> Mixture:
        tokens = _tokens(episodes)
        predictions = torch.stack(
            [ngram_log_probabilities(tokens, order, self.vocab, self.concentration) for order in self.orders], 2
        )
        log_predictive = predictions[:, :-1].take_along_dim(tokens[..., None, None], -1)[..., 0]
        return Mixture(
            names=tuple(f"order_{order}" for order in self.orders),
            prior=uniform_prior(self.orders, tokens.device),
            predictions=predictions[:, 1:],
            log_evidence=running_evidence(log_predictive)[:, 1:],
        )

    def _posterior_over(self, values: Tensor, level: int, episodes: Episodes) -> Posterior:
        own_rows, size = values[:, : self.vocab**level], max(self.length, self.vocab ** (level + 1))
        probabilities, log_evidence = in_pieces(pool_posterior, [_tokens(episodes)], own_rows, size)
        return Posterior(probabilities.log(), log_evidence)

    def _memorising_unigram(self, episodes: Episodes) -> Prediction:
        """Predicts with the pool's chains, but tells them apart only by how often each token has occurred."""
        tokens = _tokens(episodes)
        return in_pieces(unigram_pool_posterior, [tokens], self._pool.values.to(tokens.device), self.length).mean.log()

    def _limit(self, order: int) -> None:
        # Order 64 is past the limit for any vocabulary, and the cap keeps the power itself small.
        size = self.vocab ** min(order + 1, 64) + self.length * self.vocab * len(self.orders)
        limit_episode_size(f"{self} at order {order}", size, "Lower the order, vocab or length.")

    def _draw_transitions(self, orders: Orders, highest: int, rng: np.random.Generator) -> Transitions:
        """Tables with the rows of order `highest`. A lower order repeats its own."""
        tables = torch.empty(len(orders), self.vocab**highest, self.vocab, dtype=torch.float64)
        for order in orders.unique().tolist():
            chosen, n_rows = orders == order, self.vocab**order
            rows = rng.dirichlet([self.concentration] * self.vocab, size=(int(chosen.sum()), 1, n_rows))
            tables.view(len(orders), -1, n_rows, self.vocab)[chosen] = torch.from_numpy(rows)
        return tables

    def _pinned_chain(self, order: int | None, transitions: Any) -> tuple[int, Float[Tensor, "row vocab"]]:
        """The pinned table and its order, which unless pinned too is the lowest that gives those rows."""
        wanted = f"Pinned transitions must be [{self.vocab} ** order, {self.vocab}], each row summing to 1."
        try:
            table = torch.as_tensor(transitions, dtype=torch.float64)
        except (RuntimeError, TypeError, ValueError) as error:
            raise MechstatError(wanted) from error
        require(table.ndim == 2 and table.numel(), wanted)
        highest = table_order(len(table), self.vocab)
        require(table.shape == (self.vocab**highest, self.vocab), wanted)
        require((table >= 0).all() and ((table.sum(-1) - 1).abs() < 1e-6).all(), wanted)
        self._limit(highest)
        blocks = (table.reshape(-1, self.vocab**k, self.vocab) for k in range(highest + 1))
        lowest = next(k for k, block in enumerate(blocks) if (block == block[0]).all())
        order = lowest if order is None else order
        require(lowest <= order <= highest, f"These transitions have order {lowest}, not the pinned {order}.")
        return order, table / table.sum(-1, keepdim=True)

    def _ngram(self, order: int, pseudocount: float, episodes: Episodes) -> Prediction:
        return ngram_log_probabilities(_tokens(episodes), order, self.vocab, pseudocount)[:, 1:]

    def _counts(self, order: int, episodes: Episodes) -> Float[Tensor, "episode query vocab"]:
        return ngram_counts(_tokens(episodes), order, self.vocab)[:, 1:]

    def _resample_chain(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """The tokens come from another chain of the same order, but for the last query's own context."""
        return self._rerun(episodes, episodes.latents["order"], rng)

    def _resample_order(self, episodes: Episodes, rng: np.random.Generator) -> Episodes:
        """The tokens come from a chain of another order, but for the last query's own context."""
        return self._rerun(episodes, other_level(episodes.latents["order"], self.orders, rng), rng)

    def _rerun(self, episodes: Episodes, orders: Orders, rng: np.random.Generator) -> Episodes:
        """New chains on the same noise. The last query keeps its context, so only its evidence changes."""
        highest = max(self.orders[-1], table_order(episodes.latents["transitions"].shape[1], self.vocab))
        tables = self._draw_transitions(orders, highest, rng)
        noise = noise_behind(episodes, _own_probabilities(episodes), rng)
        latents = self._changed(episodes, orders, tables, rng)
        orders, tables = latents["order"], latents["transitions"]
        tokens = _walk(orders, tables, noise)[:, :-1]
        held = slice(max(self.length - highest, 0), None)
        tokens[:, held] = _tokens(episodes)[:, held]
        last = chain_probabilities(tokens, orders, tables)[:, -1]
        target = (last.cumsum(-1)[:, :-1] <= noise[:, -1:]).sum(-1, keepdim=True)
        return next_token_episodes(torch.cat([tokens, target], 1), latents)


def _counted(order: int) -> str:
    context = "the current token" if order == 1 else f"the last {order} tokens"
    return f"what followed earlier copies of {context}" if order else "the tokens so far"


def _tokens(episodes: Episodes) -> Int[Tensor, "episode position"]:
    return episodes.inputs["tokens"].long()


def _own_probabilities(episodes: Episodes) -> Float[Tensor, "episode position+1 vocab"]:
    return chain_probabilities(_tokens(episodes), episodes.latents["order"], episodes.latents["transitions"].double())


def _draw_pool(vocab: int, highest: int, concentration: float, orders: Orders, rng: np.random.Generator) -> Transitions:
    """Each member draws every row, whatever its order, so that it doesn't depend on the members after it."""
    rows = torch.from_numpy(rng.dirichlet([concentration] * vocab, size=(len(orders), vocab**highest)))
    repeated = torch.arange(vocab**highest) % vocab ** orders[:, None]
    return rows.take_along_dim(repeated[..., None], 1)


def _walk(
    orders: Orders, tables: Transitions, noise: Float[Tensor, "episode position"]
) -> Int[Tensor, "episode position"]:
    """Turn uniform noise into tokens by inverting each row's distribution function."""
    n, n_rows, vocab = tables.shape
    # This loop runs at every training step, so it is in NumPy, with one search for all episodes: the i-th
    # row's distribution function is laid over [i, i + 1]. The clamp stops rounding from reaching the next.
    edges = tables.reshape(-1, vocab).cumsum(-1).add_(torch.arange(n * n_rows)[:, None]).flatten().numpy()
    points = (noise.clamp(max=1 - 1e-7).T + torch.arange(n) * n_rows).numpy()
    order, uniform_tokens = orders.numpy(), (noise.T * vocab).long().numpy()
    row, warm_up, cells = np.zeros(n, np.int64), int(order.max()), []
    for t, point in enumerate(points):
        cell = edges.searchsorted(point + row, "right")
        if t < warm_up:
            cell = np.where(t < order, row * vocab + uniform_tokens[t], cell)
        cells.append(cell)
        # A cell's last digits are the old context followed by the new token.
        row = cell % n_rows
    return torch.from_numpy(np.stack(cells, 1) % vocab)
