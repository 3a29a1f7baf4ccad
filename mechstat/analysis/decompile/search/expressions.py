"""The expressions of a draft. They hold no constants: those belong to its sums, which expressions refer to by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, eq=False, slots=True)
class Expr:
    operation: str
    arguments: tuple["Expr", ...]
    width: int
    #: What else tells it apart, such as an input's name, a sum's number or a shift's size.
    details: tuple[Any, ...] = ()
    #: Two expressions with one key are the same.
    key: str = field(init=False)

    def __post_init__(self) -> None:
        parts = [*map(str, self.details), *(argument.key for argument in self.arguments)]
        object.__setattr__(self, "key", f"{self.operation}({','.join(parts)})")

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __repr__(self) -> str:
        return self.key

    @property
    def is_variable(self) -> bool:
        """Whether it has a value at each position, unlike a score and its parts."""
        return self.operation not in ("score", "pair", "relation")


def fixed(values: Sequence[int]) -> Expr:
    """A vector of zeros and ones, which cost nothing."""
    return Expr("fixed", (), len(values), tuple(values))


def ones(width: int) -> Expr:
    return fixed([1] * width)


def axis(index: int, width: int) -> Expr:
    return fixed([int(each == index) for each in range(width)])


ONE = ones(1)


def given(text: str, width: int = 1) -> Expr:
    """An input, or a function of the position alone, by its text in a program."""
    return Expr("given", (), width, (text,))


def at(position: int) -> Expr:
    return Expr("at", (), 1, (position,))


#: A source that is position 0, as a term of a score and as an input.
FIRST = (at(0), given("at(0)"))


def relation(name: str, *indices: int) -> Expr:
    return Expr("relation", (), 1, (name, *indices))


def score_of(depth: int, team: int) -> Expr:
    """A sum of pairs. A team's depth is the count of earlier layers that have teams."""
    return Expr("score", (), 1, (depth, team))


def depth_of(score: Expr) -> int:
    return int(score.details[0])


def pair(dest: Expr = ONE, source: Expr = ONE, related: Expr = ONE) -> Expr:
    """A term of a score: dot(dest, source) times the relation."""
    return Expr("pair", (dest, source, related), 1)


def gathered(score: Expr, value: Expr) -> Expr:
    return Expr("gathered", (score, value), value.width)


def proposed_sum(*terms: tuple[float, Expr], digits: int = 3) -> Expr:
    """A sum that carries its own first constants. It becomes one of the draft's sums when it is adopted."""
    constants, arguments = zip(*terms, strict=True)
    return Expr("proposed", arguments, arguments[0].width, tuple(float(f"{each:.{digits}g}") for each in constants))


def product(a: Expr, b: Expr) -> Expr:
    for factor, other in ((a, b), (b, a)):
        if factor.width <= other.width and factor == ones(factor.width):
            return other
    return Expr("product", _in_order(a, b), max(a.width, b.width))


def dot(a: Expr, b: Expr) -> Expr:
    return product(a, b) if a.width == 1 else Expr("dot", _in_order(a, b), 1)


def shift(vector: Expr, steps: int) -> Expr:
    if vector.operation == "shift":
        vector, steps = vector.arguments[0], steps + vector.details[0]
    steps = (steps + vector.width // 2) % vector.width - vector.width // 2
    return Expr("shift", (vector,), vector.width, (steps,)) if steps else vector


def coordinate(vector: Expr, index: int) -> Expr:
    return Expr("coordinate", (vector,), 1, (index,))


def applied(function: str, *arguments: Expr) -> Expr:
    return Expr(function, arguments, arguments[0].width)


def with_arguments(expr: Expr, arguments: Sequence[Expr]) -> Expr:
    if tuple(arguments) == expr.arguments:
        return expr
    if expr.operation == "product":
        return product(*arguments)
    if expr.operation == "dot":
        return dot(*arguments)
    if expr.operation == "shift":
        return shift(arguments[0], *expr.details)
    return Expr(expr.operation, tuple(arguments), expr.width, expr.details)


def _in_order(*factors: Expr) -> tuple[Expr, ...]:
    return tuple(sorted(factors, key=lambda factor: (factor.width, factor.key)))
