"""Scoring every edge at once. A score is a ratio of two totals over episodes, so that it has an interval."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from mechstat.analysis.circuits.trials import PerEdge, Pool, Trial
from mechstat.analysis.engine.contrast import without_rounding
from mechstat.core.outputs import Prediction

_POINTS = 5
# In standard errors.
_SURE = 2.0


class Parts(NamedTuple):
    top: Float[Tensor, "episode edge"]
    bottom: Float[Tensor, " episode"]
    #: Positive where the edge carries the change in output, and negative where it works against it.
    signed: Float[Tensor, "episode edge"]


Scorer = Callable[[Trial, int], Parts]


@torch.no_grad()
def exact(trial: Trial, n_edges: int) -> Parts:
    """The faithfulness that the whole model loses when this edge alone is cut."""
    change, missed, signed = _change(trial), [], []
    for edge in range(n_edges):
        prediction = trial.predict(torch.arange(n_edges) != edge)
        missed.append(trial.output.distance(trial.whole, prediction).sum(1))
        signed.append((without_rounding(trial.whole - prediction, trial.whole) * change).sum((1, 2)))
    return Parts(torch.stack(missed, 1), trial.baseline.sum(1), torch.stack(signed, 1))


@torch.enable_grad()
def attribution(trial: Trial, n_edges: int) -> Parts:
    """To first order, the `recovered` of cutting this edge alone. The distance itself has no slope at the model."""
    change = _change(trial)
    kept = torch.ones(len(trial), n_edges, dtype=torch.float64, requires_grad=True)
    (gradient,) = torch.autograd.grad((trial.predict(kept) * change).sum(), kept)
    return Parts(gradient, change.square().sum((1, 2)), gradient)


@torch.enable_grad()
def integrated(trial: Trial, n_edges: int) -> Parts:
    """The edge's share of the faithfulness, as all edges fade in together. The shares sum to about 1."""
    total = torch.zeros(len(trial), n_edges, dtype=torch.float64)
    for point in range(_POINTS):
        kept = torch.full_like(total, (point + 0.5) / _POINTS, requires_grad=True)
        total -= torch.autograd.grad(trial.missed(kept).sum(), kept)[0] / _POINTS
    return Parts(total, trial.baseline.sum(1), total)


def _change(trial: Trial) -> Prediction:
    return without_rounding(trial.output.centre(trial.whole - trial.empty), trial.whole)


SCORERS: Mapping[str, Scorer] = {"exact": exact, "attribution": attribution, "integrated": integrated}


def parts_over(pool: Pool, scorer: Scorer) -> Parts:
    by_trial = pool.map(lambda trial: scorer(trial, len(pool.graph.listed)))
    return Parts(*(torch.cat(parts) for parts in zip(*by_trial, strict=True)))


def signs(parts: Parts) -> Int[Tensor, " edge"]:
    """1 or -1, and 0 where the episodes leave it open."""
    totals, errors = parts.signed.sum(0), (parts.signed - parts.signed.mean(0)).norm(dim=0)
    return totals.sign().where(totals.abs() > _SURE * errors, 0).long()


def sizes(parts: Parts) -> PerEdge:
    """For ranking: an edge that works against the answer is as much a part of the model's output."""
    return parts.top.sum(0).abs() / parts.bottom.sum().clamp_min(1e-300)
