"""Where a probe's statistic is a distribution over three outcomes, its readings drawn in their triangle."""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch

from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.scatter import thinned
from mechstat.analysis.engine.spaces import Features, Space
from mechstat.analysis.engine.study import Study
from mechstat.results.chart import Chart

_CORNERS = ("p0", "p1", "p2")
_POINTS = 4000


class Simplex:
    def __init__(self, study: Study, statistic: str) -> None:
        self._study, self._statistic = study, statistic
        self._points: dict[Space, list[np.ndarray]] = defaultdict(list)

    def add(self, chunk: Chunk, statistic: str, space: Space, guess: Features, truth: Features) -> None:
        if statistic == self._statistic and _is_three_way_distribution(truth):
            points = torch.cat([guess, truth], -1).flatten(0, 1)
            self._points[space].append(thinned(self._study, chunk, points, _POINTS))

    def figure(self, table: pd.DataFrame) -> tuple[dict[str, Chart], dict[str, pd.DataFrame]]:
        """The view and its data, at the space where the probe does best. Both are empty if there is none."""
        scores = np.array([self._score(table, space) for space in self._points])
        if np.isnan(scores).all():
            return {}, {}
        best = list(self._points)[np.nanargmax(scores)]
        where = str(best.site) if best.head is None else f"head {best.head} of {best.site}"
        columns = [*_CORNERS, *(f"true_{corner}" for corner in _CORNERS)]
        chart = Chart(
            kind="simplex",
            title=f"The simplex of {self._statistic}, decoded",
            caption=f"Placed by the probe's held-out reading of {where}, and coloured by the true value.",
            source="simplex",
            axes=_CORNERS,
            axis_titles=("0", "1", "2"),
        )
        points = pd.DataFrame(np.concatenate(self._points[best]), columns=columns).dropna()
        return {"simplex": chart}, {"simplex": points}

    def _score(self, table: pd.DataFrame, space: Space) -> float:
        wanted = {"metric": "r2", "statistic": self._statistic, **space.coordinates}
        for column in table.columns.intersection(list(wanted)):
            table = table[table[column] == wanted[column]]
        return float(table["value"].mean())


def _is_three_way_distribution(y: Features) -> bool:
    return y.shape[-1] == 3 and bool((y >= 0).all() and ((y.sum(-1) - 1).abs() < 1e-5).all())
