"""Fitting rows of weights as a weighted sum of terms, through a softmax or as it is. Both losses are convex."""

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

Terms = Float[Tensor, "term row source"]
Rows = Float[Tensor, "row source"]
Factors = Float[Tensor, "row source factor"]
Coefficients = Float[Tensor, " term"]

# On each coefficient times its term's size. It only keeps a saturated coefficient finite.
_PENALTY = 1e-8
# Newton's step overshoots where the target is saturated, so no term may move the scores by more than this.
_LONGEST_STEP = 4.0
_MOST_STEPS, _MOST_HALVINGS = 60, 8
# Screening takes so many numbers of the factors at a time, which then stay in cache through its several passes.
_TILE_ELEMENTS = 2**17


class Fit(NamedTuple):
    coefficients: Coefficients
    divergence: float
    predicted: Rows
    #: The loss's second derivative.
    curvature: Float[Tensor, "term term"]

    def without(self, index: int) -> Coefficients:
        """Roughly where the other coefficients go if one is dropped."""
        inverse = torch.linalg.inv(self.curvature)
        moved = self.coefficients - inverse[index] * self.coefficients[index] / inverse[index, index]
        return moved[torch.arange(len(moved)) != index]


class RowRegression(ABC):
    """A generalised linear model, whose loss has the slope `predicted - target` in each score."""

    def __init__(self, target: Rows, allowed: Bool[Tensor, "row source"], weights: Float[Tensor, " row"]) -> None:
        self.target, self._allowed = target, allowed
        self.weights = weights / weights.sum() if weights.any() else torch.full_like(weights, 1 / len(weights))

    @abstractmethod
    def evaluate(self, terms: Terms, coefficients: Coefficients) -> tuple[float, Rows]:
        """The divergence from the target, and the predicted rows."""

    @abstractmethod
    def sizes(self, terms: Terms) -> Coefficients:
        """How far a coefficient of 1 on each term moves the scores."""

    @abstractmethod
    def _gain(self, predicted: Rows) -> Rows:
        """How fast each weight grows with its score, before any normalising."""

    @abstractmethod
    def _ignored(self, terms: Terms, predicted: Rows) -> Float[Tensor, "term row 1"] | float:
        """The part of each term that normalising a row takes out."""

    @abstractmethod
    def _ignored_squares(
        self, multipliers: Factors, weighted: Factors, weights: Float[Tensor, " row"]
    ) -> Float[Tensor, "multiplier factor"] | float:
        """That part's mean square, for each multiplier times each factor that is `weighted` by the gain."""

    def fit(
        self,
        terms: Terms,
        start: Coefficients | None = None,
        tolerance: float = 1e-3,
        sizes: Coefficients | None = None,
    ) -> Fit:
        """Newton's method, until a step would gain less than `tolerance` of the divergence that is left.

        A caller that fits the same terms many times can supply their `sizes`.
        """
        sizes = self.sizes(terms) if sizes is None else sizes
        penalty = _PENALTY * sizes.square()
        coefficients = torch.zeros(len(terms), dtype=torch.float64) if start is None else start
        divergence, predicted = self.evaluate(terms, coefficients)
        for _ in range(_MOST_STEPS):
            centred = self._centred(terms, predicted)
            slope = self._slopes(centred, predicted) - penalty * coefficients
            scaled = centred.mul_((self._gain(predicted) * self.weights[:, None]).sqrt()).flatten(1)
            curvature = (scaled @ scaled.T).double() + torch.diag(penalty)
            step = torch.linalg.solve(curvature + 1e-6 * torch.diag(curvature.diagonal()), slope)
            if step @ slope / 2 < tolerance * divergence + 1e-7:
                break
            step = step / ((step * sizes).abs().max() / _LONGEST_STEP).clamp_min(1)
            for _ in range(_MOST_HALVINGS):
                tried = self.evaluate(terms, coefficients + step)
                if tried[0] < divergence:
                    break
                step = step / 2
            else:
                break
            coefficients, (divergence, predicted) = coefficients + step, tried
        return Fit(coefficients, divergence, predicted, curvature + 1e-6 * torch.diag(curvature.diagonal()))

    def score_gains(self, fit: Fit, terms: Terms, candidates: Terms) -> Float[Tensor, " candidate"]:
        """How far the divergence would fall if each candidate joined the fitted terms, to second order."""
        old, new = self._centred(terms, fit.predicted), self._centred(candidates, fit.predicted)
        cross = self._products(old, new, fit.predicted)
        shared = torch.linalg.solve(fit.curvature, cross)
        slopes = self._slopes(new, fit.predicted) - self._slopes(old, fit.predicted) @ shared
        variances = (new.square_().flatten(1) @ (self._gain(fit.predicted) * self.weights[:, None]).flatten()).double()
        unshared = variances - (cross * shared).sum(0)
        return (slopes.square() / (2 * unshared)).where(unshared > 1e-4 * variances + 1e-9, 0)

    def gains_of_products(self, fit: Fit, multipliers: Factors, factors: Factors) -> Float[Tensor, "multiplier factor"]:
        """The score statistic of every multiplier times every factor, without forming those products."""
        slopes, squares, ignored = factors.new_zeros(3, multipliers.shape[-1], factors.shape[-1])
        errors, gains = (self.target - fit.predicted)[..., None], self._gain(fit.predicted)[..., None]
        n_rows = max(1, _TILE_ELEMENTS // factors[0].numel())
        tiles = (each.split(n_rows) for each in (multipliers, factors, errors, gains, self.weights))
        for some, others, error, gain, weights in zip(*tiles, strict=True):
            by_row, weighted = weights[:, None, None], others * gain
            slopes += torch.tensordot(some, others * (error * by_row), ([0, 1], [0, 1]))
            ignored += self._ignored_squares(some, weighted, weights)
            squares += torch.tensordot(some.square(), weighted.mul_(others).mul_(by_row), ([0, 1], [0, 1]))
        variances = squares - ignored
        return (slopes.square() / variances).where(variances > 1e-4 * squares + 1e-12, 0)

    def influence(self, fit: Fit, terms: Terms) -> Float[Tensor, "row term"]:
        """How far each row moves the coefficients, to first order."""
        by_row = (self._centred(terms, fit.predicted) * (self.target - fit.predicted)).sum(-1) * self.weights
        return torch.linalg.solve(fit.curvature, by_row.double()).T

    def _centred(self, terms: Terms, predicted: Rows) -> Terms:
        return terms - self._ignored(terms, predicted)

    def _slopes(self, centred: Terms, predicted: Rows) -> Coefficients:
        return (centred.flatten(1) @ ((self.target - predicted) * self.weights[:, None]).flatten()).double()

    def _products(self, a: Terms, b: Terms, predicted: Rows) -> Float[Tensor, "a b"]:
        return ((a * (self._gain(predicted) * self.weights[:, None])).flatten(1) @ b.flatten(1).T).double()


class SoftmaxRegression(RowRegression):
    """The loss is the KL divergence from rows of probabilities."""

    def __init__(self, target: Rows, allowed: Bool[Tensor, "row source"], weights: Float[Tensor, " row"]) -> None:
        super().__init__(target.masked_fill(target < 1e-13, 0), allowed, weights)
        self._mask = torch.zeros_like(target).masked_fill(~allowed, -math.inf)
        self._log_target = target.clamp_min(1e-30).log()

    def evaluate(self, terms: Terms, coefficients: Coefficients) -> tuple[float, Rows]:
        scores = torch.addmv(self._mask.flatten(), terms.flatten(1).T, coefficients.to(terms)).view_as(self._mask)
        log_predicted = scores.log_softmax(-1).clamp_min(-80)
        by_row = (self.target * (self._log_target - log_predicted)).sum(-1)
        # Far smaller probabilities would be denormal, and slow.
        return max(0.0, float(by_row @ self.weights)), log_predicted.clamp_min(-30).exp() * self._allowed

    def sizes(self, terms: Terms) -> Coefficients:
        """How far each term varies along a row where it varies at all: about 1 for one that is 0 or 1."""
        even = (self._allowed / self._allowed.sum(-1, keepdim=True)).to(terms)
        squares, weights = self._centred(terms, even).square_().flatten(1), (even * self.weights[:, None]).flatten()
        return ((squares.square() @ weights) / (squares @ weights).clamp_min(1e-20)).sqrt().clamp_min(1e-6).double()

    def _gain(self, predicted: Rows) -> Rows:
        return predicted

    def _ignored(self, terms: Terms, predicted: Rows) -> Float[Tensor, "term row 1"]:
        return (terms * predicted).sum(-1, keepdim=True)

    def _ignored_squares(
        self, multipliers: Factors, weighted: Factors, weights: Float[Tensor, " row"]
    ) -> Float[Tensor, "multiplier factor"]:
        return torch.tensordot(weights, (multipliers.mT @ weighted).square_(), 1)


class LinearRegression(RowRegression):
    """The loss is half the squared error, as a share of the target's own square, so that no scale is special."""

    def __init__(self, target: Rows, allowed: Bool[Tensor, "row source"], weights: Float[Tensor, " row"]) -> None:
        super().__init__(target * allowed, allowed, weights)
        self.weights = self.weights / (self.target.square().sum(-1) @ self.weights).clamp_min(1e-20)

    def evaluate(self, terms: Terms, coefficients: Coefficients) -> tuple[float, Rows]:
        predicted = torch.tensordot(coefficients.to(terms), terms, 1) * self._allowed
        return float((self.target - predicted).square().sum(-1) @ self.weights) / 2, predicted

    def sizes(self, terms: Terms) -> Coefficients:
        return ((terms.square() * self._allowed).sum(-1) @ self.weights).sqrt().clamp_min(1e-6).double()

    def _gain(self, predicted: Rows) -> Rows:
        return self._allowed.to(predicted)

    def _ignored(self, terms: Terms, predicted: Rows) -> float:
        return 0.0

    def _ignored_squares(self, multipliers: Factors, weighted: Factors, weights: Float[Tensor, " row"]) -> float:
        return 0.0
