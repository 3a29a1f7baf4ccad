"""Where things sit in a model's sequence, and ways to pick some of its positions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from mechstat.core.forms import Form, Labelled, Pairs, Tokens

#: An index along an axis of positions or queries.
Rows = slice | list[int]
ALL_ROWS = slice(None)


@dataclass(frozen=True)
class Layout:
    n_positions: int
    #: The positions at which predictions are read, one per query.
    queries: Rows
    #: Named sets of positions. "query" is the last query and "context" all that precedes it.
    groups: Mapping[str, Sequence[int]]
    #: A short name for what each position holds.
    labels: tuple[str, ...]
    #: The example (a token, a point with its label, or the query) that each position tells of, or -1. None if unknown.
    examples: tuple[int, ...] | None
    #: The only queries that the model answers, if it doesn't answer all.
    answered: tuple[int, ...] | None = None
    #: Whether some positions are blank in some episodes, as where numbers in a text take more or fewer tokens.
    ragged: bool = False
    #: Finds the way out of a ragged layout, which may take a while.
    remedy: Callable[[], str] = field(default=str, compare=False, repr=False)

    @classmethod
    def of(
        cls, labels: list[str], queries: Rows, examples: Iterable[int] | None, **more_groups: Sequence[int]
    ) -> "Layout":
        last = picked(range(len(labels)), queries)[-1]
        groups = {"context": range(last), "query": range(last, last + 1), **more_groups}
        occupied = {name: group for name, group in groups.items() if group}
        return cls(len(labels), queries, occupied, tuple(labels), None if examples is None else tuple(examples))

    def query_positions(self, queries: Rows = ALL_ROWS) -> list[int]:
        return picked(picked(range(self.n_positions), self.queries), queries)

    def answer_positions(self) -> list[int]:
        return self.query_positions(ALL_ROWS if self.answered is None else list(self.answered))


def standard_layout(form: Form, interleaved: bool = False) -> Layout:
    """A position for each example or, if `interleaved`, one for its point and one for its label or response.

    Where a point shares a position with its response, only the last, whose response is withheld, can be a query.
    """
    n_examples = next(iter(form.shapes().values()))[0]
    names = ("x", "y") if interleaved else ("t",) if isinstance(form, Tokens) else ("x",)
    labels = [f"{name}{index}" for index in range(n_examples) for name in names]
    groups = {"x": range(0, len(labels), 2), "y": range(1, len(labels), 2)} if interleaved else {}
    queries = slice(0, None, 2) if interleaved else ALL_ROWS
    if isinstance(form, Labelled):
        labels, queries = [*labels, "query"], slice(-1, None)
    answered = None
    if isinstance(form, Pairs) and not interleaved:
        labels, answered = [*labels[:-1], "query"], (n_examples - 1,)
    examples = (position // len(names) for position in range(len(labels)))
    return replace(Layout.of(labels, queries, examples, **groups), answered=answered)


def hides_later_positions(form: Form, layout: Layout, queries: Sequence[int]) -> bool:
    """Whether one of these queries is followed by something that it must not see."""
    return bool(form.unseen(0)) and min(layout.query_positions(list(queries))) < layout.n_positions - 1


def picked(positions: Sequence[int], rows: Rows) -> list[int]:
    return list(positions[rows]) if isinstance(rows, slice) else [positions[row] for row in rows]


def as_rows(positions: Sequence[int]) -> Rows:
    """A slice where one will do, since a slice indexes a tensor without copying it."""
    listed = list(positions)
    step = listed[1] - listed[0] if len(listed) > 1 else 1
    if step > 0 and listed == list(range(listed[0], listed[-1] + 1, step)):
        return slice(listed[0], listed[-1] + 1, step)
    return listed
