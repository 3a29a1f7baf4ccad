"""Looking up the functions that a task offers by name, or taking the user's own in their place."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.records import name_of
from mechstat.core.episodes import Episodes, as_numbers
from mechstat.core.errors import MechstatError, Unavailable, choose, require
from mechstat.core.task import Mixture, Statistic, Task


def offered(task: Task, method: str, wanted: Any) -> tuple[str, Any]:
    """The name and the function, from one of the task's dicts such as "statistics". None picks the first."""
    if callable(wanted) or isinstance(wanted, Episodes):
        return name_of(wanted), wanted
    functions: Mapping[str, Any] = getattr(task, method)()
    owner = type(task).__name__
    if not functions:
        raise Unavailable(f"{owner} has no {method}. Give it a method {method}(self) that returns a dict of them.")
    name = next(iter(functions)) if wanted is None else choose(f"name in {owner}.{method}()", wanted, functions)
    return name, functions[name]


def per_query(name: str, statistic: Statistic, episodes: Episodes) -> Float[Tensor, "episode query feature"]:
    """A statistic's values, with NaN for any that isn't finite."""
    values = as_numbers(f"The statistic {name}", statistic(episodes.copy()))
    values = values.where(values.isfinite(), math.nan)
    n, n_queries = episodes.targets.shape
    if values.ndim == 3 and values.shape[:2] == (n, n_queries):
        return values
    could_be_queries = values.ndim == 2 and values.shape[1] == n_queries > 1
    if values.ndim in (1, 2) and len(values) == n and not could_be_queries:
        return values.reshape(n, 1, -1).expand(n, n_queries, -1)
    raise MechstatError(
        f"The statistic {name} has shape {list(values.shape)} for {n} episodes of {n_queries} queries. "
        "Return [episode, query, feature], or [episode, feature] with features that can't be taken for queries."
    )


def checked_mixture(task: Task, episodes: Episodes) -> Mixture:
    names, *parts = task.mixture(episodes.copy())
    prior, predictions, log_evidence = (torch.as_tensor(part, dtype=torch.float64) for part in parts)
    shape = (*episodes.targets.shape, len(names))
    require(
        prior.shape == shape[2:] and predictions.shape == (*shape, task.output.width) and log_evidence.shape == shape,
        f"{type(task).__name__}.mixture must give a prior [hypothesis], predictions [episode, query, hypothesis, "
        "out] and log_evidence [episode, query, hypothesis].",
    )
    return Mixture(tuple(names), prior, predictions, log_evidence)
