"""What `queries` and `by` may be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from mechstat.core.episodes import Episodes
from mechstat.core.errors import MechstatError, choose, require
from mechstat.results.result import MEASURE_COLUMNS

Queries = int | slice | Sequence[int] | None
By = str | Sequence[str] | None

_MAX_GROUPS = 64


def query_indices(queries: Queries, count: int) -> list[int]:
    try:
        wanted = slice(None) if queries is None else queries
        indices = np.atleast_1d(np.arange(count)[wanted if isinstance(wanted, slice) else np.asarray(wanted)])
    except (IndexError, TypeError, ValueError):
        raise MechstatError(f"queries={queries!r} doesn't pick from this task's queries, 0 to {count - 1}.") from None
    require(indices.ndim == 1 and len(indices), f"queries={queries!r} picks none of this task's {count} queries.")
    require(len(set(indices)) == len(indices), f"queries={queries!r} picks a query twice.")
    return [int(index) for index in indices]


def grouping(by: By, example: Episodes) -> tuple[str, ...]:
    names = [] if by is None else list(by) if isinstance(by, list | tuple) else [by]
    chosen = tuple(dict.fromkeys(choose("grouping", name, ["query", *example.latents]) for name in names))
    for name in set(chosen) - {"query"}:
        require(name not in MEASURE_COLUMNS, f"A latent named {name!r} would clash with the table's own column.")
        require(example.latents[name].numel() == 1, f"by={name!r} needs one number per episode, and it has more.")
    return chosen


def levels(name: str, latent: Tensor) -> list[Any]:
    found = latent.unique()
    require(
        len(found) <= _MAX_GROUPS,
        f"by={name!r} would make {len(found)} groups, and the limit is {_MAX_GROUPS}. "
        "Pin a few values with task.sample, or add a binned latent.",
    )
    return list(found.tolist())
