"""The variables on offer at each stage. They are built from a draft's own by their widths, whatever the task."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mechstat.analysis.decompile.search.bends import bends_of, inverse_length
from mechstat.analysis.decompile.search.carried import carried_by
from mechstat.analysis.decompile.search.draft import Draft
from mechstat.analysis.decompile.search.drills import Batch
from mechstat.analysis.decompile.search.expressions import (
    ONE,
    Expr,
    applied,
    coordinate,
    depth_of,
    dot,
    gathered,
    given,
    ones,
    product,
    proposed_sum,
    shift,
)
from mechstat.analysis.decompile.search.moves import Prices
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.search.trial import Trial

#: A vector up to this wide may be read through any table. A wider one needs a table with structure.
NARROW = 8
#: By width, with the most promising first.
Pool = dict[int, list[Expr]]

_FEWEST_VECTORS, _MOST_VECTORS = 12, 96
# Derived variables are built from at most this many of the others.
_MOST_BUILT_ON = 32
# Within a kind, a unit of size makes a member this many nats less likely to be drawn.
_THRIFT = 3.0
# Far above the other kinds' shares, since those have already been tried in vain.
_SHARE_OF_GATED = 500.0


class _Kind(NamedTuple):
    #: How much of the pool it is meant to fill.
    share: float
    members: Sequence[Expr]


def pools_of(
    draft: Draft,
    batch: Batch,
    n_stages: int,
    settings: SearchSettings,
    rng: np.random.Generator,
    gated: bool = False,
) -> list[Pool]:
    """There are too many candidates to try them all, so each round draws its own.

    Args:
        gated: Also offer what the teams carry times each of a position's own numbers, less its mean.
    """
    trials = [Trial(draft, drill.clean()) for drill in batch]
    inputs = list(batch[0].inputs)
    data = [expr for expr in inputs if batch[0].inputs[expr].shape[1] > 1]
    variables = [expr for expr in draft.live if expr.is_variable and expr.operation != "at" and expr not in draft.rigid]
    pools, bases = list[Pool](), list[list[Expr]]()
    carried, prices = list[Expr](), Prices(draft)
    for stage in range(n_stages):
        earlier = [score for score in draft.scores if depth_of(score) < stage]
        own = [expr for expr in variables if draft.level(expr) <= stage]
        plain = [gathered(score, value) for score in earlier for value in data]
        base = _drawn(
            [_Kind(1e6, data), _Kind(8, carried), _Kind(8, own), _Kind(2, plain), _Kind(2, inputs)], prices, rng
        )
        bases.append(base[:_MOST_BUILT_ON])
        kinds = [_Kind(1e6, [ONE, *inputs]), _Kind(20, carried), _Kind(8, own), _Kind(3, plain)]
        kinds.append(_Kind(6, [gathered(score, value) for score in earlier for value in bases[depth_of(score)]]))
        # One head may stand in for another of its layer until the right one is on offer.
        brought = [expr.arguments for expr in own if expr.operation == "gathered"]
        alike = [
            gathered(other, value)
            for score, value in brought
            for other in earlier
            if depth_of(other) == depth_of(score)
        ]
        kinds.append(_Kind(6, alike))
        kinds += _derived(bases[-1], trials[0])
        if gated:
            gates = list(_centred_numbers([*data, *own], trials[0]))
            kinds.append(_Kind(_SHARE_OF_GATED, [product(gate, value) for gate in gates for value in carried]))
        pools.append(_by_width(_drawn(kinds, prices, rng), settings))
        if stage + 1 < n_stages:
            for score in (score for score in draft.scores if depth_of(score) == stage):
                carried += [gathered(score, value) for value in carried_by(score, pools[-1], trials)]
    return pools


def _derived(base: Sequence[Expr], trial: Trial) -> Iterator[_Kind]:
    vectors = [expr for expr in base if expr.width > 1]
    alike = [(a, b) for a, b in combinations(vectors, 2) if a.width == b.width]
    yield _Kind(4, [bend for expr in base for bend in bends_of(expr, trial)])
    yield _Kind(6, [dot(expr, expr) for expr in vectors])
    yield _Kind(1, [inverse_length(expr, 1.5 / _mean_square(expr, trial)) for expr in vectors])
    yield _Kind(2, [dot(a, b) for a, b in alike])
    yield _Kind(1, [product(a, b) for a, b in alike])
    yield _Kind(2, [product(a, b) for a, b in combinations(base, 2) if min(a.width, b.width) == 1])
    yield _Kind(0.3, [dot(ones(expr.width), expr) for expr in vectors])
    yield _Kind(2, [coordinate(expr, index) for expr in vectors if expr.width <= NARROW for index in range(expr.width)])
    symbols = [expr for expr in vectors if given("token", expr.width) in trial.drill.inputs]
    yield _Kind(3, [moved for expr in symbols for moved in structured_tables(expr)])


def _centred_numbers(variables: Sequence[Expr], trial: Trial) -> Iterator[Expr]:
    """A vector gives its squared length."""
    for expr in dict.fromkeys(expr if expr.width == 1 else dot(expr, expr) for expr in variables):
        mean = float(trial.value(expr, trial.draft.level(expr)).nanmean())
        yield proposed_sum((1, expr), (-mean, ONE)) if abs(mean) > 1e-6 else expr


def structured_tables(symbols: Expr) -> Iterator[Expr]:
    width = symbols.width
    yield from (shift(symbols, steps) for steps in (range(1, width) if width <= NARROW else (-2, -1, 1, 2)))
    if width > NARROW:
        for reach in (width / 16, width / 2):
            yield from (applied(side, symbols, proposed_sum((reach + 0.01, ONE))) for side in ("above", "below"))


def _mean_square(expr: Expr, trial: Trial) -> float:
    return float(trial.value(expr, trial.draft.level(expr)).square().sum(2).nanmean()) + 1e-9


def _drawn(kinds: Sequence[_Kind], prices: Prices, rng: np.random.Generator) -> list[Expr]:
    """All the members, in an order of which any beginning is a draw by the kinds' shares. Simple ones come sooner."""
    members, rates = list[Expr](), list[float]()
    for share, of_kind in kinds:
        odds = np.exp([-_THRIFT * prices[member] for member in of_kind])
        members += of_kind
        rates += list(share * odds / odds.sum())
    return list(dict.fromkeys(members[index] for index in np.argsort(rng.exponential(size=len(rates)) / rates)))


def _by_width(ordered: Sequence[Expr], settings: SearchSettings) -> Pool:
    pool: Pool = {}
    for expr in ordered:
        most = min(_MOST_VECTORS, max(_FEWEST_VECTORS, settings.pool_width // expr.width))
        if len(pool.setdefault(expr.width, [])) < (settings.pool_numbers if expr.width == 1 else most):
            pool[expr.width].append(expr)
    return pool
