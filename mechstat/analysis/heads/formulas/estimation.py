"""The coefficients of the chosen terms, with intervals. They come from fresh episodes, so the choice can't bias them.

Each head is first fitted to its own pattern. Where that can't be exact, other coefficients may keep the model's output
better, so all are then tuned on the output together, held near the first fit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.sensitivity import projection, random_signs
from mechstat.analysis.engine.study import Study, checked
from mechstat.analysis.heads.formulas.formula import Formula, Formulas, Term
from mechstat.analysis.heads.formulas.relations import Relation
from mechstat.analysis.heads.formulas.rows import Rows, draw_rows
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.episodes import Episodes
from mechstat.core.heads import Head
from mechstat.core.outputs import Prediction
from mechstat.core.randomness import rng_for
from mechstat.stats.intervals import t_quantile

Coefficients = Float[Tensor, " coefficient"]
Curvature = Float[Tensor, "coefficient coefficient"]
#: How far each episode moves each coefficient, to first order.
Influence = Float[Tensor, "episode coefficient"]

# In tuning, doubling a head's misfit to its own pattern must gain this much faithfulness.
_PRICE_OF_MISFIT = 0.0005
# A head is held to its own pattern by multiplying that price by this.
_HELD = 1e8
# Tuning stops once a step promises less than this share of the loss.
_STEPS, _LEAST_GAIN = 5, 0.01
# After some heads have been put back, the others need only a few more.
_FURTHER_STEPS = 2
# Random projections of the output for each coefficient, from which its curvature is estimated.
_PROJECTIONS = 8


class Estimate(NamedTuple):
    formulas: Formulas
    intervals: Mapping[tuple[Head, Term], tuple[float, float]]
    tuned: bool


class _PatternFit(NamedTuple):
    coefficients: Coefficients
    influence: Influence
    #: Of the misfit, as a multiple of its least.
    curvature: Curvature
    #: Those that could be any amount larger, for all that the pattern shows.
    saturated: Bool[Tensor, " coefficient"]


class _Derivatives(NamedTuple):
    loss: float
    #: Each episode's part of the loss's gradient.
    gradients: Influence
    #: Gauss-Newton's. It is zero unless it was asked for.
    curvature: Curvature


class _Point(NamedTuple):
    """Where a descent stands."""

    coefficients: Coefficients
    derivatives: _Derivatives
    #: The share of a full step that it takes next.
    length: float = 1.0


class _Batch(NamedTuple):
    episodes: Episodes
    scene: Scene
    prediction: Prediction


def estimate(
    study: Study,
    chosen: Formulas,
    surveyed: Survey,
    sample: Sample,
    validation: Sample,
    harmed: Callable[[Formulas], Collection[Head]],
) -> Estimate:
    """Tuning may make one head's formula bad, to make up for another's. `harmed` says in which heads it has."""
    if not chosen.by_head:
        return Estimate(chosen, {}, tuned=False)
    fit = _fit_patterns(study, chosen, surveyed, sample)
    coefficients, influence, tuned = fit.coefficients, fit.influence, False
    held_out = _Output(study, chosen, surveyed, validation)
    untuned = held_out.loss(coefficients)
    if untuned * surveyed.cost_of_even > surveyed.threshold:
        others, their_influence = _tune(_Output(study, chosen, surveyed, sample), chosen, fit, harmed)
        if tuned := held_out.loss(others) < untuned:
            coefficients, influence = others, their_influence
    half_width = t_quantile(sample.n) * (influence - influence.mean(0)).square().sum(0).sqrt()
    low = (coefficients - half_width).masked_fill(fit.saturated & (coefficients < 0), -math.inf)
    high = (coefficients + half_width).masked_fill(fit.saturated & (coefficients > 0), math.inf)
    places = [(head, term) for head, formula in chosen.by_head.items() for term in formula.terms]
    intervals = dict(zip(places, zip(low.tolist(), high.tolist(), strict=True), strict=True))
    return Estimate(chosen.with_coefficients(coefficients), intervals, tuned)


def _fit_patterns(study: Study, formulas: Formulas, surveyed: Survey, sample: Sample) -> _PatternFit:
    by_head, wanted = formulas.by_head, defaultdict[int, list[Relation]](list)
    for head, formula in by_head.items():
        wanted[head.layer] += formula.relations
    rows = draw_rows(study, sample, surveyed, formulas, wanted)
    fits = study.workers.map(lambda head: _fit_pattern(rows[head.layer], head, by_head[head], sample.n), by_head)
    coefficients, influence, curvature, saturated = zip(*fits, strict=True)
    return _PatternFit(
        torch.cat(coefficients), torch.cat(influence, 1), torch.block_diag(*curvature), torch.cat(saturated)
    )


def _fit_pattern(rows: Rows, head: Head, formula: Formula, n_episodes: int) -> _PatternFit:
    regression, terms = rows.regression(head), rows.terms(formula.terms)
    fit = regression.fit(terms, formula.coefficients, tolerance=1e-6)
    influence = fit.coefficients.new_zeros(n_episodes, len(terms))
    influence.index_add_(0, rows.episodes, regression.influence(fit, terms))
    of_even, _ = regression.evaluate(terms, torch.zeros(len(terms)))
    # All doubled too, since the terms of a sharp head can only grow together.
    doublings = [*(1 + torch.eye(len(terms))), torch.full((len(terms),), 2.0)]
    free = (
        torch.tensor([regression.evaluate(terms, fit.coefficients * factor)[0] for factor in doublings])
        <= fit.divergence + 1e-6 * of_even
    )
    saturated = (free[:-1] | free[-1]) & (not rows.linear)
    curvature = fit.curvature / max(fit.divergence, 1e-6 * of_even, 1e-12)
    return _PatternFit(fit.coefficients, influence, curvature, saturated)


class _Output:
    """The formulas' distance from the model on some episodes, as a share of the cost of even attention."""

    @torch.no_grad()
    def __init__(self, study: Study, formulas: Formulas, surveyed: Survey, sample: Sample) -> None:
        self._study, self._formulas, self._sample = study, formulas, sample
        self._scale = 1 / (max(surveyed.cost_of_even, surveyed.negligible) * sample.n * len(study.grouping.queries))
        episodes = (chunk.episodes for chunk in sample)
        self._batches = study.workers.map(
            lambda some: _Batch(some, formulas.scene(some), study.predict(some)), episodes
        )

    @torch.no_grad()
    def loss(self, coefficients: Coefficients) -> float:
        def of(batch: _Batch) -> float:
            return float(self._loss(batch, self._predict(batch, coefficients)))

        return sum(self._study.workers.map(of, self._batches))

    def derivatives(self, coefficients: Coefficients, with_curvature: bool) -> _Derivatives:
        study, rng = self._study, rng_for(self._sample.seed, "curvature")
        n_projections = math.ceil(_PROJECTIONS * len(coefficients) / self._sample.n) if with_curvature else 0
        pieces = (
            (batch, [random_signs(study, batch.prediction, rng) for _ in range(n_projections)])
            for batch in self._batches
        )
        parts = study.workers.map(lambda piece: self._derivatives_on(*piece, coefficients), pieces)
        losses, gradients, curvatures = zip(*parts, strict=True)
        return _Derivatives(sum(losses), torch.cat(gradients), torch.stack(curvatures).sum(0))

    @torch.enable_grad()
    def _derivatives_on(self, batch: _Batch, signs: Sequence[Tensor], coefficients: Coefficients) -> _Derivatives:
        each = coefficients.repeat(len(batch.episodes), 1).requires_grad_()
        prediction, curvature = self._predict(batch, each), coefficients.new_zeros(len(coefficients), len(coefficients))
        for some in signs:
            (projected,) = torch.autograd.grad(projection(self._study, prediction, some), each, retain_graph=True)
            curvature += 2 * self._scale / len(signs) * projected.T @ projected
        loss = self._loss(batch, prediction)
        return _Derivatives(loss.item(), torch.autograd.grad(loss, each)[0], curvature)

    def _predict(self, batch: _Batch, coefficients: Tensor) -> Prediction:
        edits = self._formulas.with_coefficients(coefficients).edits(batch.scene)
        return checked(self._study.model.run(batch.episodes, edits, queries=self._study.queries, trim=True))

    def _loss(self, batch: _Batch, prediction: Prediction) -> Tensor:
        return self._scale * self._study.output.distance(batch.prediction, prediction).sum()


