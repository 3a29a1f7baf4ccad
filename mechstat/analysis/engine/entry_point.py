"""What every analysis has around it: the shared part of its help, and a sign of life while it runs."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from mechstat.core.progress import working

Analysis = TypeVar("Analysis", bound=Callable[..., Any])

_COMMON = """
Arguments that all analyses share:
    model: From `mechstat.load`, `train` or `wrap`.
    task: Such as `mechstat.tasks.MeanShift()`. By default it is `model.task`, and later arguments go by keyword.
    n, seed: The episodes are `task.sample(n, seed)`. More of them give narrower intervals.
    episodes: Your own, in their place.
    queries: Which of an episode's queries to pool: an index, a slice or a list. By default, all that count.
    by: "query", the name of a latent, or a list of these. Each adds a column to the table.

Returns:
    A `mechstat.Result`. Print it, `.plot()` it, or read `.table`, whose `low` and `high` bound a 95% interval.
"""


def entry_point(analysis: Analysis) -> Analysis:
    """Add the shared arguments to its docstring, and hide its annotations, which fill a screen when spelt out."""

    @wraps(analysis)
    def with_progress(*args: Any, **kwargs: Any) -> Any:
        with working(analysis.__name__):
            return analysis(*args, **kwargs)

    signature = inspect.signature(analysis)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    with_progress.__signature__ = inspect.Signature(bare)  # type: ignore[attr-defined]
    with_progress.__doc__ = f"{inspect.getdoc(analysis)}\n{_COMMON}"
    return cast(Analysis, with_progress)
