"""Collects each episode's sums as the chunks go by, and turns them into a table with intervals."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.records import tidy
from mechstat.analysis.engine.study import Chunk, Study
from mechstat.core.errors import require
from mechstat.core.outputs import PerQuery, Prediction
from mechstat.stats import intervals, ranks
from mechstat.stats.intervals import Estimator

Coordinates = Mapping[str, Any]

# Ranks need every point at once. Past this many per row of the table, Spearman uses the first episodes.
_MAX_RANKED = 2**20


class _Key(NamedTuple):
    coordinates: tuple[tuple[str, Any], ...]
    metric: str


class Tally:
    def __init__(self, study: Study) -> None:
        self.study = study
        self._estimators: dict[_Key, Estimator] = {}
        self._terms: dict[_Key, Float[Tensor, "episode query_group term"]] = {}
        self._points: dict[_Key, Float[Tensor, "2 episode query out"]] = {}

    def add(
        self,
        chunk: Chunk,
        at: Coordinates,
        metric: str,
        estimator: Estimator,
        terms: Float[Tensor, "episode query term"],
    ) -> None:
        terms = terms if self.study.by_query else terms.sum(1, keepdim=True)
        key = _Key(tuple(at.items()), metric)
        if key not in self._terms:
            clash = set(at) & set(self.study.by)
            require(not clash, f"by={clash} would clash with a column of {self.study.analysis}'s own.")
            # One allocation up front: many small ones among the activations would fragment the heap.
            self._terms[key] = torch.zeros(self.study.n, *terms.shape[1:], dtype=torch.float64)
            self._estimators[key] = estimator
        self._terms[key][chunk.rows] = terms

    def ratio(
        self,
        chunk: Chunk,
        at: Coordinates,
        metric: str,
        top: PerQuery,
        bottom: PerQuery,
        estimator: Estimator = intervals.ratio,
    ) -> None:
        """The total of `top` over that of `bottom`, leaving out queries where either is NaN."""
        terms = torch.stack([top, bottom], -1)
        self.add(chunk, at, metric, estimator, terms.masked_fill(terms.isnan().any(-1, keepdim=True), 0))

    def mean(self, chunk: Chunk, at: Coordinates, metric: str, values: PerQuery) -> None:
        estimator = intervals.proportion if metric == "accuracy" else intervals.ratio
        self.ratio(chunk, at, metric, values, torch.ones_like(values), estimator)

    def rms(self, chunk: Chunk, at: Coordinates, metric: str, values: Prediction) -> None:
        squares = values.square().mean(-1)
        self.ratio(chunk, at, metric, squares, torch.ones_like(squares), intervals.root_ratio)

    def projection(self, chunk: Chunk, at: Coordinates, metric: str, a: Prediction, onto: Prediction) -> None:
        """The slope of `a` on `onto`, through the origin."""
        self.ratio(chunk, at, metric, (a * onto).sum(-1), onto.square().sum(-1))

    def count(self, chunk: Chunk, at: Coordinates, metric: str, flags: Tensor) -> None:
        """The number of flagged queries. It gets rows only if there are some."""
        if flags.any():
            self.add(chunk, at, metric, intervals.total, flags.double()[..., None])

    def correlations(self, chunk: Chunk, at: Coordinates, a: Prediction, b: Prediction) -> None:
        answered = ~(a.isnan() | b.isnan()).any(-1)
        a, b = self.study.output.paired(a, b)
        self.add(chunk, at, "pearson", intervals.pearson, intervals.moments(a, b))
        key = _Key(tuple(at.items()), "spearman")
        if key not in self._points:
            n_ranked = min(self.study.n, max(256, _MAX_RANKED // a[0].numel()))
            self._points[key] = torch.full((2, n_ranked, *a.shape[1:]), math.nan, dtype=torch.float32)
            self._estimators[key] = ranks.spearman
            note = f"Spearman's correlation uses the first {n_ranked:,} episodes."
            if n_ranked < self.study.n and note not in self.study.notes:
                self.study.notes.append(note)
        kept = self._points[key][:, chunk.rows]
        kept.copy_(torch.stack([a, b])[:, : kept.shape[1]])
        self.count(chunk, at, "left_out_of_correlation", answered & a.isnan().any(-1))

    def table(self) -> pd.DataFrame:
        groups, query_groups = self.study.groups(), self.study.query_groups()
        batches = defaultdict(list)
        for key, estimator in self._estimators.items():
            batches[estimator].append(key)
        estimates = {}
        for index, group in enumerate(groups):
            for estimator, keys in batches.items():
                terms = torch.cat([self._group_terms(key, group.episodes) for key in keys], 1)
                for key, part in zip(keys, estimator(terms).split(len(query_groups)), strict=True):
                    estimates[key, index] = part.tolist()
        places = {at: place for place, at in enumerate(dict.fromkeys(k.coordinates for k in self._estimators))}
        return tidy(
            [
                {**dict(key.coordinates), **group.coordinates, **query, "metric": key.metric}
                | dict(zip(("value", "low", "high"), estimate, strict=True))
                for key in sorted(self._estimators, key=lambda key: places[key.coordinates])
                for index, group in enumerate(groups)
                for (query, _), estimate in zip(query_groups, estimates[key, index], strict=True)
            ]
        )

    def _group_terms(self, key: _Key, episodes: Tensor) -> intervals.Terms:
        if key in self._terms:
            return self._terms[key][episodes]
        a, b = self._points[key][:, episodes[episodes < self._points[key].shape[1]]]
        if not len(a):
            a = b = a.new_full((1, *a.shape[1:]), math.nan)
        parts = [(a[:, queries].flatten(1), b[:, queries].flatten(1)) for _, queries in self.study.query_groups()]
        return torch.stack([ranks.spearman_terms(*part) for part in parts], 1)
