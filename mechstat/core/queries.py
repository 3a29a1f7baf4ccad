"""Choosing some of an episode's queries."""

from collections.abc import Sequence

import numpy as np

from mechstat.core.errors import MechstatError, require

#: None means all of them, unless something else sets a default.
Queries = int | slice | Sequence[int] | None


def query_indices(queries: Queries, count: int, what: str = "queries") -> list[int]:
    """Of an episode with `count` queries. `what` names the choice in an error."""
    try:
        wanted = slice(None) if queries is None else queries
        indices = np.atleast_1d(np.arange(count)[wanted if isinstance(wanted, slice) else np.asarray(wanted)])
    except (IndexError, TypeError, ValueError):
        raise MechstatError(f"{what}={queries!r} doesn't pick from this task's queries, 0 to {count - 1}.") from None
    require(indices.ndim == 1 and len(indices), f"{what}={queries!r} picks none of this task's {count} queries.")
    require(len(set(indices)) == len(indices), f"{what}={queries!r} picks a query twice.")
    return [int(index) for index in indices]
