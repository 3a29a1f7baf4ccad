"""Keeping only what the output needs. A term was chosen for fitting a pattern, much of which may go unused."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.heads.formulas.formula import Formula, Formulas, Term
from mechstat.analysis.heads.formulas.substitution import Substitution, Trial
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.heads import Head

# Removing a term must move the output by this share of what even attention in its head costs. That is kept between
# the second share of a change that hurts and the whole of one.
_LEAST_OF_ITS_HEAD, _LEAST_OF_WHAT_HURTS = 0.003, 0.1
# A formula must beat even attention by this many standard errors, so that it does so on other episodes too.
_MARGIN = 2.0
# One that leaves under this share of even attention's cost needs no margin, though its head may matter only rarely.
_NEARLY_EXACT = 0.1


def pruned(substitution: Substitution, formulas: Formulas) -> Formulas:
    """Each formula beats even attention and needs all its terms, which stand in order of their worth to the output."""
    heads = list(formulas.by_head)
    # A term may have been needed only to offset one that has now gone.
    while heads:
        before, formulas = formulas.by_head, _without_needless_terms(substitution, formulas, heads)
        heads = [head for head, formula in formulas.by_head.items() if 1 < len(formula.terms) < len(before[head].terms)]
    while failing := no_better_than_even(substitution, formulas):
        formulas = formulas.changed(dict.fromkeys(failing, Formula()))
    return formulas


def no_better_than_even(substitution: Substitution, formulas: Formulas) -> set[Head]:
    """The heads whose formulas don't clearly beat even attention."""
    surveyed, failing = substitution.surveyed, _failing(substitution, formulas, formulas.by_head)
    # A head that others back up is tried with those even, and its formula must do no harm while they are not.
    backed_up = {head: each for head, each in formulas.by_head.items() if head in surveyed.backups.keys() - failing}
    unaided = replace(substitution, surveyed=replace(surveyed, backups={}))
    costs = unaided.costs(formulas, backed_up)
    costly = {head: formula for head, formula in backed_up.items() if costs[head].mean() > surveyed.negligible}
    return failing | (_failing(unaided, formulas, costly) if costly else set())


def _failing(substitution: Substitution, formulas: Formulas, tried: Mapping[Head, Formula]) -> set[Head]:
    costs, of_even = substitution.costs(formulas, tried), substitution.even_costs
    failing = {head for head, own in costs.items() if not _clearly_less(own, of_even[head])}
    close = {head: tried[head] for head in sorted(failing) if not _clearly_less(of_even[head], costs[head])}
    larger = substitution.closer_look
    costs, of_even = larger.costs(formulas, close), larger.costs(formulas, dict.fromkeys(close, Formula()))
    return failing - {head for head in close if _clearly_less(costs[head], of_even[head])}


def _clearly_less(cost: Float[Tensor, " episode"], other: Float[Tensor, " episode"]) -> bool:
    chance = _MARGIN * (other - cost).std() / len(cost) ** 0.5
    return bool(cost.mean() < _NEARLY_EXACT * other.mean() or (other - cost).mean() > chance)


def _without_needless_terms(substitution: Substitution, formulas: Formulas, heads: Sequence[Head]) -> Formulas:
    places = [(head, term) for head in heads for term in formulas.by_head[head].terms]
    changes = substitution.changes_alone(formulas, [_without(formulas, head, [term]) for head, term in places])
    worth = dict(zip(places, changes, strict=True))
    doubted: dict[Head, list[Term]] = {}
    for head in heads:
        formula = formulas.by_head[head]
        order = sorted(range(len(formula.terms)), key=lambda index: -worth[head, formula.terms[index]])
        formulas = formulas.changed({head: formula.only(order)})
        least = _least_worth(head, substitution.surveyed)
        if terms := [term for term in formulas.by_head[head].terms if worth[head, term] < least]:
            doubted[head] = terms
    # Two terms may each be needless only while the other is there, so those that can't go at once go one at a time.
    at_once = _shortened(substitution, formulas, doubted)
    formulas = formulas.changed(at_once)
    doubted = {head: terms for head, terms in doubted.items() if head not in at_once and len(terms) > 1}
    while weakest := {head: [terms.pop()] for head, terms in doubted.items() if terms}:
        formulas = formulas.changed(_shortened(substitution, formulas, weakest))
    return formulas


def _shortened(
    substitution: Substitution, formulas: Formulas, doubted: Mapping[Head, Collection[Term]]
) -> dict[Head, Formula]:
    """The formulas that can do without their doubted terms, both together and alone, and still beat even attention."""
    trials = [_without(formulas, head, terms) for head, terms in doubted.items()]
    most = {head: _least_worth(head, substitution.surveyed) * min(len(terms), 2) for head, terms in doubted.items()}
    for measure in (substitution.changes_together, substitution.changes_alone):
        changes = zip(trials, measure(formulas, trials), strict=True)
        trials = [trial for trial, change in changes if change < most[trial.head]]
    failing = _failing(substitution, formulas, {head: formula for head, formula in trials if formula.terms})
    return {head: formula for head, formula in trials if head not in failing}


def _without(formulas: Formulas, head: Head, terms: Collection[Term]) -> Trial:
    formula = formulas.by_head[head]
    return Trial(head, formula.only([index for index, term in enumerate(formula.terms) if term not in terms]))


def _least_worth(head: Head, surveyed: Survey) -> float:
    least = max(_LEAST_OF_ITS_HEAD * surveyed.costs[head], _LEAST_OF_WHAT_HURTS * surveyed.threshold)
    return min(least, surveyed.threshold)
