"""Scoring fitted families on held-out episodes, and choosing among them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import FITS, NEGLIGIBLE, best_constant
from mechstat.core.outputs import Output, PerQuery, Prediction
from mechstat.stats.doubts import HEAVY_TAIL
from mechstat.stats.metrics import DISTANCE, GAP, Metric, share_of_baseline

EXPLAINED = share_of_baseline("explained")
METRICS = (DISTANCE, GAP, EXPLAINED)

#: A gap under this share of the best constant's distance is a tie, however sure it is.
TRIVIAL = 0.005
#: The leaders are scored again on this share of the episodes.
CONTESTED = 0.1
_FEWEST_CONTESTED, _RIVALS = 10, 2
_CAPPED_AT = 0.9


class Measure(NamedTuple):
    value: float
    low: float
    high: float
    doubt: str

    @classmethod
    def of(cls, metric: Metric, *per_query: Tensor) -> Self:
        terms = torch.stack([each.sum(1) for each in per_query], -1)[:, None]
        value, low, high = metric.estimate(terms)[0].tolist()
        return cls(value, low, high, metric.doubts(terms)[0])


class Contest(NamedTuple):
    """The winner against one rival, on the episodes where those two disagree most."""

    rival: str
    #: The rival's distance less the winner's.
    gap: Measure
    #: 1 if the winner is nearer there, -1 if the rival is, and 0 for a tie.
    outcome: int


@dataclass(frozen=True)
class Judgement:
    #: For each family, nearest first, its measure under each metric's name.
    measures: dict[str, dict[str, Measure]]
    #: None if nothing fits.
    best: str | None
    #: The others that can't be told from the nearest.
    ties: list[str]
    contests: list[Contest]

    @property
    def nearest(self) -> str:
        return next(iter(self.measures))

    @property
    def fitting(self) -> list[str]:
        """Those that explain enough, nearest first."""
        return [name for name, measures in self.measures.items() if measures[EXPLAINED.name].value >= FITS]


def judge(
    output: Output,
    model: Prediction,
    answers: Mapping[str, Prediction],
    sizes: Mapping[str, tuple[int, bool]],
    parts: Mapping[str, Sequence[Prediction]],
    barred: Collection[str] = (),
) -> Judgement:
    """Among equals, the earlier in `answers` wins.

    Args:
        sizes: The numbers of free parameters, and whether one of them only scales the output.
        parts: For a family that mixes other predictions, those that it gives any weight.
        barred: Those that are measured, but can't win.
    """
    counted = ~model.isnan().any(-1)
    count, spread = counted.double(), output.distance(best_constant(model), model).where(counted, 0)
    distances = {name: output.distance(answer, model).where(counted, 0) for name, answer in answers.items()}
    ranked = sorted(distances, key=lambda name: float(distances[name].sum()))
    measures = {
        name: {
            DISTANCE.name: Measure.of(DISTANCE, distances[name], count),
            GAP.name: _gap(distances[name] - distances[ranked[0]], count),
            EXPLAINED.name: Measure.of(EXPLAINED, distances[name], spread, NEGLIGIBLE * count),
        }
        for name in ranked
    }
    for name, mixed in parts.items():
        # A small weight can hide a part's heavy tail from the sample, but not from the true mean.
        own = (Measure.of(DISTANCE, output.distance(part, model).where(counted, 0), count) for part in mixed)
        if any(measure.doubt == HEAVY_TAIL for measure in own):
            measures[name] = {metric: each._replace(doubt=HEAVY_TAIL) for metric, each in measures[name].items()}
    trivial = TRIVIAL * float(spread.sum() / count.sum())
    eligible = [name for name in ranked if name not in barred]
    fitting = [name for name in answers if name in eligible and measures[name][EXPLAINED.name].value >= FITS]
    tied = [name for name in fitting if not _sign(_gap(distances[name] - distances[eligible[0]], count), trivial)]
    if not tied:
        return Judgement(measures, None, [], [])
    best = min(tied, key=sizes.__getitem__)
    rivals = {name: answers[name] for name in [name for name in eligible if name != best][:_RIVALS]}
    contests = _contests(output, answers[best], rivals, {n: distances[n] - distances[best] for n in rivals}, count)
    outcomes = [Contest(rival, gap, _sign(gap, trivial)) for rival, gap in contests]
    return Judgement(measures, best, [name for name in tied if name != best], outcomes)


def _gap(differences: PerQuery, count: PerQuery) -> Measure:
    """One huge difference swells the standard error, and can make a family that is always further look tied.

    Capping the largest differences can only lower the mean, so their interval's lower end holds too.
    """
    by_episode, count = differences.sum(1, keepdim=True), count.sum(1, keepdim=True)
    gap = Measure.of(GAP, by_episode, count)
    if gap.doubt != HEAVY_TAIL:
        return gap
    capped = by_episode.clamp_max(by_episode.quantile(_CAPPED_AT))
    return gap._replace(low=max(gap.low, Measure.of(GAP, capped, count).low))


def _sign(gap: Measure, trivial: float) -> int:
    if abs(gap.value) < trivial or not (gap.low > 0 or gap.high < 0):
        return 0
    return int(math.copysign(1, gap.value))


def _contests(
    output: Output, winner: Prediction, rivals: Mapping[str, Prediction], gaps: Mapping[str, PerQuery], count: PerQuery
) -> Iterator[tuple[str, Measure]]:
    n_contested = int(CONTESTED * len(winner))
    for name, rival in rivals.items() if n_contested >= _FEWEST_CONTESTED else ():
        disagreement = (output.euclidean(winner) - output.euclidean(rival)).square().sum((1, 2))
        contested = disagreement.topk(n_contested).indices
        yield name, _gap(gaps[name][contested], count[contested])
