"""Shorter ways to write the same draft. None of them changes its output."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from mechstat.analysis.decompile.search.draft import Draft, Slot
from mechstat.analysis.decompile.search.expressions import ONE, Expr, ones, proposed_sum
from mechstat.analysis.decompile.search.rewriting import Use, added, substituted

_OF_A_NUMBER: Mapping[str, Callable[[float], float]] = {
    "tanh": math.tanh,
    "sigmoid": lambda a: (1 + math.tanh(a / 2)) / 2,
    "relu": lambda a: max(a, 0),
    "square": lambda a: a * a,
    "log": math.log,
    "rsqrt": lambda a: a**-0.5,
}
#: f(k * a) is k ** power * f(a), for positive k.
_POWERS = {"square": 2.0, "rsqrt": -0.5, "relu": 1.0}
_LINEAR_IN_EACH = ("product", "dot", "pair", "gathered", "shift", "coordinate")
# A pinned term stays pinned while it is at least this share of the largest, so that the pin doesn't flit about.
_STILL_LEADS = 0.5


def simplified(draft: Draft) -> Draft:
    """With constants folded, and no sum that is one term or that is only a part of another sum."""
    while (simpler := _simpler(draft)) is not None:
        draft = simpler
    return replace(draft, sums={owner: terms for owner, terms in draft.sums.items() if owner in draft.stages})


def pinned(draft: Draft, magnitudes: Mapping[Slot, float]) -> Draft:
    """A sum whose readers can take over its scale has its largest term pinned at ±1, which saves a constant.

    Args:
        magnitudes: How large each term is, before its constant.
    """
    owners = [owner for owner in draft.live if owner.operation == "sum" and draft.sums[owner]]
    leaders = {owner: _leader(draft, owner, magnitudes) for owner in owners}
    for owner, leader in leaders.items():
        scale = abs(draft.sums[owner][leader])
        if scale != 1:
            rescaled = _rescaled(draft, owner, scale)
            if rescaled is not None and rescaled.n_constants <= draft.n_constants:
                draft = rescaled
    return draft


def _simpler(draft: Draft) -> Draft | None:
    readers: dict[Expr, list[Expr]] = {}
    for expr in draft.everything:
        for part in draft.parts_of(expr):
            readers.setdefault(part, []).append(expr)
    for expr in draft.everything:
        if (constant := _as_constant(draft, expr)) is not None:
            return substituted(draft, Use(expr, 0), constant)
        if expr.operation != "sum" or expr == draft.output:
            continue
        terms, (reader, *others) = draft.sums[expr], readers[expr]
        if not others and reader.operation == "sum":
            weight, rest = draft.sums[reader][expr], {t: c for t, c in draft.sums[reader].items() if t != expr}
            inlined = added(draft.with_terms(reader, rest), reader, {term: weight * c for term, c in terms.items()})
            if inlined.n_constants <= draft.n_constants:
                return inlined
        if len(terms) == 1:
            [(term, scale)] = terms.items()
            if (rescaled := draft if scale == 1 else _rescaled(draft, expr, scale)) is not None:
                plain = substituted(rescaled, Use(expr, 0), term)
                if plain.n_constants <= draft.n_constants:
                    return plain
    return None


def _as_constant(draft: Draft, expr: Expr) -> Expr | None:
    everywhere = ones(expr.width)
    if expr.operation == "gathered" and expr.arguments[1].operation == "fixed" and not draft.linear:
        return expr.arguments[1]
    if expr.operation == "shift" and expr.arguments[0] == everywhere:
        return everywhere
    if expr.operation == "coordinate" and expr.arguments[0] == ones(expr.arguments[0].width):
        return ONE
    if expr.operation not in _OF_A_NUMBER:
        return None
    terms = draft.sums.get(expr.arguments[0], {expr.arguments[0]: 1.0})
    if list(terms) != [everywhere]:
        return None
    # A sum may not be empty, so one that should be 0 is left for pruning to find.
    return proposed_sum((_OF_A_NUMBER[expr.operation](terms[everywhere]) or 1e-9, everywhere), digits=12)


def _leader(draft: Draft, owner: Expr, magnitudes: Mapping[Slot, float]) -> Expr:
    terms = draft.sums[owner]
    if ONE in terms and owner in draft.guarded:
        return ONE
    sizes = {term: abs(constant) * magnitudes[Slot(owner, term)] for term, constant in terms.items()}
    return max(sizes, key=lambda term: sizes[term] / (_STILL_LEADS if abs(terms[term]) == 1 else 1))


def _rescaled(draft: Draft, owner: Expr, scale: float) -> Draft | None:
    """The sum divided by `scale`, and its readers' constants making up for that. None if they can't."""
    if owner.key in draft.output.key:
        return None
    sums = {}
    for reader, terms in draft.sums.items():
        sums[reader] = {term: constant * _factor(term, owner, scale) for term, constant in terms.items()}
        if any(map(math.isnan, sums[reader].values())):
            return None
    sums[owner] = {term: constant / scale for term, constant in draft.sums[owner].items()}
    return replace(draft, sums=sums)


def _factor(expr: Expr, owner: Expr, scale: float) -> float:
    """What an expression is multiplied by when a sum is. NaN if it changes in another way."""
    if expr == owner:
        return scale
    if owner.key not in expr.key:
        return 1.0
    factors = [_factor(argument, owner, scale) for argument in expr.arguments]
    if expr.operation in _LINEAR_IN_EACH:
        return math.prod(factors)
    if expr.operation in ("above", "below") and factors[1] == 1:
        return factors[0]
    if expr.operation in _POWERS and (factors[0] > 0 or expr.operation == "square"):
        return float(factors[0] ** _POWERS[expr.operation])
    return math.nan
