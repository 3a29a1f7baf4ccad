"""The ways in which a draft can grow. Each is linear in one number, its *amount*, so that a gradient can rank it."""

import math
from typing import NamedTuple

from mechstat.analysis.decompile.search.draft import Draft, Sign, size_of
from mechstat.analysis.decompile.search.expressions import ONE, Expr, applied, ones, pair, product, proposed_sum
from mechstat.analysis.decompile.search.rewriting import Use, added, substituted
from mechstat.analysis.decompile.search.scales import REACH_IN_A_SCORE, Scales


class AddToScore(NamedTuple):
    score: Expr
    dest: Expr
    source: Expr
    related: Expr = ONE

    def applied(self, draft: Draft, amount: float) -> Draft:
        return added(draft, self.score, {pair(self.dest, self.source, self.related): amount})

    def cost(self, prices: "Prices") -> float:
        if self.source == self.related == ONE and not prices.draft.linear:
            # What is the same for every source changes no softmax.
            return math.inf
        gating = 0.2 * (self.related != ONE and self.dest != ONE)
        return 1 + gating + prices[self.dest] + prices[self.source]

    def reach(self, scales: Scales) -> float:
        return REACH_IN_A_SCORE / scales.of_pair(*self)


class Mix(NamedTuple):
    """What was v becomes v + amount * other."""

    use: Use
    other: Expr

    def applied(self, draft: Draft, amount: float) -> Draft:
        if _is_all_of_a_sum(self.use, draft):
            return added(draft, self.use.expr, {self.other: amount})
        return substituted(draft, self.use, proposed_sum((1, self.use.expr), (amount, self.other)))

    def cost(self, prices: "Prices") -> float:
        return 1 + prices[self.other] + (0 if _is_all_of_a_sum(self.use, prices.draft) else 0.7)

    def reach(self, scales: Scales) -> float:
        own, other = (scales.of_variable(expr, self.use.stage) for expr in (self.use.expr, self.other))
        return own / other


class Gate(NamedTuple):
    """What was v becomes v * (1 + amount * by), or the sigmoid that has that slope."""

    use: Use
    by: Expr

    def applied(self, draft: Draft, amount: float) -> Draft:
        value = self.use.expr
        is_indicator = self.by.operation in ("given", "at")
        if value in draft.guarded and (amount < 0 or draft.sign(self.by) == Sign.ANY) and not is_indicator:
            gate = applied("sigmoid", proposed_sum((2 * amount, self.by)))
            return substituted(draft, self.use, proposed_sum((2, product(gate, value))))
        return substituted(draft, self.use, product(proposed_sum((1, ONE), (amount, self.by)), value))

    def cost(self, prices: "Prices") -> float:
        return 2.2 + prices[self.by]

    def reach(self, scales: Scales) -> float:
        return 1 / scales.of_variable(self.by, self.use.stage)


class Bend(NamedTuple):
    """What was v becomes the function of it, with the slope and offset that keep it nearest to v. Its amount is 1."""

    use: Use
    function: Expr
    slope: float
    offset: float

    def applied(self, draft: Draft, amount: float) -> Draft:
        terms = [(self.slope, self.function), *([(self.offset, ones(self.function.width))] if self.offset else [])]
        return substituted(draft, self.use, proposed_sum(*terms))

    def cost(self, prices: "Prices") -> float:
        return 0.3 + prices[self.function]

    def reach(self, scales: Scales) -> float:
        return 1.0


Move = AddToScore | Mix | Gate | Bend
_PLAIN = ("gathered", "score")


class Prices(dict[Expr, float]):
    """The size that an expression would add to a draft."""

    def __init__(self, draft: Draft) -> None:
        # A map that is already there still lengthens the chain that a reader must follow.
        super().__init__({expr: 0.15 * (size_of(expr) > 0 and expr.operation not in _PLAIN) for expr in draft.live})
        self.draft = draft
        # Where one position is all that is read, a function of the position must lose to a plain constant.
        self.update({expr: 0.1 for expr in draft.live if _is_of_position(expr)})

    def __missing__(self, expr: Expr) -> float:
        # A score's terms are charged at half, since they also explain a pattern.
        own = 0.2 * _is_of_position(expr) + self.draft.charge(expr) + len(self.draft.sums.get(expr, ())) / 2
        self[expr] = own + sum(self[part] for part in dict.fromkeys(expr.arguments))
        return self[expr]


def _is_of_position(expr: Expr) -> bool:
    return expr.operation == "given" and "position" in expr.details[0]


def _is_all_of_a_sum(use: Use, draft: Draft) -> bool:
    return use.expr in draft.sums and not use.role and use.stage <= draft.stages[use.expr]
