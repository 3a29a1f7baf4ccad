"""A score multiplied out into terms. Runs, exports and compiled heads all compute a score from these."""

from typing import NamedTuple

from mechstat.core.errors import require
from mechstat.programs.functions import call
from mechstat.programs.nodes import Call, Node, Number, Varies

MAX_TERMS = 256
ONE = Number(1.0)


class Term(NamedTuple):
    """dot(dest, source) * offset, in which each factor is of one position or of the offset alone."""

    dest: Node = ONE
    source: Node = ONE
    offset: Node = ONE

    @property
    def is_bias(self) -> bool:
        """Whether it depends on nothing but the offset."""
        return self.dest == ONE and self.source == ONE


def terms_of(score: Node) -> list[Term]:
    if not isinstance(score, Call) or not score.varies.is_mixed:
        return [_alone(score)]
    if score.function == "mirror":
        places = [call("at", indices=(position,)) for position in range(score.indices[0] + 1)]
        return [Term(call("join", *places), call("source", call("join", *reversed(places))))]
    left, right = score.arguments[0], score.arguments[-1]
    if score.function == "dot" and left.width > 1:
        return [Term(left, right) if left.varies == Varies.HERE else Term(right, left)]
    match score.function:
        case "+":
            terms = terms_of(left) + terms_of(right)
        case "-":
            terms = terms_of(left) + _products([_alone(Number(-1.0))], terms_of(right))
        case "negative":
            terms = _products([_alone(Number(-1.0))], terms_of(right))
        case "/":
            terms = _products(terms_of(left), [_alone(call("/", ONE, right))])
        case _:
            terms = _products(terms_of(left), terms_of(right))
    _limit(len(terms))
    return terms


def _alone(node: Node) -> Term:
    if node.varies == Varies.SOURCE:
        return Term(source=node)
    return Term(dest=node) if node.varies == Varies.HERE else Term(offset=node)


def _products(left: list[Term], right: list[Term]) -> list[Term]:
    _limit(len(left) * len(right))
    return [_tidied(Term(*map(_product, a, b))) for a in left for b in right]


def _product(a: Node, b: Node) -> Node:
    if ONE in (a, b):
        return b if a == ONE else a
    # dot(a, c) * dot(b, d) is dot(outer(a, b), outer(c, d)).
    return call("outer" if min(a.width, b.width) > 1 else "*", a, b)


def _tidied(term: Term) -> Term:
    """A constant goes with a position's factor, which is far cheaper to scale than all pairs of positions are."""
    if term.is_bias or term.offset.varies:
        return term
    if term.dest == ONE:
        return Term(source=_product(term.offset, term.source))
    return Term(_product(term.offset, term.dest), term.source)


def _limit(n_terms: int) -> None:
    require(n_terms <= MAX_TERMS, f"Multiplied out, this score has more than the limit of {MAX_TERMS} terms.")
