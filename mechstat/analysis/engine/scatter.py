"""A bounded sample of points for a scatter, spread over episodes and queries."""

from collections import defaultdict

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.study import Study
from mechstat.core.outputs import Prediction
from mechstat.core.randomness import rng_for

MAX_POINTS = 2000


def thinned(study: Study, chunk: Chunk, points: Float[Tensor, "point column"], most: int = MAX_POINTS) -> np.ndarray:
    """This chunk's share of the sample."""
    share = chunk.span.stop * most // study.sample.n - chunk.span.start * most // study.sample.n
    chosen = rng_for(study.sample.seed, "scatter", chunk.span.start).permutation(len(points))[:share]
    return points.numpy()[chosen]


class Scatter:
    def __init__(self, study: Study) -> None:
        self.study = study
        self._points: dict[str, list[np.ndarray]] = defaultdict(list)

    def add(self, name: str, chunk: Chunk, x: Prediction, y: Prediction) -> None:
        self._points[name].append(thinned(self.study, chunk, torch.stack([x.flatten(), y.flatten()], 1)))

    def tables(self) -> dict[str, pd.DataFrame]:
        """`x`, `y` and the least-squares line at `x`, for each name that has points that vary."""
        tables = {}
        for name, parts in self._points.items():
            table = pd.DataFrame(np.concatenate(parts), columns=["x", "y"]).dropna().reset_index(drop=True)
            if table["x"].nunique() > 1:
                slope = table["x"].cov(table["y"]) / table["x"].var()
                fitted = table["y"].mean() + slope * (table["x"] - table["x"].mean())
                tables[f"scatter_{name}"] = table.assign(fitted=fitted)
        return tables
