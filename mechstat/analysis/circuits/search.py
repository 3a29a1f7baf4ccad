"""From a method to an order of the edges, and from that to the smallest circuit that is faithful enough."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch

from mechstat.analysis.circuits import pruning, scores
from mechstat.analysis.circuits.budget import MOST_CUTS, Budget
from mechstat.analysis.circuits.learned_mask import chance_open, learned_log_odds
from mechstat.analysis.circuits.pruning import Order, first
from mechstat.analysis.circuits.trials import Kept, PerEdge, Pool
from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.study import Study
from mechstat.core.randomness import rng_for
from mechstat.subject.wiring import Wiring

METHODS = ("auto", "exact", "greedy", "attribution", "integrated", "mask")

# A circuit must clear the faithfulness asked for by this many standard errors: two of its difference on other pairs.
_MARGIN = 2.8
_SIZES_TRIED = 12


class Found(NamedTuple):
    order: Order
    kept: Kept
    #: Of a method whose scores come out of its search.
    scores: PerEdge | None


@dataclass(frozen=True)
class Search:
    study: Study
    wiring: Wiring
    budget: Budget
    #: The pairs to search on. Unless they are the user's own, each use draws its own.
    pairs: Sample
    allowed_loss: float

    def run(self, method: str) -> Found:
        choosing = self._pool(self.budget.choosing, "choosing")
        orders, own_scores = self._orders(method)
        size, order = self._best(choosing, orders)
        return Found(order, first(choosing.graph, order, size), own_scores)

    def _orders(self, method: str) -> tuple[list[Order], PerEdge | None]:
        if method == "auto":
            return self._combined(), None
        if method == "greedy":
            order, thresholds = pruning.greedy(self._pool(self.budget.exact, "pruning"))
            return [order], thresholds
        if method == "mask":
            log_odds = self._learned(self.budget.steps)
            return [_descending(log_odds)], chance_open(log_odds)
        return [self._by_score(method)], None

    def _combined(self) -> list[Order]:
        """The order by integrated gradients, as it is and as real cuts refine it.

        A circuit with more edges than any budget has cuts starts from a learned mask's order, if that is better.
        """
        pool = self._pool(self.budget.refining, "pruning")
        order = self._by_score("integrated")
        size = self._smallest(pool, order)
        if _with_some_to_spare(size) > MOST_CUTS:
            # The cuts mend what a short fit leaves, so that more steps give no smaller a circuit.
            learned = _descending(self._learned(self.budget.steps // 3))
            size, order = min((size, order), (self._smallest(pool, learned), learned), key=partial(_n_edges, pool))
        return [pruning.refined(pool, order, _with_some_to_spare(size), self.budget.cuts), order]

    def _best(self, pool: Pool, orders: list[Order]) -> tuple[int, Order]:
        """A later order is searched only if it suffices with fewer edges than the first needs."""
        leading, *others = orders
        sized = [(self._smallest(pool, leading), leading)]
        fewer = _n_edges(pool, sized[0]) - 1
        for order in others:
            if self._suffices(pool, first(pool.graph, order, fewer)):
                sized.append((self._smallest(pool, order), order))
        return min(sized, key=partial(_n_edges, pool))

    def _suffices(self, pool: Pool, kept: Kept) -> bool:
        if pool.clearly_misses(kept, self.allowed_loss):
            return False
        missed, baselines = pool.missed(kept), pool.baselines
        loss = missed.sum() / baselines.sum()
        error = ((missed - loss * baselines).norm() / baselines.sum()).nan_to_num()
        return bool(loss + _MARGIN * error <= self.allowed_loss + 1e-9)

    def _by_score(self, method: str) -> Order:
        pool = self._pool(self.budget.exact if method == "exact" else self.budget.gradients, "scores")
        return _descending(scores.sizes(scores.parts_over(pool, scores.SCORERS[method])))

    def _learned(self, steps: int) -> PerEdge:
        pool = self._pool(self.budget.learning, "mask", self.budget.batch)
        return learned_log_odds(pool, self.allowed_loss, steps, rng_for(self.pairs.seed, "gates"))

    def _smallest(self, pool: Pool, order: Order) -> int:
        """Faithfulness needn't grow with size, so a grid is walked upwards before the last stretch is bisected."""

        @cache
        def suffices(size: int) -> bool:
            return self._suffices(pool, first(pool.graph, order, size))

        sizes = [0, *np.unique(np.geomspace(2, len(order), _SIZES_TRIED).round().astype(int)).tolist()]
        step = next((step for step in range(1, len(sizes)) if suffices(sizes[step])), len(sizes) - 1)
        between = range(sizes[step - 1] + 1, sizes[step])
        return between.start + bisect_left(between, True, key=suffices)

    def _pool(self, n: int, purpose: str, chunk: int | None = None) -> Pool:
        sample = replace(self.pairs, n=n) if self.pairs.given is None else self.pairs.part(n)
        return Pool(
            self.study,
            self.wiring,
            replace(sample, purpose=purpose, title=purpose, chunk_size=chunk or self.budget.chunk),
        )


def _with_some_to_spare(size: int) -> int:
    """So that the cuts can undo the order's mistakes."""
    return math.ceil(1.1 * size) + 8


def _n_edges(pool: Pool, start: tuple[int, Order]) -> int:
    size, order = start
    return int(first(pool.graph, order, size).sum())


def _descending(values: PerEdge) -> Order:
    return torch.argsort(values, descending=True, stable=True)
