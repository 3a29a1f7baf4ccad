"""Changes to a draft's structure: putting one expression in another's place, and adopting proposed sums."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from mechstat.analysis.decompile.search.draft import Draft, Terms
from mechstat.analysis.decompile.search.expressions import Expr, depth_of, gathered, with_arguments

DEST, SOURCE, VALUE = "dest", "source", "value"


class Use(NamedTuple):
    """Some of the places where an expression is read: all from a stage on, or only those of some gathers."""

    expr: Expr
    stage: int
    #: With `scores`, what the gathers read it as.
    role: str = ""
    scores: tuple[Expr, ...] = ()

    def covers(self, stage: int, role: str, score: Expr | None) -> bool:
        return (role == self.role and score in self.scores) if self.role else stage >= self.stage


def substituted(draft: Draft, use: Use, new: Expr) -> Draft:
    """What `new` itself reads is left as it is."""
    stages = draft.stages
    rebuilt: dict[Expr, Expr] = {}

    def read(expr: Expr, stage: int, role: str = "", score: Expr | None = None) -> Expr:
        if expr == use.expr and use.covers(stage, role, score):
            return new
        if expr not in rebuilt:
            rebuilt[expr] = rebuild(expr)
        return rebuilt[expr]

    def rebuild(expr: Expr) -> Expr:
        if expr.operation == "gathered":
            score, value = expr.arguments
            return with_arguments(expr, (score, read(value, depth_of(score), VALUE, score)))
        return with_arguments(expr, [read(argument, stages[expr]) for argument in expr.arguments])

    def read_term(owner: Expr, term: Expr) -> Expr:
        if owner.operation == "sum":
            return read(term, stages[owner])
        (dest, source, related), depth = term.arguments, depth_of(owner)
        return with_arguments(term, (read(dest, depth, DEST, owner), read(source, depth, SOURCE, owner), related))

    sums = {
        owner: _merged([(read_term(owner, term), constant) for term, constant in terms.items()])
        for owner, terms in draft.sums.items()
        if owner in stages
    }
    return opened(replace(draft, sums=sums, output=read(draft.output, draft.last_stage)))


def handed_over(draft: Draft, old: Expr, new: Expr) -> Draft:
    """The gather of one team becomes that of another in its layer, with the same score and values."""
    handed = draft.with_terms(new, draft.sums[old])
    for expr in draft.live:
        if expr.operation == "gathered" and expr.arguments[0] == old:
            handed = substituted(handed, Use(expr, 0), gathered(new, expr.arguments[1]))
    return handed


def opened(draft: Draft) -> Draft:
    """Every proposed sum becomes a sum of the draft, whose constants can be tuned."""
    sums = dict(draft.sums)
    last_number = max((owner.details[0] for owner in sums if owner.operation == "sum"), default=0)
    adopted: dict[Expr, Expr] = {}

    def adopt(expr: Expr) -> Expr:
        if "proposed" not in expr.key:
            return expr
        arguments = [adopt(argument) for argument in expr.arguments]
        if expr.operation != "proposed":
            return with_arguments(expr, arguments)
        if expr not in adopted:
            adopted[expr] = Expr("sum", (), expr.width, (last_number + len(adopted) + 1,))
            sums[adopted[expr]] = _merged(list(zip(arguments, expr.details, strict=True)))
        return adopted[expr]

    for owner, terms in draft.sums.items():
        sums[owner] = mapped(terms, adopt)
    return replace(draft, sums=sums, output=adopt(draft.output))


def added(draft: Draft, owner: Expr, terms: Terms) -> Draft:
    return opened(draft.with_terms(owner, _merged([*draft.sums[owner].items(), *terms.items()])))


def mapped(terms: Terms, change: Callable[[Expr], Expr]) -> Terms:
    return _merged([(change(term), constant) for term, constant in terms.items()])


def _merged(terms: list[tuple[Expr, float]]) -> Terms:
    totals: dict[Expr, float] = {}
    for term, constant in terms:
        totals[term] = totals.get(term, 0.0) + constant
    return {term: total for term, total in totals.items() if total}
