"""Collects each episode's sums as the chunks go by, and turns them into a table with intervals."""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Shaped
from torch import Tensor

from mechstat.analysis.engine.grouping import EpisodeGroup, Group
from mechstat.analysis.engine.records import coordinate_table, tidy
from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.study import Predictions, Study
from mechstat.core.errors import require
from mechstat.core.memory import require_memory
from mechstat.stats import intervals, ranks
from mechstat.stats.metrics import LEFT_OUT_OF_CORRELATION, PEARSON, SPEARMAN, Metric

#: What a cell is about, such as {"layer": 0, "head": 2}.
Coordinates = Mapping[str, Any]
#: Some of a tally's cells, by their places in its list.
Cells = slice | list[int]
PerCell = Float[Tensor, "cell episode query"]

ALL_CELLS = slice(None)
# Ranks need every point at once. Past this many per cell, Spearman uses the first episodes.
_MAX_RANKED = 2**20
# The most numbers that are copied out of a store at once.
_ESTIMATED_AT_ONCE = 2**20


@dataclass
class _Sums:
    """One metric's terms. They are allocated once: many small pieces among the activations fragment the heap."""

    values: Float[Tensor, "cell episode query_group term"]
    #: Only these cells get rows.
    filled: Bool[Tensor, " cell"]

    dtype: ClassVar[torch.dtype] = torch.float64

    def terms(self, cells: Tensor, episodes: Tensor) -> intervals.Terms:
        return self.values[cells][:, episodes].transpose(0, 1).flatten(1, 2)


class _Values(_Sums):
    """A mean at single queries, in a quarter of the memory. Its count is 1, or 0 where the value is NaN."""

    dtype = torch.float32

    def terms(self, cells: Tensor, episodes: Tensor) -> intervals.Terms:
        values = super().terms(cells, episodes)[..., 0].double()
        return _ratio_terms(values, torch.ones_like(values))


@dataclass
class _Points(_Sums):
    """The points to be ranked, as `[cell, episode, query, out, 2]`."""

    query_groups: list[slice]

    def terms(self, cells: Tensor, episodes: Tensor) -> intervals.Terms:
        points = self.values[cells][:, episodes[episodes < self.values.shape[1]]]
        if not points.shape[1]:
            points = torch.full_like(self.values[cells, :1], math.nan)
        pairs = (cell[:, queries].flatten(1, 2).unbind(-1) for cell in points for queries in self.query_groups)
        return torch.stack([ranks.spearman_terms(a, b) for a, b in pairs], 1)


