"""What `help` shows of an analysis."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

Analysis = TypeVar("Analysis", bound=Callable[..., Any])

_COMMON = """
Arguments that all analyses share:
    model: From `mechstat.load`, `train` or `wrap`.
    task: Such as `model.task`, or `mechstat.tasks.MeanShift()`.
    n, seed: The episodes are `task.sample(n, seed)`. More of them give narrower intervals.
    episodes: Your own, in their place.
    queries: Which of an episode's queries to pool: an index, a slice or a list. By default, all that count.
    by: "query", the name of a latent, or a list of these. Each adds a column to the table.

Returns:
    A `mechstat.Result`. Print it, `.plot()` it, or read `.table`, whose `low` and `high` bound a 95% interval.
"""


def documented(analysis: Analysis) -> Analysis:
    """Add the shared arguments to its docstring, and hide its annotations, which fill a screen when spelt out."""
    signature = inspect.signature(analysis)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    analysis.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    analysis.__doc__ = f"{inspect.getdoc(analysis)}\n{_COMMON}"
    return analysis
