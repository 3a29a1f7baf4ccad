"""Pruning edges one at a time, by what each costs when it is really cut."""

from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from mechstat.analysis.circuits.trials import Kept, PerEdge, Pool
from mechstat.subject.graph import Graph

#: Every edge's number, from the most needed to the least.
Order = Int[Tensor, " edge"]

_FIRST_THRESHOLD, _GROWTH = 1e-5, 3.0


class Pruned(NamedTuple):
    order: Order
    #: The threshold at which each edge went.
    thresholds: PerEdge


def greedy(pool: Pool) -> Pruned:
    """ACDC (Conmy et al., 2023): from the output back, cut each edge whose cost is under a threshold.

    The threshold then rises and the sweep is repeated, until no edge is left.
    """
    graph = pool.graph
    backwards = sorted(range(len(graph.listed)), key=lambda edge: graph.listed[edge][::-1], reverse=True)
    kept, loss = torch.ones(len(backwards), dtype=torch.bool), 0.0
    threshold, thresholds, gone = _FIRST_THRESHOLD, torch.zeros(len(kept), dtype=torch.float64), list[int]()
    costs = dict.fromkeys(backwards, 0.0)
    while kept.any():
        # One that last cost far more than the threshold isn't worth a run.
        for edge in (edge for edge in backwards if kept[edge] and costs[edge] < _GROWTH * threshold):
            fewer = without(pool, kept, edge)
            costs[edge] = pool.loss(fewer) - loss
            if costs[edge] < threshold:
                thresholds[kept & ~fewer] = threshold
                gone += (kept & ~fewer).nonzero()[:, 0].tolist()
                kept, loss = fewer, loss + costs[edge]
        threshold *= _GROWTH
    return Pruned(torch.tensor(gone[::-1]), thresholds)


def refined(pool: Pool, order: Order, size: int, runs: int) -> Order:
    """The order, with its first `size` edges sorted again by cutting the cheapest each time, within so many runs."""
    kept = first(pool.graph, order, size)
    loss, gone = pool.loss(kept), list[int]()
    # A cost is measured again only when it is the least, since a cut changes most of the others little.
    costs = {edge: -torch.inf for edge in order[:size].flip(0).tolist() if kept[edge]}
    fresh: set[int] = set()
    while costs and runs > 0:
        edge = min(costs, key=costs.__getitem__)
        fewer = without(pool, kept, edge)
        if edge in fresh:
            cut = (kept & ~fewer).nonzero()[:, 0].tolist()
            loss += costs[edge] * len(cut)
            gone, kept, fresh = gone + cut, fewer, set()
            costs = {other: cost for other, cost in costs.items() if kept[other]}
        else:
            costs[edge], runs = (pool.loss(fewer) - loss) / int((kept & ~fewer).sum()), runs - 1
            fresh.add(edge)
    unmeasured = [edge for edge in order.tolist() if costs.get(edge) == -torch.inf]
    leading = [*unmeasured, *sorted(costs.keys() - set(unmeasured), key=costs.__getitem__, reverse=True), *gone[::-1]]
    return torch.tensor(list(dict.fromkeys([*leading, *order.tolist()])))


def first(graph: Graph, order: Order, size: int) -> Kept:
    """The first so many edges, without those that lead nowhere."""
    return graph.connected(torch.zeros(len(order), dtype=torch.bool).index_fill(0, order[:size], True))


def without(pool: Pool, kept: Kept, edge: int) -> Kept:
    return pool.graph.connected(kept.index_fill(0, torch.tensor(edge), False))
