"""Where things sit in a model's sequence, and ways to pick some of its positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: An index along an axis of positions or queries.
Rows = slice | list[int]
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Layout:
    n_positions: int
    #: The positions at which predictions are read, one per query.
    queries: slice
    #: Named sets of positions. "query" is the last query and "context" all that precedes it.
    groups: Mapping[str, range]
    #: A short name for what each position holds.
    labels: tuple[str, ...]

    @classmethod
    def of(cls, labels: list[str], queries: slice, **more_groups: range) -> "Layout":
        last = range(len(labels))[queries][-1]
        groups = {"context": range(last), "query": range(last, last + 1), **more_groups}
        occupied = {name: group for name, group in groups.items() if group}
        return cls(len(labels), queries, occupied, tuple(labels))

    def query_positions(self, queries: Rows = ALL_ROWS) -> list[int]:
        return picked(range(self.n_positions)[self.queries], queries)


def picked(positions: Sequence[int], rows: Rows) -> list[int]:
    return list(positions[rows]) if isinstance(rows, slice) else [positions[row] for row in rows]


def as_rows(positions: Sequence[int]) -> Rows:
    """A slice where one will do, since a slice indexes a tensor without copying it."""
    listed = list(positions)
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    if step > 0 and listed == list(range(listed[0], listed[-1] + 1, step)):
        return slice(listed[0], listed[-1] + 1, step)
    return listed
