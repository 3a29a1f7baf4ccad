"""What is seen of a program's variables: their usual range, and which of the task's statistics they track.

A statistic may name a variable, and never feeds one.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.study import Study
from mechstat.core.descriptions import description_of
from mechstat.core.episodes import concatenate
from mechstat.programs.program import Program, listing_of
from mechstat.programs.running import chunk_size
from mechstat.programs.signature import Signature

AtQueries = Float[Tensor, "episode query width"]

_QUERIES, _FEWEST_EPISODES, _MOST_QUERIES_OF_AN_EPISODE = 2048, 128, 32
# The R² from which a variable is said to track a statistic.
_LEAST = 0.5
# A statistic wider than this could hold a variable without being what the variable is about.
_WIDEST = 32
_RIDGE = 1e-6


class Tracked(NamedTuple):
    name: str
    r_squared: float
    #: It follows the variable's name.
    sentence: str


class Seen(NamedTuple):
    tracked: Tracked | None
    #: The 10th and 90th percentiles, at the queries and at all positions.
    usual_at_queries: tuple[float, float]
    usual: tuple[float, float]


class Tracker:
    def __init__(self, study: Study, signature: Signature, with_statistics: bool) -> None:
        self._study, n_queries = study, len(study.grouping.queries)
        self._watched = slice(None, None, math.ceil(n_queries / _MOST_QUERIES_OF_AN_EPISODE))
        n = max(_FEWEST_EPISODES, _QUERIES // n_queries)
        self._episodes = concatenate([chunk.episodes for chunk in study.sample.for_fitting(n, "naming")])
        self._statistics = list(self._of_the_task()) if with_statistics else []
        #: By the inputs' names, for those that track a statistic just as they are.
        self.of_inputs = self._of_inputs(signature)

    def seen(self, program: Program) -> dict[str, Seen]:
        """By the variables' names."""
        positions, n = self._study.query_positions[self._watched], len(self._episodes)
        size = chunk_size(listing_of(program), self._episodes)
        at_queries, everywhere = defaultdict(list), defaultdict(list)
        for start in range(0, n, size):
            for name, values in program.variables(self._episodes[start : start + size]).items():
                at_queries[name].append(values[:, positions])
                everywhere[name].append(values[..., 0])
        joined = {name: torch.cat(parts) for name, parts in at_queries.items()}
        return {
            name: Seen(self._tracked(values), _usual(values[..., 0]), _usual(torch.cat(everywhere[name])))
            for name, values in joined.items()
        }

    def _of_inputs(self, signature: Signature) -> dict[str, Tracked]:
        positions = self._study.query_positions[self._watched]
        placed = signature.placed(self._episodes.inputs, torch.float64)
        data = {name: values[:, positions] for name, values in placed.items() if len(values) > 1}
        return {name: tracked for name, values in data.items() if (tracked := self._tracked(values))}

    def _tracked(self, values: AtQueries) -> Tracked | None:
        fits = [(r_squared(known, values), name, words) for name, words, known in self._statistics]
        best, name, words = max(fits, default=(0.0, "", ""))
        where = " at the query" if values.shape[1] == 1 else ""
        return Tracked(name, best, f"tracks {words}{where}, R² {min(best, 0.99):.2f}") if best >= _LEAST else None

    def _of_the_task(self) -> Iterator[tuple[str, str, AtQueries]]:
        study, n_queries = self._study, len(self._study.grouping.queries)
        for name, statistic in study.task.statistics().items():
            values = torch.as_tensor(statistic(self._episodes)).double()
            values = study.at_queries(values) if values.ndim == 3 else values.reshape(len(values), 1, -1)
            if values.shape[-1] > _WIDEST:
                continue
            values = values.expand(-1, n_queries, -1)[:, self._watched]
            meaning = description_of(statistic).partition(". ")[0].rstrip(".")
            words = f"{name} ({meaning[0].lower()}{meaning[1:]})" if meaning else name
            yield name, words, values
            totals = values.sum(-1, keepdim=True)
            if values.shape[-1] > 1 and (values >= 0).all() and totals.std() > _RIDGE:
                # A softmax gathers shares, and not counts.
                yield name, f"the shares of {words}", values / totals.clamp_min(_RIDGE)


def _usual(values: Float[Tensor, "episode position"]) -> tuple[float, float]:
    low, high = values.nanquantile(torch.tensor([0.1, 0.9], dtype=values.dtype)).tolist()
    return low, high


def r_squared(known: AtQueries, variable: AtQueries) -> float:
    """Of a linear map, fitted on half the episodes and scored on the others. What position gives doesn't count."""
    half = len(known) // 2
    x, y = ((each - each[:half].mean(0)).nan_to_num(0, 0, 0) for each in (known, variable))
    (x_fit, x_held), (y_fit, y_held) = ((each[:half].flatten(0, 1), each[half:].flatten(0, 1)) for each in (x, y))
    squares = x_fit.T @ x_fit
    ridge = _RIDGE * (squares.diagonal().mean() + 1) * torch.eye(len(squares))
    missed = y_held - x_held @ torch.linalg.solve(squares + ridge, x_fit.T @ y_fit)
    varies = y_held.square().mean() > _RIDGE**2 * variable.square().mean()
    return float(1 - missed.square().sum() / y_held.square().sum()) if varies else 0.0
