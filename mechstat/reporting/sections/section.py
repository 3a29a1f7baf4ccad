"""What a section of the report is made of, and helpers for writing one."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from mechstat.core.task import Task
from mechstat.results.result import Result
from mechstat.subject.subject import Subject

#: By the name of the step that made each.
Results = Mapping[str, Result]

# Long sequences get fewer episodes, so that a report takes about as long on any task.
_MOST_EPISODES, _POSITIONS_IN_ALL, _FEWEST_EPISODES = 2048, 68_000, 16
# A model with more weights than this in its blocks is large, and gets episodes by the multiplications that they cost.
_MOST_WEIGHTS, _WORK_IN_A_PASS, _FEWEST_IF_LARGE = 2e7, 2.4e11, 4


class Case:
    """The model and task under study, and how many episodes to spend on them."""

    def __init__(
        self, model: Subject, task: Task, n: int | None, seed: int, queries: list[int], named: Collection[str] = ()
    ) -> None:
        self.model, self.task, self.seed, self.queries = model, task, seed, queries
        #: What the user gave as `sections`.
        self.named = named
        self.n_positions = model.layout(task.sample(1, seed)).n_positions
        self.counterfactual = next(iter(task.counterfactuals()), None)
        #: As many episodes as a quick analysis can afford.
        self.affordable = min(_MOST_EPISODES, _POSITIONS_IN_ALL // self.n_positions + 1)
        self._fewest, shape = _FEWEST_EPISODES, model.shape
        weights = shape.n_layers * shape.d_model * (4 * shape.d_model + 2 * shape.d_mlp)
        self.is_large = weights > _MOST_WEIGHTS
        if self.is_large:
            self.affordable = max(_FEWEST_EPISODES, int(_WORK_IN_A_PASS / (weights * self.n_positions)))
            self._fewest = min(_FEWEST_EPISODES, max(_FEWEST_IF_LARGE, self.affordable // 6))
        self._n = n or self.affordable
        #: Of the steps so far, which a later one may build on.
        self.results: dict[str, Result] = {}

    def call(self, analysis: Callable[..., Result], *args: Any, cost: int = 1, **kwargs: Any) -> Callable[[], Result]:
        """An analysis that costs this many times as much as a quick one gets as many times fewer episodes."""
        fewest = self._fewest if cost > 2 else _FEWEST_EPISODES
        common = {"n": max(fewest, self._n // cost), "seed": self.seed, "queries": self.queries}
        return partial(analysis, self.model, self.task, *args, **common | kwargs)


class Step(NamedTuple):
    name: str
    #: One sentence on what it does.
    method: str
    run: Callable[[], Result]
    #: Which of the result's figures to show.
    views: Callable[[Result], list[str]] = lambda result: list(result.views)[:1]
    #: Whether it takes minutes on a large model, where it then runs only if its section is asked for.
    slow: bool = False


class Section(NamedTuple):
    anchor: str
    question: str
    #: The public names of those that it runs.
    analyses: tuple[str, ...]
    steps: Callable[[Case], Iterator[Step]]
    #: The sentences that answer the question.
    answer: Callable[[Results, Task], Iterator[str]] = lambda results, task: iter(())
    #: Whether the answer's first sentence may stand on the first screen.
    leads: bool = False


def named(*views: str) -> Callable[[Result], list[str]]:
    return lambda result: list(views)


def rows_of(result: Result, metric: str, **coordinates: Any) -> pd.DataFrame:
    rows = result.table[result.table["metric"] == metric]
    for name, value in coordinates.items():
        rows = rows[rows[name] == value]
    return rows
