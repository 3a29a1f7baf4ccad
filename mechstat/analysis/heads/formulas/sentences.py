"""A formula in a few words. A sentence is a claim about the head, so each has a formula that does just what it says."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import torch

from mechstat.analysis.heads.formulas.formula import Formula, Formulas, Term, product_of, term_name
from mechstat.analysis.heads.formulas.relations import Relation, run_of_matches
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.analysis.heads.formulas.substitution import Substitution
from mechstat.core.heads import Head
from mechstat.results.text import listed

# Doing what a sentence says must save this share of what the whole formula saves over even attention.
_ENOUGH = 0.5
_MOST_PHRASES, _MOST_QUALIFIED = 3, 1
_MORE_SO = "more so"
# A coefficient that leaves other sources no attention to speak of.
_SHARP = 30.0


class Sentence(NamedTuple):
    words: str
    formula: Formula


class Phrase(NamedTuple):
    words: str
    #: The terms that it stands for, by their places in the formula.
    indices: list[int]
    sought: bool
    #: What it seeks or avoids, before any qualifier.
    subject: str


def sentences(substitution: Substitution, formulas: Formulas) -> dict[Head, str]:
    """For each head, the shortest sentence that holds when it is put in the head's place, if there is one."""
    scene = formulas.scene(substitution.study.examples[: substitution.sample.chunk_size])
    most = {
        head: _ENOUGH * own.mean() + (1 - _ENOUGH) * substitution.even_costs[head].mean()
        for head, own in substitution.costs(formulas, formulas.by_head).items()
    }
    remaining = {head: candidates(formula, scene) for head, formula in formulas.by_head.items()}
    holding: dict[Head, str] = {}
    while tried := {head: each for head in remaining if head not in holding and (each := next(remaining[head], None))}:
        costs = substitution.costs(formulas, {head: sentence.formula for head, sentence in tried.items()})
        holding |= {head: tried[head].words for head, cost in costs.items() if cost.mean() <= most[head]}
    return holding


def candidates(formula: Formula, scene: Scene) -> Iterator[Sentence]:
    """From the shortest and boldest. The formula's terms stand in order of their worth."""
    phrases = list(_phrases(formula))
    # Which positions a head shuns says little of a head that also seeks something.
    leading = next(phrase for phrase in phrases if leading_term(formula) in phrase.indices)
    phrases.sort(key=lambda phrase: phrase is not leading)
    for count in range(1, min(len(phrases), _MOST_PHRASES) + 1):
        sought, avoided = ([phrase for phrase in phrases[:count] if phrase.sought == sign] for sign in (True, False))
        part = formula.only([index for phrase in (*sought, *avoided) for index in phrase.indices])
        if {phrase.subject for phrase in sought} & {phrase.subject for phrase in avoided}:
            return  # it would seem to contradict itself
        if sum(phrase.words != phrase.subject for phrase in phrases[:count]) > _MOST_QUALIFIED:
            return  # the formula itself is then easier to read
        if scene.mixing.linear:
            yield Sentence(_signed(sought, avoided), part)
        elif sought and all(_picks_out(term, scene) for term in part.terms):
            if len(sought) == 1:
                # What is avoided is avoided even where it is also sought.
                sharp = torch.where(part.coefficients > 0, _SHARP, -_SHARP * len(part.terms))
                yield Sentence(_worded("attends to", sought, avoided), Formula(part.terms, sharp))
            yield Sentence(_worded("favours", sought, avoided), part)
        else:
            yield Sentence(_worded("attends to" if len(sought) == 1 else "favours", sought, avoided), part)


def leading_term(formula: Formula) -> int:
    """The one that is worth most, passing over any that only says which positions the head shuns."""
    shunning = [
        coefficient < 0 and term[0].positional
        for coefficient, term in zip(formula.coefficients, formula.terms, strict=True)
    ]
    return shunning.index(False) if False in shunning else 0


def _phrases(formula: Formula) -> Iterator[Phrase]:
    terms, signs = formula.terms, (formula.coefficients > 0).tolist()
    favoured = {term_name(term): index for index, term in enumerate(terms) if signs[index]}
    weakenings = list(_weakenings(formula))
    worded: set[int] = set()
    for index, term in enumerate(terms):
        if index in worded:
            continue
        words, run = run_of_matches(term_name(term), favoured)
        parts, indices = _in_words(term), [index]
        if run:
            parts, indices = [words], [favoured[name] for name in run]
        elif pair := next((pair for pair in weakenings if index in pair and worded.isdisjoint(pair)), None):
            indices = list(pair)
            parts = [part.replace(_MORE_SO, "less so") for part in _in_words(terms[pair[1]])]
        worded.update(indices)
        subject, *conditions = parts
        words = f"{subject} ({', '.join(conditions)})" if conditions else subject
        yield Phrase(words, indices, signs[indices[0]], subject)


def _weakenings(formula: Formula) -> Iterator[tuple[int, int]]:
    """The places of a term, and of one that takes from it by degrees, as `-query * dest_log_norm` does from `query`."""
    for (first, plain), (second, scaled) in permutations(enumerate(formula.terms), 2):
        rest = tuple(relation for relation in scaled if not relation.qualifier.startswith(_MORE_SO))
        opposed = formula.coefficients[first] * formula.coefficients[second] < 0
        if opposed and rest == plain and len(scaled) == len(plain) + 1:
            yield first, second


def _in_words(term: Term) -> list[str]:
    first, *others = sorted(term, key=lambda relation: not relation.description)
    return [first.description, *map(_as_a_factor, others)]


def _as_a_factor(relation: Relation) -> str:
    return relation.qualifier or f"{'at' if relation.positional else 'if also'} {relation.description}"


def _picks_out(term: Term, scene: Scene) -> bool:
    """Whether it names some sources, and isn't a matter of degree."""
    if any(relation.via for relation in term):
        return False
    values = product_of(relation.values(scene, []) for relation in term)
    return bool(torch.isin(values, torch.tensor([-1.0, 0.0, 1.0], dtype=values.dtype)).all())


def _worded(verb: str, sought: Sequence[Phrase], avoided: Sequence[Phrase]) -> str:
    clauses = [f"{word} {_listed(phrases)}" for word, phrases in ((verb, sought), ("avoids", avoided)) if phrases]
    return ", and ".join(clauses)


def _signed(sought: Sequence[Phrase], avoided: Sequence[Phrase]) -> str:
    """Linear attention avoids nothing. It takes some sources' values away."""
    signs = (("adds weight to", sought), ("takes weight from", avoided))
    return ", and ".join(f"{verb} {_listed(phrases)}" for verb, phrases in signs if phrases)


def _listed(phrases: Sequence[Phrase]) -> str:
    return listed([phrase.words for phrase in phrases])
