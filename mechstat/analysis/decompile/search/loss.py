"""How far a draft is from the model: on clean outputs, swapped outputs and patterns."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Batch
from mechstat.analysis.decompile.search.expressions import Expr
from mechstat.analysis.decompile.search.trial import Trial
from mechstat.core.outputs import Output

#: The two episodes of a pair are each other's donors, so only their sum is a sample of the loss.
PairLosses = Float[Tensor, " pair"]

# Curvature is taken this share of the way to the target, since a saturated softmax has none where it stands.
_TOWARDS_TARGET = 1 / 3
# A pair whose loss is NaN or infinite counts as one with this many times an outlier's.
_BROKEN = 1e6
_LARGEST_SCALE = 1.0


class Part(NamedTuple):
    losses: Float[Tensor, " episode"]
    #: Near its minimum, the loss is the squared distance in these. None unless gradients are on.
    coordinates: Tensor | None


@dataclass(frozen=True)
class Loss:
    output: Output
    #: What each score's error adds. Only live scores count.
    pattern_weights: Mapping[Expr, float]
    #: See `SearchSettings.outlier`.
    outlier: float
    #: See `SearchSettings.good_enough`.
    floor: float
    #: False while scores are grown on the patterns alone.
    with_outputs: bool = True

    @torch.no_grad()
    def of_pairs(self, draft: Draft, batch: Batch, scores: Sequence[Expr] | None = None) -> PairLosses:
        """`scores` are those whose patterns count, so that drafts with different gathers can be compared."""
        return torch.cat([by_pair(_total(list(self._parts(Trial(draft, drill), scores)))) for drill in batch])

    def passes(
        self, trial: Trial, tensors: Sequence[Tensor], n_probes: int, rng: np.random.Generator
    ) -> tuple[PairLosses, list[Sequence[Tensor]]]:
        """The loss, and gradients in the tensors: first the loss's, then those of the residuals under random signs.

        The mean outer product of the latter is half the Gauss-Newton curvature.
        """
        parts = list(self._parts(trial, None))
        losses = _total(parts)
        coordinates = [part.coordinates for part in parts if part.coordinates is not None]

        def gradients(of: Sequence[Tensor], along: Sequence[Tensor]) -> Sequence[Tensor]:
            if not losses.requires_grad:
                return [torch.zeros_like(tensor) for tensor in tensors]
            return torch.autograd.grad(of, tensors, along, retain_graph=True, materialize_grads=True)

        rows = [gradients([losses], [torch.ones_like(losses)])]
        for _ in range(n_probes):
            rows.append(gradients(coordinates, [_signs(each.shape, rng) for each in coordinates]))
        return by_pair(losses.detach()), rows

    def scale(self, loss: float) -> float:
        """What prices are shares of. A draft that misses nearly everything is given no more to spend for that."""
        return min(loss, _LARGEST_SCALE) + self.floor

    def in_prices(self, loss: float) -> float:
        """The loss on a scale along which a price is a distance. Its slope is 1 / `scale`."""
        return math.log(self.scale(max(loss, 0))) + max(0, loss - _LARGEST_SCALE) / self.scale(loss)

    def taming(self, losses: PairLosses) -> "Taming":
        return Taming(self.outlier * (float(losses.nan_to_num(0, 0, 0).quantile(0.9)) + self.floor))

    def _parts(self, trial: Trial, scores: Sequence[Expr] | None) -> Iterator[Part]:
        yield Part(torch.zeros(len(trial.drill)), None)
        if self.with_outputs:
            yield self._of_outputs(trial)
        for score in trial.draft.live_scores if scores is None else scores:
            if self.pattern_weights.get(score):
                yield self._of_pattern(trial, score)

    def _of_outputs(self, trial: Trial) -> Part:
        real, weights, own = trial.drill.outputs, trial.drill.weights, trial.output
        predicted = torch.cat([own[:1], real[:1] + own[1:] - own[:1]])
        losses = (weights * self.output.distance(real, predicted).mean(-1)).sum(0)
        if not predicted.requires_grad:
            return Part(losses, None)
        shares = torch.tensor([1 - _TOWARDS_TARGET, _TOWARDS_TARGET]).log()[None, None]
        both = torch.stack([predicted.detach(), real], 3).flatten(0, 1)
        between = self.output.mix(both, shares).view_as(real) + predicted - predicted.detach()
        return Part(losses, self.output.euclidean(between) * (weights / real.shape[2]).sqrt()[..., None, None])

    def _of_pattern(self, trial: Trial, score: Expr) -> Part:
        rows, real, _ = trial.drill.glimpses[score]
        weight = self.pattern_weights[score] / rows.shape[1]
        scores = trial.score(score).expand(-1, len(rows), -1, -1)[0, torch.arange(len(rows))[:, None], rows]
        if trial.draft.linear:
            coordinates = math.sqrt(weight) * scores if scores.requires_grad else None
            return Part(weight * (scores - real).square().sum((1, 2)), coordinates)
        log_own = scores.log_softmax(-1)
        losses = weight * (torch.xlogy(real, real) - real * log_own.clamp_min(-1e4)).sum((1, 2))
        if not scores.requires_grad:
            return Part(losses, None)
        between = log_own.detach().exp().lerp(real, _TOWARDS_TARGET)
        centred = scores - (between * scores).sum(-1, keepdim=True)
        return Part(losses, (weight / 2 * between).sqrt() * centred)


class Taming(NamedTuple):
    """Past `scale`, a pair's loss counts only by its log."""

    scale: float

    def mean(self, losses: PairLosses) -> float:
        return self.scale * float((losses / self.scale).nan_to_num(_BROKEN, _BROKEN).log1p().mean())

    def weights(self, losses: PairLosses) -> PairLosses:
        """The slope of `mean` in each pair's loss."""
        return (1 / (1 + losses / self.scale)).nan_to_num(0, 0, 0) / len(losses)


def by_pair(values: Float[Tensor, "episode ..."]) -> Float[Tensor, "pair ..."]:
    return (values[0::2] + values[1::2]) / 2


def _total(parts: Sequence[Part]) -> Float[Tensor, " episode"]:
    return torch.stack([part.losses for part in parts]).sum(0)


def _signs(shape: torch.Size, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.integers(0, 2, shape, dtype=np.int8)).float().mul_(2).sub_(1)
