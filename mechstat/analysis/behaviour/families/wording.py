"""A judgement in words."""

import math
from collections.abc import Mapping, Sequence

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE_SHARE, how_little
from mechstat.analysis.behaviour.families.batch import Convex
from mechstat.analysis.behaviour.families.judging import Contest, Judgement, Measure
from mechstat.analysis.behaviour.families.uncertainty import UNPINNED, Estimate
from mechstat.core.family import Family
from mechstat.results.text import listed, with_interval

# A blend's words leave out smaller weights than this.
_WORTH_NAMING = 0.02


def member(family: Family, estimates: Sequence[Estimate]) -> str:
    """Such as "ridge with penalty 0.26 [0.24, 0.28]"."""
    if isinstance(family, Convex):
        estimates = [each for each in estimates if each.value >= _WORTH_NAMING]
    parts = [_parameter(each, whole=each.parameter in family.choices) for each in estimates]
    return f"{family.name} with {listed(parts)}" if parts else family.name


def verdict(judgement: Judgement, members: Mapping[str, str], context: Measure, unlike: Mapping[str, Measure]) -> str:
    """`unlike` has the families that fit but depend on the context quite otherwise than the model, nearest first."""
    best, measures = judgement.best, judgement.measures
    share = measures[best or judgement.nearest]["explained"].value
    if math.isnan(share):
        return "None fits: the output hardly varies, with the context or otherwise, so there is nothing to explain."
    on_context = [*_dependence(context), *_ruled_out(judgement, unlike)]
    if best is None and unlike:
        return " ".join(["None fits.", *on_context])
    if best is None:
        return " ".join([f"None fits: the nearest, {judgement.nearest}, {how_little(share)}.", *on_context])
    clauses = [f"Nearest to {members[best]}, explaining {_percent(share)}"]
    if judgement.ties:
        clauses.append(f"on average, tied with {listed(judgement.ties)}")
    for name in [name for name in measures if name not in (best, *judgement.ties, *unlike)][:1]:
        than = "" if best == judgement.nearest else " than the closest of these"
        clauses.append(f"{name} is further{than} by {with_interval(*measures[name]['gap'][:3])}")
    # A tenth of the episodes may not tell apart two families that all of them have, which is no news.
    contests = [contest for contest in judgement.contests if contest.outcome or contest.rival in judgement.ties]
    return " ".join([f"{'; '.join(clauses)}.", *_contested(best, contests), *on_context])


def _dependence(context: Measure) -> list[str]:
    if math.isnan(context.value):
        return []
    if context.high < NEGLIGIBLE_SHARE:
        return ["The output doesn't depend on the context."]
    times = with_interval(*context[:3])
    return [f"Swapping the context alone gives {times} times the squared change of swapping the whole episode."]


def _ruled_out(judgement: Judgement, unlike: Mapping[str, Measure]) -> list[str]:
    if not unlike:
        return []
    nearest, *others = unlike
    explained = _percent(judgement.measures[nearest]["explained"].value)
    sentences = [
        f"That rules out {nearest}, though it explains {explained} on these episodes: swapping its own context "
        f"gives {unlike[nearest].value:.2f} times the squared change that a whole episode gives the model."
    ]
    return [*sentences, f"It also rules out {listed(others)}."] if others else sentences


def ranking(judgement: Judgement, members: Mapping[str, str], unit: str) -> list[str]:
    lines = [f"{'explained':>9}  {f'distance ({unit})':<32}family"]
    for name, measures in judgement.measures.items():
        share = measures["explained"].value
        explained = _percent(share) if share > 0 else "nothing"
        distance = measures["distance"]
        shown = with_interval(*distance[:3]) if distance.high < 1e6 else f"{distance.value:.3g}"
        lines.append(f"{explained:>9}  {shown:<32}{members[name]}")
    return lines


def _contested(best: str, contests: Sequence[Contest]) -> list[str]:
    if not contests:
        return []
    clauses = []
    for outcome, words in {1: f"{best} is nearer than", 0: f"{best} can't be told from"}.items():
        if rivals := [contest.rival for contest in contests if contest.outcome == outcome]:
            clauses.append(f"{words} {listed(rivals)}")
    for rival, gap, _ in (contest for contest in contests if contest.outcome < 0):
        clauses.append(f"{rival} is nearer than {best}, by {with_interval(-gap.value, -gap.high, -gap.low)}")
    return [f"On just the tenth of episodes where the two disagree most, {'; '.join(clauses)}."]


def _parameter(estimate: Estimate, whole: bool) -> str:
    name, value, low, high, caveat = estimate
    if caveat == UNPINNED:
        return f"{name} {UNPINNED} ({low:.3g} to {high:.3g})"
    if whole:
        number = f"{value}" if low == high else f"{value} [{low}, {high}]"
    else:
        number = f"{value:z.3g}" if caveat or high - low < 1e-3 * abs(value) else with_interval(value, low, high)
    return f"{name} {number} ({caveat})" if caveat else f"{name} {number}"


def _percent(share: float) -> str:
    return f"{share:.1%}" if share > 0.99 else f"{share:.0%}"
