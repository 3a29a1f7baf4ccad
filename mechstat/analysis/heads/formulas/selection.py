"""Choosing a head's terms: add the one that helps most, and then drop any that the others have made needless."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import combinations
from typing import NamedTuple

import torch

from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.study import Study
from mechstat.analysis.heads.formulas.formula import Formula, Formulas, Term
from mechstat.analysis.heads.formulas.knowledge import knowledge_at, scrambled
from mechstat.analysis.heads.formulas.relations import CONSTANT, Relation, gathered_by
from mechstat.analysis.heads.formulas.rows import Rows, draw_rows
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.forms import Tokens
from mechstat.core.heads import Head
from mechstat.stats.row_regression import Fit, RowRegression
from mechstat.subject.sites import Site

_MOST_FACTORS, _MOST_GATHERERS = 3, 6
# A term must explain this share of its head's pattern, and about this share of what all patterns are worth.
_LEAST_OF_A_PATTERN, _LEAST_OF_THE_MODEL = 0.004, 0.0002
# Each further factor must earn this much more, so that a plain term beats its near-twins.
_PRICE_OF_A_FACTOR = 0.3
# A factor is dropped if that adds less than this share to the misfit.
_NEEDLESS = 0.05
# Of all candidates, this many get the exact score statistic, and the best few of those a full fit.
_SHORTLISTED, _FITTED = 24, 2
# The search may overshoot by this many terms, since a late one can replace an early one.
_SPARE_TERMS = 2
# On scrambled episodes, a term that the head really follows keeps this share of its coefficient. A saturated one could
# have any size, and need only keep the second.
_KEPT_SHARE, _KEPT_SIZE = 0.25, 1.0


class Selection(NamedTuple):
    #: With the first term alone, with the first two, and so on to all.
    nested: list[Formula]
    #: Each term's share of what the formula explains, given the terms before it.
    shares: list[float]


class _Brief(NamedTuple):
    head: Head
    #: The relations that it can't be following.
    barred: frozenset[Relation]


def select_formulas(
    study: Study, sample: Sample, surveyed: Survey, library: Sequence[Relation], max_terms: int
) -> Formulas:
    """Layer by layer, since a head may use what earlier ones gathered. Heads for which no term helps are left out."""
    formulas: dict[Head, Formula] = {}
    for layer in sorted({head.layer for head in surveyed.costs}):
        known = knowledge_at(study, surveyed, Site("pattern", layer))
        relations = known.available(library)
        for earlier in sorted(formulas, key=surveyed.costs.__getitem__, reverse=True)[:_MOST_GATHERERS]:
            relations += gathered_by(earlier, library, study.mixing.linear)
        so_far, wanted = Formulas.even(study).changed(formulas), {layer: relations}
        rows = draw_rows(study, sample, surveyed, so_far, wanted)[layer]
        has_neighbours = isinstance(study.task.form, Tokens) and not known.isolated
        control = (
            draw_rows(study, scrambled(sample.part(sample.n // 4)), surveyed, so_far, wanted)[layer]
            if has_neighbours
            else None
        )
        search_without = cache(partial(_search_without, rows))
        heads = sorted(head for head in surveyed.costs if head.layer == layer)
        ordinal = frozenset(relation for relation in relations if relation.ordinal)
        briefs = [_Brief(head, frozenset() if known.knows_order[head.head] else ordinal) for head in heads]
        search_without(briefs[0].barred)  # or each worker would prepare it
        select = partial(_select, surveyed, max_terms, rows, control, search_without)
        found = zip(heads, study.workers.map(select, briefs), strict=True)
        formulas |= {head: formula for head, formula in found if formula.terms}
    return Formulas.even(study).changed(formulas)


def _select(
    surveyed: Survey,
    max_terms: int,
    rows: Rows,
    control: Rows | None,
    search_without: Callable[[frozenset[Relation]], "Search | None"],
    brief: _Brief,
) -> Formula:
    head, barred = brief
    least_share = max(_LEAST_OF_A_PATTERN, _LEAST_OF_THE_MODEL * surveyed.cost_of_even / surveyed.costs[head])
    while search := search_without(barred):
        formula = search.select(rows.regression(head), max_terms, least_share)
        if not (control and (proxies := _proxies(control, head, formula))):
            return formula
        barred |= proxies
    return Formula()


def term_by_term(study: Study, sample: Sample, surveyed: Survey, formulas: Formulas) -> dict[Head, Selection]:
    """Each formula's first terms, fitted to its head's pattern."""
    wanted = defaultdict[int, list[Relation]](list)
    for head, formula in formulas.by_head.items():
        wanted[head.layer] += formula.relations
    rows = draw_rows(study, sample, surveyed, formulas, wanted) if wanted else {}
    by_head = formulas.by_head
    selections = study.workers.map(lambda head: _nested(rows[head.layer], head, by_head[head].terms), by_head)
    return dict(zip(by_head, selections, strict=True))


def _nested(rows: Rows, head: Head, terms: Sequence[Term]) -> Selection:
    regression = rows.regression(head)
    fits = [regression.fit(rows.terms([]))]
    for count in range(1, len(terms) + 1):
        start = torch.cat([fits[-1].coefficients, fits[0].coefficients.new_zeros(1)])
        fits.append(regression.fit(rows.terms(terms[:count]), start))
    gains = (-torch.tensor([fit.divergence for fit in fits]).diff()).clamp_min(1e-12)
    formulas = [Formula(tuple(terms[:count]), fit.coefficients) for count, fit in enumerate(fits)]
    return Selection(formulas[1:], (gains / gains.sum()).tolist())


def _search_without(rows: Rows, barred: frozenset[Relation]) -> "Search | None":
    rows = replace(rows, relations={each: values for each, values in rows.relations.items() if each not in barred})
    return Search(rows, relations) if (relations := _distinct(rows)) else None


def _proxies(control: Rows, head: Head, formula: Formula) -> set[Relation]:
    """The relations of neighbours that the head stops following once a token tells nothing of its neighbours."""
    if not any(relation.gathered for relation in formula.relations):
        return set()
    kept = control.regression(head).fit(control.terms(formula.terms)).coefficients * formula.coefficients.sign()
    lost = (kept < (_KEPT_SHARE * formula.coefficients.abs()).clamp_max(_KEPT_SIZE)).tolist()
    terms = [term for term, is_lost in zip(formula.terms, lost, strict=True) if is_lost]
    # A term that holds may share a relation with one that doesn't.
    holding = {relation for term in formula.terms if term not in terms for relation in term}
    return {relation for term in terms for relation in term if relation.gathered} - holding


class Search:
    """Among the products of a layer's relations."""

    def __init__(self, rows: Rows, relations: Sequence[Relation]) -> None:
        self._rows, self._relations = rows, relations
        self._values = torch.stack([rows.relations[relation] for relation in self._relations], -1)
        qualifiers = [relation for relation in self._relations if relation.qualifier and not relation.via]
        # One of the destination with one of the source. Other products grow from terms already chosen.
        pairs = [pair for pair in combinations(qualifiers, 2) if bool(pair[0].description) != bool(pair[1].description)]
        products: list[Term] = [*((qualifier,) for qualifier in qualifiers), *pairs]
        self._multipliers = [(), *products]
        values = torch.cat([self._values.new_ones(1, *rows.allowed.shape), rows.terms(products)])
        self._multiplier_values = values.movedim(0, -1).contiguous()
        self._sizes: dict[tuple[RowRegression, Term], float] = {}

    def select(self, regression: RowRegression, max_terms: int, least_share: float) -> Formula:
        """A term must explain `least_share` of the pattern's divergence from even attention."""
        terms: list[Term] = []
        fit = even = self._fit(regression, terms)
        least_gain = max(least_share * even.divergence, 1e-7)
        while len(terms) < max_terms + _SPARE_TERMS and fit.divergence > least_gain:
            start = torch.cat([fit.coefficients, fit.coefficients.new_zeros(1)])
            tried = {
                term: self._fit(regression, [*terms, term], start) for term in self._promising(regression, fit, terms)
            }
            gains = {term: (fit.divergence - other.divergence) / _price(term) for term, other in tried.items()}
            if not gains or max(gains.values()) < least_gain:
                break
            terms.append(max(gains, key=gains.__getitem__))
            fit = tried[terms[-1]]
        terms, fit = self._pruned(regression, terms, fit, max_terms, least_gain)
        terms = self._simplified(regression, terms, fit, least_gain)
        return Formula(tuple(terms), self._fit(regression, terms).coefficients)

    def _fit(self, regression: RowRegression, terms: Sequence[Term], start: torch.Tensor | None = None) -> Fit:
        values = self._rows.terms(terms)
        for term, own in zip(terms, values, strict=True):
            if (regression, term) not in self._sizes:
                self._sizes[regression, term] = float(regression.sizes(own[None]))
        sizes = torch.tensor([self._sizes[regression, term] for term in terms], dtype=torch.float64)
        return regression.fit(values, start, sizes=sizes)

    def _promising(self, regression: RowRegression, fit: Fit, chosen: Sequence[Term]) -> list[Term]:
        # A near-twin of a chosen term looks useless until that term is allowed for, so single relations always stand.
        singles = [(relation,) for relation in self._relations if relation.description]
        singles = [term for term in singles if self._in_order(term) == term]
        products = self._screened(regression, fit, [term for term in chosen if len(term) < _MOST_FACTORS])
        shortlist = [term for term in dict.fromkeys([*singles, *products]) if term not in chosen]
        gains = regression.score_gains(fit, self._rows.terms(chosen), self._rows.terms(shortlist)).tolist()
        best = sorted(range(len(shortlist)), key=lambda index: -gains[index] / _price(shortlist[index]))[:_FITTED]
        return [shortlist[index] for index in sorted(best) if gains[index] > 0]

    def _screened(self, regression: RowRegression, fit: Fit, growing: Sequence[Term]) -> list[Term]:
        """The best products of any relation with a qualifier, with two, or with one of these terms."""
        multipliers = [*self._multipliers, *growing]
        values = torch.cat([self._multiplier_values, self._rows.terms(growing).movedim(0, -1)], -1)
        gains = regression.gains_of_products(fit, values, self._values)
        gains /= torch.tensor([1 + _PRICE_OF_A_FACTOR * len(multiplier) for multiplier in multipliers])[:, None]
        best = gains.flatten().argsort(descending=True, stable=True)[:_SHORTLISTED].tolist()
        places = (divmod(index, len(self._relations)) for index in best)
        return [
            self._in_order((self._relations[relation], *multipliers[multiplier])) for multiplier, relation in places
        ]

    def _in_order(self, term: Term) -> Term:
        if sum(bool(factor.description) for factor in term) > 1:
            term = tuple(factor for factor in term if factor.name != CONSTANT.name) or term[:1]
        if len(term) == 1 and term[0].opposite and not self._rows.linear:
            return tuple(relation for relation in self._rows.relations if relation.name == term[0].opposite)
        return tuple(
            sorted(term, key=lambda factor: (bool(factor.qualifier), list(self._rows.relations).index(factor)))
        )

    def _pruned(
        self, regression: RowRegression, terms: list[Term], fit: Fit, max_terms: int, least_gain: float
    ) -> tuple[list[Term], Fit]:
        while terms:
            without = [
                self._fit(regression, _omitting(terms, index), fit.without(index)) for index in range(len(terms))
            ]
            losses = [
                (other.divergence - fit.divergence) / _price(term) for other, term in zip(without, terms, strict=True)
            ]
            weakest = losses.index(min(losses))
            if len(terms) <= max_terms and losses[weakest] >= least_gain:
                break
            terms, fit = _omitting(terms, weakest), without[weakest]
        return terms, fit

    def _simplified(self, regression: RowRegression, terms: list[Term], fit: Fit, least_gain: float) -> list[Term]:
        """Without any factor that a later term has made needless."""
        for index in range(len(terms)):
            for factor in reversed(terms[index]):
                shorter = self._in_order(tuple(other for other in terms[index] if other is not factor))
                if any(relation.description for relation in shorter) and shorter not in terms:
                    others = [*terms[:index], shorter, *terms[index + 1 :]]
                    tried = self._fit(regression, others, fit.coefficients.index_fill(0, torch.tensor(index), 0))
                    if tried.divergence - fit.divergence < max(least_gain, _NEEDLESS * fit.divergence):
                        terms, fit = others, tried
        return terms


def _distinct(rows: Rows) -> list[Relation]:
    """Without those that are constant on these rows, or equal to an earlier one, as `back_0` is to `query` there."""
    kept: dict[Relation, torch.Tensor] = {}
    for relation, values in rows.relations.items():
        values = values[rows.allowed]
        varies = values.min() < values.max() or relation.name == CONSTANT.name
        if varies and not any(torch.equal(values, other) for other in kept.values()):
            kept[relation] = values
    return list(kept)


def _price(term: Sequence[Relation]) -> float:
    return 1 + _PRICE_OF_A_FACTOR * (len(term) - 1)


def _omitting(terms: Sequence[Term], index: int) -> list[Term]:
    return [*terms[:index], *terms[index + 1 :]]