def _tune(
    output: _Output, chosen: Formulas, fit: _PatternFit, harmed: Callable[[Formulas], Collection[Head]]
) -> tuple[Coefficients, Influence]:
    """The heads that it harms are put back and held to their own patterns, until it harms no others."""
    start = _Point(fit.coefficients, output.derivatives(fit.coefficients, with_curvature=True))
    held, anchor = set[Head](), _PRICE_OF_MISFIT * fit.curvature
    point = _descend(output, fit, anchor, start, start, _STEPS)
    while heads := set(harmed(chosen.with_coefficients(point.coefficients))) - held:
        held |= heads
        is_held = torch.tensor([head in held for head, formula in chosen.by_head.items() for _ in formula.terms])
        anchor = _PRICE_OF_MISFIT * fit.curvature * torch.where(is_held, _HELD, 1.0)
        put_back = fit.coefficients.where(is_held, point.coefficients)
        resumed = _Point(put_back, output.derivatives(put_back, with_curvature=False), point.length)
        # The others may have been worth their changes only beside those that are now undone.
        if _objective(fit, anchor, resumed) <= _objective(fit, anchor, start):
            point = _descend(output, fit, anchor, start, resumed, _FURTHER_STEPS)
        else:
            point = _descend(output, fit, anchor, start, start, _STEPS)
    # A term that was saturated at the start may no longer be, and its interval needs the curvature where it ended.
    end = output.derivatives(point.coefficients, with_curvature=True)
    influence = torch.linalg.solve(end.curvature + anchor, (fit.influence @ anchor - end.gradients).T).T
    return point.coefficients, influence


def _objective(fit: _PatternFit, anchor: Curvature, point: _Point) -> float:
    """The output's loss plus the patterns', which is taken as quadratic about its minimum."""
    moved = point.coefficients - fit.coefficients
    return point.derivatives.loss + float(moved @ anchor @ moved) / 2


def _descend(output: _Output, fit: _PatternFit, anchor: Curvature, start: _Point, point: _Point, steps: int) -> _Point:
    """Gauss-Newton steps from the point, all with the curvature at the start."""
    objective = partial(_objective, fit, anchor)
    for _ in range(steps):
        slope = point.derivatives.gradients.sum(0) + anchor @ (point.coefficients - fit.coefficients)
        step = torch.linalg.solve(start.derivatives.curvature + anchor, slope).masked_fill(fit.saturated, 0)
        if abs(step @ slope) / 2 < _LEAST_GAIN * objective(point):
            break
        coefficients = point.coefficients - point.length * step
        tried = _Point(coefficients, output.derivatives(coefficients, with_curvature=False), point.length)
        point = tried if objective(tried) < objective(point) else point._replace(length=point.length / 3)
    return point
