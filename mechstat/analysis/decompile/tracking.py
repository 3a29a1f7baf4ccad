"""Which of the task's statistics each variable of a program tracks. They name a variable, and never feed one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.study import Study
from mechstat.core.descriptions import description_of
from mechstat.core.episodes import concatenate
from mechstat.programs.program import Program

AtQueries = Float[Tensor, "episode query width"]

_QUERIES, _FEWEST_EPISODES = 2048, 128
_LEAST_R_SQUARED = 0.5
# A statistic wider than this could hold a variable without being what the variable is about.
_WIDEST = 32
_RIDGE = 1e-6


class Tracked(NamedTuple):
    name: str
    r_squared: float
    #: It follows the variable's name.
    sentence: str


class Tracker:
    def __init__(self, study: Study) -> None:
        self._study = study
        n = max(_FEWEST_EPISODES, _QUERIES // len(study.grouping.queries))
        self._episodes = concatenate([chunk.episodes for chunk in study.sample.for_fitting(n, "naming")])
        self._statistics = list(self._of_the_task())

    def tracked(self, program: Program) -> Mapping[str, Tracked]:
        """By name, for each variable that some statistic predicts well at the queries."""
        found = {}
        for variable, values in program.variables(self._episodes).items():
            at_queries = values[:, self._study.query_positions]
            fits = [(r_squared(known, at_queries), name, words) for name, words, known in self._statistics]
            best, name, words = max(fits, default=(0.0, "", ""))
            if best >= _LEAST_R_SQUARED:
                where = " at the query" if at_queries.shape[1] == 1 else ""
                found[variable] = Tracked(name, best, f"tracks {words}{where}, R² {min(best, 0.99):.2f}")
        return found

    def _of_the_task(self) -> Iterator[tuple[str, str, AtQueries]]:
        study, n_queries = self._study, len(self._study.grouping.queries)
        for name, statistic in study.task.statistics().items():
            values = torch.as_tensor(statistic(self._episodes)).double()
            values = study.at_queries(values) if values.ndim == 3 else values.reshape(len(values), 1, -1)
            if values.shape[-1] > _WIDEST:
                continue
            values = values.expand(-1, n_queries, -1)
            meaning = description_of(statistic).partition(". ")[0].rstrip(".")
            words = f"{name} ({meaning[0].lower()}{meaning[1:]})" if meaning else name
            yield name, words, values
            totals = values.sum(-1, keepdim=True)
            if values.shape[-1] > 1 and (values >= 0).all() and totals.std() > _RIDGE:
                # A softmax gathers shares, and not counts.
                yield name, f"the shares of {words}", values / totals.clamp_min(_RIDGE)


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
