"""A program in the making: weighted sums of expressions, which may refer to one another."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from graphlib import CycleError
from typing import NamedTuple, Self

from mechstat.analysis.decompile.search.expressions import Expr, depth_of

Terms = Mapping[Expr, float]

#: What each part adds to a draft's size, where a term with its constant adds 1. A reader must take in these too.
_SIZES = {"sum": 0.2, "score": 0.5, "gathered": 0.5, "coordinate": 0.1, "shift": 0.5}
_MAPS = ("product", "dot", "tanh", "sigmoid", "relu", "square", "log", "rsqrt", "above", "below")
_SIZES |= dict.fromkeys(_MAPS, 0.5)
# A log always comes with a floor, which is charged for.
_SIZES["log"] = 0.1
_CHARGE_FOR_DEPTH = 0.5
# A program's text may be nested only so deep, and each term of a sum is a level.
_MOST_TERMS = 64
SIZE_OF_A_CONSTANT, _SIZE_OF_A_MASK = 0.5, 1.0
#: For each function that needs one, the argument that must be positive.
_NEEDS_POSITIVE = {"log": 0, "rsqrt": 0, "above": 1, "below": 1}


class Sign(IntEnum):
    """What is certain of a value, on any episode."""

    ANY = 0
    NOT_NEGATIVE = 1
    POSITIVE = 2


class Slot(NamedTuple):
    """The place of one constant."""

    owner: Expr
    term: Expr


@dataclass(frozen=True, eq=False)
class Draft:
    """A *stage* is a count of layers: the teams of depth d read at stage d, and the output at the last."""

    #: Scores are among them. Those that nothing reads are kept, since a later move may need them.
    sums: Mapping[Expr, Terms]
    output: Expr
    last_stage: int
    #: Whether the gathers are linear attention, whose weights have any sign.
    linear: bool = False
    #: For each depth, the window of its layer. Empty if there are none.
    windows: tuple[int | None, ...] = ()
    #: Scores that count as part of the draft though nothing may read them yet.
    watched: tuple[Expr, ...] = ()

    def window_of(self, score: Expr) -> int | None:
        return self.windows[depth_of(score)] if self.windows else None

    def parts_of(self, expr: Expr) -> Sequence[Expr]:
        return tuple(self.sums[expr]) if expr in self.sums else expr.arguments

    def below(self, *roots: Expr) -> list[Expr]:
        """The roots and all that they depend on, each after its parts."""
        finished: dict[Expr, None] = {}
        entered = set()

        def visit(expr: Expr) -> None:
            if expr in finished:
                return
            if expr in entered:
                raise CycleError
            entered.add(expr)
            for part in self.parts_of(expr):
                visit(part)
            finished[expr] = None

        for root in roots:
            visit(root)
        return list(finished)

    @cached_property
    def scores(self) -> list[Expr]:
        return [expr for expr in self.sums if expr.operation == "score"]

    @cached_property
    def live(self) -> list[Expr]:
        return self.below(*self.watched, self.output)

    @cached_property
    def live_scores(self) -> list[Expr]:
        return [expr for expr in self.live if expr.operation == "score"]

    @cached_property
    def everything(self) -> list[Expr]:
        return self.below(*self.scores, self.output)

    @cached_property
    def n_readers(self) -> Counter[Expr]:
        return Counter(part for expr in self.live for part in self.parts_of(expr))

    @cached_property
    def slots(self) -> list[Slot]:
        return [Slot(owner, term) for owner in self.live if owner in self.sums for term in self.sums[owner]]

    @cached_property
    def constants(self) -> list[float]:
        """One for each slot. Those that are ±1 are pinned: they are free, and are not tuned."""
        return [self.sums[owner][term] for owner, term in self.slots]

    @cached_property
    def n_constants(self) -> int:
        return sum(abs(constant) != 1 for constant in self.constants)

    @cached_property
    def size(self) -> float:
        return sum(map(size_of_term, self.constants)) + sum(map(self.charge, self.live))

    def charge(self, expr: Expr) -> float:
        """Its own size, without its parts. A map costs more for each map that lies between it and a gather."""
        return size_of(expr) * (1 + _CHARGE_FOR_DEPTH * max(0, self._depth(expr) - 1) * (expr.operation in _MAPS))

    @cached_property
    def _depths(self) -> dict[Expr, int]:
        return {}

    def _depth(self, expr: Expr) -> int:
        if expr not in self._depths:
            parts = () if expr.operation == "gathered" else self.parts_of(expr)
            self._depths[expr] = max(map(self._depth, parts), default=0) + (expr.operation in _MAPS)
        return self._depths[expr]

    def with_constants(self, constants: Sequence[float]) -> Self:
        """A term whose constant is 0 is dropped."""
        sums = {owner: dict(terms) for owner, terms in self.sums.items()}
        for (owner, term), constant in zip(self.slots, constants, strict=True):
            sums[owner][term] = constant
            if constant == 0:
                del sums[owner][term]
        return replace(self, sums=sums)

    def with_terms(self, owner: Expr, terms: Terms) -> Self:
        return replace(self, sums={**self.sums, owner: terms})

    @cached_property
    def _levels(self) -> dict[Expr, int]:
        return {}

    def level(self, expr: Expr) -> int:
        """The first stage at which it can be computed."""
        if expr not in self._levels:
            if expr.operation == "gathered":
                self._levels[expr] = depth_of(expr.arguments[0]) + 1
            else:
                self._levels[expr] = max(map(self.level, self.parts_of(expr)), default=0)
        return self._levels[expr]

    @cached_property
    def stages(self) -> dict[Expr, int]:
        """The first stage at which each expression is read."""
        stages = {self.output: self.last_stage} | {score: depth_of(score) for score in self.scores}
        for expr in reversed(self.everything):
            reads_at = depth_of(expr.arguments[0]) if expr.operation == "gathered" else stages[expr]
            for part in self.parts_of(expr):
                stages[part] = min(reads_at, stages.get(part, reads_at))
        return stages

    def sign(self, expr: Expr) -> Sign:
        parts = self.parts_of(expr)
        match expr.operation:
            case "sum" | "proposed":
                constants = self.sums[expr].values() if expr in self.sums else expr.details
                signs = [self.sign(part) for part in parts] if min(constants, default=0) > 0 else [Sign.ANY]
                return max(signs) if all(signs) else Sign.ANY
            case "fixed":
                return Sign.POSITIVE if all(expr.details) else Sign.NOT_NEGATIVE
            case "given":
                return Sign.ANY if expr.details[0] in ("x", "y") else Sign.NOT_NEGATIVE
            case "rsqrt":
                return Sign.POSITIVE
            case "at" | "square" | "relu" | "sigmoid":
                return Sign.NOT_NEGATIVE
            case "product" | "dot":
                squared = Sign.NOT_NEGATIVE if parts[0] == parts[1] else Sign.ANY
                return max(squared, min(map(self.sign, parts)))
            case "gathered":
                return Sign.ANY if self.linear else self.sign(parts[1])
            case "shift" | "coordinate" | "tanh":
                return self.sign(parts[0])
            case "above" | "below":
                return min(self.sign(parts[0]), Sign.NOT_NEGATIVE)
        return Sign.ANY

    @cached_property
    def guarded(self) -> set[Expr]:
        """The expressions that must not go negative, since a log or a root would then fail."""
        guarded = set(self._needed_positive())
        for expr in reversed(self.everything):
            parts = self.parts_of(expr)
            is_a_square = expr.operation in ("product", "dot") and parts[0] == parts[1]
            if expr in guarded and not is_a_square and expr.operation not in ("square", "relu", "sigmoid", "rsqrt"):
                guarded.update(part for part in parts if part.is_variable)
        return guarded

    @cached_property
    def rigid(self) -> set[Expr]:
        """The sums that must stay one constant: the reaches of bands."""
        return {expr.arguments[1] for expr in self.everything if expr.operation in ("above", "below")}

    @cached_property
    def is_sound(self) -> bool:
        """Whether it is a program: nothing is circular or read before it is made, and every log has a value."""
        try:
            stages = self.stages
        except CycleError:
            return False
        in_time = all(self.level(expr) <= stage for expr, stage in stages.items())
        none_empty = all(self.sums[expr] for expr in stages if expr.operation == "sum" and expr != self.output)
        none_long = all(len(terms) <= _MOST_TERMS for terms in self.sums.values())
        return (
            in_time
            and none_empty
            and none_long
            and all(self.sign(expr) == Sign.POSITIVE for expr in self._needed_positive())
        )

    def _needed_positive(self) -> Iterator[Expr]:
        for expr in self.everything:
            if expr.operation in _NEEDS_POSITIVE:
                yield expr.arguments[_NEEDS_POSITIVE[expr.operation]]


def size_of_term(constant: float) -> float:
    return 1 - SIZE_OF_A_CONSTANT * (abs(constant) == 1)


def size_of(expr: Expr) -> float:
    """Without its parts. A proposed sum has its constants with it."""
    if expr.operation == "proposed":
        return _SIZES["sum"] + sum(map(size_of_term, expr.details))
    if expr.operation == "fixed":
        return _SIZE_OF_A_MASK * (1 < sum(expr.details) < expr.width)
    return _SIZES.get(expr.operation, 0.0)
