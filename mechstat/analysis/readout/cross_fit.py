"""Fitting probes on each half of a sample, so that the other half can score them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.spaces import Features, Space
from mechstat.analysis.engine.study import Study
from mechstat.stats.metrics import Metric, share_explained
from mechstat.stats.ridge import Linear, Ridge

#: The probe itself, then its two controls.
R2, R2_UNTRAINED, R2_SHUFFLED = (share_explained(name) for name in ("r2", "r2_untrained", "r2_shuffled"))

#: A group's coordinates, as pairs.
GroupKey = tuple[tuple[str, Any], ...]


class ProbeKey(NamedTuple):
    statistic: str
    space: Space
    metric: Metric


class Examples(NamedTuple):
    """One chunk's features in one space of one model, and the targets of each regression on them."""

    features: Features
    targets: dict[ProbeKey, Features]


class Fit(NamedTuple):
    """Of one regression, on one half of one group."""

    linear: Linear
    #: The baseline to beat.
    mean: Float[Tensor, " target"]


class _Half(NamedTuple):
    group: GroupKey
    fold: int
    #: Picks the chunk's episodes and queries that are in both.
    rows: tuple[Tensor, slice]


class CrossFit:
    def __init__(self, study: Study) -> None:
        self._grouping = study.grouping
        self._sums: dict[tuple[ProbeKey, GroupKey], list[Ridge]] = defaultdict(lambda: [Ridge(), Ridge()])
        #: For each regression and group, the fits on its two halves. Those that can't be fitted are missing.
        self.fits: dict[tuple[ProbeKey, GroupKey], list[Fit]] = {}

    def add(self, chunk: Chunk, batches: Sequence[Examples]) -> None:
        for (group, fold, rows), (features, targets) in product(self._halves(chunk), batches):
            x = features[rows].flatten(0, 1).double()
            xx = x.T @ x
            for probe_key, values in targets.items():
                ridge, y = self._sums[probe_key, group][fold], values[rows].flatten(0, 1)
                usable = ~y.isnan().any(-1)
                if usable.all():
                    ridge.add(x, y, xx)
                else:
                    ridge.add(x[usable], y[usable])

    def fit(self) -> bool:
        """Returns whether every regression could be fitted."""
        for key, halves in self._sums.items():
            if all(half.can_fit for half in halves):
                self.fits[key] = [Fit(half.fit(), half.y_mean) for half in halves]
        return len(self.fits) == len(self._sums)

    def held_out(
        self, chunk: Chunk, batches: Sequence[Examples]
    ) -> Iterator[tuple[ProbeKey, Features, Features, Features]]:
        """For each regression: its targets, and the other half's guess and baseline, NaN where it has no fit."""
        halves = self._halves(chunk)
        for features, targets in batches:
            parts = [features[half.rows].double() for half in halves]
            for probe_key, y in targets.items():
                guess, baseline = torch.full_like(y, math.nan), torch.full_like(y, math.nan)
                for (group, fold, rows), x in zip(halves, parts, strict=True):
                    if fits := self.fits.get((probe_key, group)):
                        other = fits[1 - fold]
                        guess[rows], baseline[rows] = other.linear(x), other.mean
                yield probe_key, y, guess, baseline

    def _halves(self, chunk: Chunk) -> list[_Half]:
        labels, folds = self._grouping.labels(chunk.episodes), chunk.folds
        return [
            _Half(tuple(coordinates.items()), fold, (episodes[folds[episodes] == fold], queries))
            for coordinates, episodes, queries in self._grouping.groups(labels, len(chunk.episodes))
            for fold in (0, 1)
        ]