class Tally:
    """Every method takes the values of all the cells, or of those in `cells`, as one tensor.

    Several threads may each add a chunk's means and ratios at once.
    """

    def __init__(self, study: Study, cells: Sequence[Coordinates]) -> None:
        clash = {name for cell in cells for name in cell} & set(study.grouping.by)
        require(not clash, f"by={clash} would clash with a column of {study.analysis}'s own.")
        self._study, self._grouping, self._n = study, study.grouping, study.sample.n
        self._cells = cells
        # In the order of their rows. A count has no store until there is something to count.
        self._stores: dict[Metric, _Sums | None] = {}
        self._allocating = threading.Lock()
        self._labels = {name: like.new_zeros(self._n) for name, like in self._grouping.labels(study.example).items()}

    def add(
        self, chunk: Chunk, metric: Metric, terms: Float[Tensor, "cell episode query term"], cells: Cells = ALL_CELLS
    ) -> None:
        self._keep(_Sums, chunk, metric, terms if self._grouping.by_query else terms.sum(2, keepdim=True), cells)

    def ratio(self, chunk: Chunk, metric: Metric, top: PerCell, bottom: Tensor, cells: Cells = ALL_CELLS) -> None:
        """The total of `top` over that of `bottom`, leaving out queries where either is NaN."""
        self.add(chunk, metric, _ratio_terms(top, bottom.expand_as(top)), cells)

    def against(
        self,
        chunk: Chunk,
        metric: Metric,
        missed: PerCell,
        baseline: Tensor,
        negligible: float,
        cells: Cells = ALL_CELLS,
    ) -> None:
        """For a `share_of_baseline`, whose baseline must exceed `negligible` on average."""
        terms = _ratio_terms(missed, baseline.expand_as(missed))
        self.add(chunk, metric, torch.cat([terms, (negligible * ~missed.isnan())[..., None]], -1), cells)

    def mean(self, chunk: Chunk, metric: Metric, values: PerCell, cells: Cells = ALL_CELLS) -> None:
        if self._grouping.by_query:
            self._keep(_Values, chunk, metric, values[..., None], cells)
        else:
            self.ratio(chunk, metric, values, values.new_ones(()), cells)

    def mean_square(self, chunk: Chunk, metric: Metric, values: Predictions, cells: Cells = ALL_CELLS) -> None:
        self.mean(chunk, metric, values.square().mean(-1), cells)

    def slope(self, chunk: Chunk, metric: Metric, a: Predictions, on: Tensor, cells: Cells = ALL_CELLS) -> None:
        """Of the least-squares line through the origin."""
        self.ratio(chunk, metric, (a * on).sum(-1), on.square().sum(-1), cells)

    def count(self, chunk: Chunk, metric: Metric, flags: Bool[Tensor, "cell episode query"]) -> None:
        """The number of flagged queries. A cell gets rows only if it has some."""
        self._stores.setdefault(metric, None)
        if flagged := flags.flatten(1).any(1).nonzero()[:, 0].tolist():
            self.add(chunk, metric, flags[flagged].double()[..., None], flagged)

    def correlations(self, chunk: Chunk, a: Tensor, b: Tensor, on_probabilities: Cells | None = None) -> None:
        """Of two predictions. One may lack the axis of cells."""
        a, b = torch.broadcast_tensors(a, b)
        if on_probabilities:
            a, b = a.clone(), b.clone()
            for logits in (a, b):
                logits[on_probabilities] = self._study.output.expectation(logits[on_probabilities])[..., -a.shape[-1] :]
        answered = ~(a.isnan() | b.isnan()).any(-1)
        a, b = self._study.output.paired(a, b)
        self.add(chunk, PEARSON, intervals.moments(a, b))
        ranked = self._points_like(a).values[:, chunk.span]
        ranked.copy_(torch.stack([a, b], -1)[:, : ranked.shape[1]])
        self.count(chunk, LEFT_OUT_OF_CORRELATION, answered & a.isnan().any(-1))

    def groups(self) -> list[Group]:
        """Of the whole sample, once all of it has been added."""
        return self._grouping.groups(self._labels, self._n)

    def table(self) -> pd.DataFrame:
        """A row for each cell, metric and group, in that order."""
        episode_groups = self._grouping.episode_groups(self._labels, self._n)
        groups = coordinate_table([group.coordinates for group in self.groups()])
        cells: list[int] = []
        names: list[str] = []
        estimates: list[Tensor] = []
        doubts: list[np.ndarray] = []
        for metric, store in self._stores.items():
            if store is not None:
                self._study.metrics.append(metric)
                filled = store.filled.nonzero()[:, 0]
                cells += filled.tolist()
                names += [metric.name] * len(filled)
                for some_estimates, their_doubts in _estimates(metric, store, filled, episode_groups):
                    estimates.append(some_estimates)
                    doubts.append(their_doubts)
        order = np.argsort(cells, kind="stable")
        measures = torch.cat(estimates)[order].flatten(0, 1).numpy()
        series_of_row, group_of_row = np.repeat(order, len(groups)), np.tile(np.arange(len(groups)), len(order))
        parts = [
            coordinate_table(self._cells).take(np.array(cells)[series_of_row]),
            groups.take(group_of_row),
            pd.DataFrame({"metric": np.array(names)[series_of_row]}),
            pd.DataFrame(measures, columns=["value", "low", "high"]),
        ]
        table = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
        self._study.doubt(table, np.concatenate(doubts)[order].ravel())
        return table

    def pooled_table(self) -> pd.DataFrame:
        """The table that there would be with no `by`, for wording a verdict. It lacks Spearman's."""
        rows = []
        for metric, store in self._stores.items():
            if store is not None and metric is not SPEARMAN:
                cells = store.filled.nonzero()[:, 0]
                terms = store.terms(cells, torch.arange(self._n)).unflatten(1, (len(cells), -1)).sum(2)
                for cell, (value, low, high) in zip(cells.tolist(), metric.estimate(terms).tolist(), strict=True):
                    rows.append({**self._cells[cell], "metric": metric.name, "value": value, "low": low, "high": high})
        return tidy(rows)

    def _keep(self, kind: type[_Sums], chunk: Chunk, metric: Metric, terms: Tensor, cells: Cells) -> None:
        with self._allocating:
            store = self._stores[metric] = self._stores.get(metric) or self._allocated(kind, metric, terms)
        store.values[cells, chunk.span] = terms.to(kind.dtype)
        store.filled[cells] = True
        for name, labels in self._grouping.labels(chunk.episodes).items():
            self._labels[name][chunk.span] = labels

    def _allocated(self, kind: type[_Sums], metric: Metric, terms: Tensor) -> _Sums:
        shape = (len(self._cells), self._n, *terms.shape[2:])
        require_memory(
            math.prod(shape) * kind.dtype.itemsize, f"Keeping {metric.name}", "Lower n, or choose fewer queries."
        )
        return kind(torch.zeros(shape, dtype=kind.dtype), torch.zeros(len(self._cells), dtype=torch.bool))

    def _points_like(self, predictions: Predictions) -> _Sums:
        if store := self._stores.get(SPEARMAN):
            return store
        n_ranked = min(self._n, max(256, _MAX_RANKED // predictions[0, 0].numel()))
        if n_ranked < self._n:
            self._study.note(f"Spearman's correlation uses the first {n_ranked:,} episodes.")
        values = torch.full((len(self._cells), n_ranked, *predictions.shape[2:], 2), math.nan, dtype=torch.float32)
        query_groups = [group.queries for group in self._grouping.query_groups()]
        store = self._stores[SPEARMAN] = _Points(values, torch.ones(len(self._cells), dtype=torch.bool), query_groups)
        return store


def _ratio_terms(top: Tensor, bottom: Tensor) -> Tensor:
    terms = torch.stack([top, bottom], -1)
    return terms.masked_fill_((top.isnan() | bottom.isnan())[..., None], 0)


def _estimates(
    metric: Metric, store: _Sums, cells: Tensor, groups: Sequence[EpisodeGroup]
) -> Iterator[tuple[Float[Tensor, "cell group 3"], Shaped[np.ndarray, "cell group"]]]:
    """A few cells' estimates at a time, with any doubt about each."""
    for some in cells.split(max(1, _ESTIMATED_AT_ONCE // store.values[0].numel())):
        estimates, doubts = [], []
        for group in groups:
            terms = store.terms(some, group.episodes)
            estimates.append(metric.estimate(terms).view(len(some), -1, 3))
            doubts.append(np.array(metric.doubts(terms), dtype=object).reshape(len(some), -1))
        yield torch.cat(estimates, 1), np.concatenate(doubts, 1)
