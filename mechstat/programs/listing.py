"""A whole program as data: its signature, and a list of maps and gathers."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

from mechstat.core.errors import MechstatError
from mechstat.core.heads import Head
from mechstat.programs.nodes import Node, Number, names_in, walk
from mechstat.programs.signature import Signature
from mechstat.programs.terms import Term, terms_of

FORMAT = 1
OUTPUT = "output"

#: A line's number, and what is wrong there.
Mistake = tuple[int, str]


@dataclass(frozen=True)
class Margin:
    """All of a line that doesn't bear on what it computes."""

    #: In the text that was parsed, counting from 1.
    number: int = field(default=0, compare=False)
    #: The comments on lines of their own before it, each with its "#", and "" for a blank line.
    above: tuple[str, ...] = ()
    #: The comment at its end, without the "#".
    comment: str = ""


@dataclass(frozen=True)
class Map:
    name: str
    value: Node
    margin: Margin = Margin()

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def expressions(self) -> tuple[Node, ...]:
        return (self.value,)


@dataclass(frozen=True)
class Gather:
    #: One for each of the values.
    names: tuple[str, ...]
    values: tuple[Node, ...]
    #: None for even attention.
    score: Node | None = None
    #: Empty if it is unbound.
    heads: tuple[Head, ...] = ()
    #: Whether the weights are the scores themselves, and not their softmax.
    linear: bool = False
    margin: Margin = Margin()
    #: The distance from which on its sources are hidden.
    window: int | None = None

    @property
    def expressions(self) -> tuple[Node, ...]:
        return self.values if self.score is None else (*self.values, self.score)

    @cached_property
    def terms(self) -> list[Term]:
        return [] if self.score is None else terms_of(self.score)

    def __hash__(self) -> int:
        # No two gathers of a program share a name, and a whole tree is slow to hash.
        return hash(self.names)


Line = Map | Gather


@dataclass(frozen=True)
class Listing:
    signature: Signature
    lines: tuple[Line, ...]
    signature_margin: Margin = Margin()
    #: The comments after the last line.
    closing: tuple[str, ...] = ()

    @cached_property
    def gathers(self) -> list[Gather]:
        return [line for line in self.lines if isinstance(line, Gather)]

    @cached_property
    def bound(self) -> list[Gather]:
        return [gather for gather in self.gathers if gather.heads]

    @cached_property
    def reads(self) -> dict[tuple[str, ...], list[str]]:
        """For each line's names, the inputs and variables that it reads."""
        return {line.names: names_in(*line.expressions) for line in self.lines}

    @cached_property
    def widths(self) -> dict[str, int]:
        """Of each variable."""
        pairs = (zip(line.names, line.expressions, strict=False) for line in self.lines)
        return {name: value.width for pair in pairs for name, value in pair}

    @cached_property
    def footprint(self) -> int:
        """About how many numbers a run holds for one position, apart from scores."""
        expressions = [expression for line in self.lines for expression in line.expressions]
        widest = max(node.width for expression in expressions for node in walk(expression))
        keys = max((sum(term.source.width for term in gather.terms) for gather in self.gathers), default=0)
        return sum(self.signature.widths().values()) + sum(self.widths.values()) + 2 * (widest + keys)

    @cached_property
    def constants(self) -> list[float]:
        """By slot."""
        nodes = (node for line in self.lines for expression in line.expressions for node in walk(expression))
        by_slot = {node.slot: node.value for node in nodes if isinstance(node, Number) and node.slot is not None}
        return [by_slot[slot] for slot in range(len(by_slot))]

    @cached_property
    def seen_from_elsewhere(self) -> set[str]:
        """The variables that some gather needs at its sources. The others are needed only where the output is."""
        seen: set[str] = set()
        for line in reversed(self.lines):
            if not seen.isdisjoint(line.names):
                seen.update(line.names, self.reads[line.names])
            elif isinstance(line, Gather):
                seen.update(names_in(*line.values, *(term.source for term in line.terms)))
        return seen

    def line_of(self, name: str) -> Line:
        return next(line for line in self.lines if name in line.names)

    def feeding(self, name: str) -> Iterator[Line]:
        """The lines that a variable depends on, from its own backwards."""
        needed = {name}
        for line in reversed(self.lines):
            if not needed.isdisjoint(line.names):
                needed.update(self.reads[line.names])
                yield line


def refuse(mistakes: Iterable[Mistake], opening: str) -> None:
    """Raise one error with all the mistakes, if there are any."""
    ordered = sorted(dict.fromkeys(mistakes), key=lambda mistake: mistake[0])
    if ordered:
        raise MechstatError("\n".join([f"{opening}:", *(f"- line {number}: {text}" for number, text in ordered)]))
