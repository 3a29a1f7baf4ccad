"""The nonlinear functions of one variable that are on offer, each with first constants that suit its size."""

from collections.abc import Iterator

from mechstat.analysis.decompile.search.draft import Sign
from mechstat.analysis.decompile.search.expressions import ONE, Expr, applied, dot, ones, product, proposed_sum
from mechstat.analysis.decompile.search.trial import Trial

_BENT = ("tanh", "sigmoid", "relu", "log")
_TINY = 1e-6


def bends_of(expr: Expr, trial: Trial) -> Iterator[Expr]:
    values = trial.value(expr, trial.draft.level(expr))[0]
    mean, size, spread = float(values.mean()), float(values.square().mean().sqrt()), float(values.std(correction=0))
    # No function does more than a straight line does to what has only two values.
    is_two_valued = ((values == values.max()) | (values == values.min())).all()
    if not spread > _TINY or is_two_valued or expr.operation in _BENT:
        return
    everywhere = ones(expr.width)
    is_signed = trial.draft.sign(expr) == Sign.ANY
    if not is_signed:
        for floor in (0.05, 0.4):
            yield applied("log", proposed_sum((1, expr), (floor * mean, everywhere)))
    for steepness in (0.5, 1.5):
        yield applied("tanh", proposed_sum((steepness / size, expr)))
    yield applied("sigmoid", proposed_sum((2.5 / spread, expr), (-2.5 * (mean + _TINY) / spread, everywhere)))
    for strength in (0.3, 3):
        yield product(inverse_length(expr, strength / (size**2 * expr.width)), expr)
    # The square of a histogram is cheap, and would stand in for its log.
    if is_signed or expr.width == 1:
        yield applied("square", expr)
    if is_signed:
        yield applied("relu", expr)
        yield applied("relu", proposed_sum((-1, expr)))
        yield applied("log", proposed_sum((1, applied("square", expr)), (0.2 * size**2, everywhere)))


def inverse_length(expr: Expr, weight: float) -> Expr:
    """LayerNorm's scale, where the rest of the stream is constant."""
    return applied("rsqrt", proposed_sum((1, ONE), (weight, dot(expr, expr))))
