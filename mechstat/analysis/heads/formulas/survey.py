"""A first look at a model: which heads' patterns matter, and at which positions."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE, NEGLIGIBLE_SHARE, best_constant
from mechstat.analysis.engine.replacements import means
from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.sensitivity import head_sensitivities
from mechstat.analysis.engine.study import Study, checked
from mechstat.analysis.heads.formulas.formula import Formulas, heads_of
from mechstat.analysis.heads.formulas.prerequisites import Skill, skill
from mechstat.core.episodes import Episodes, concatenate
from mechstat.core.heads import Head
from mechstat.subject.edits import Edits, Region, confined, constants
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site

#: A change hurts if it costs this share of what even attention in every head costs.
HURTS = 0.002
# In a model that has learned nothing, a change must cost this share of a constant's loss to count.
_RANDOM_EFFECT = 0.01
# A head is a sink if removing it costs under this share of what even attention in it does. Sinks flatter faithfulness
# if its baseline falls below the second share of itself once they are removed.
_SINK, _FLATTERED = 0.25, 0.8


@dataclass(frozen=True)
class Survey:
    #: d(model, every pattern even, and any sinks removed), the distance that can't be told from none, and that past
    #: which a change hurts.
    cost_of_even: float
    negligible: float
    threshold: float
    #: For each head whose pattern matters, what even attention in its place costs.
    costs: Mapping[Head, float]
    #: For those in which it costs that only once others are even too, the heads whose patterns don't matter.
    backups: Mapping[Head, Sequence[Head]]
    #: Heads that write little as they are, and much under even attention. Empty unless they flatter faithfulness.
    sinks: Sequence[Head]
    #: The heads whose patterns matter, and the ones whose mean ablation hurts.
    useful: Collection[Head]
    #: Each layer's mean `z`.
    means: Mapping[Site, Tensor]
    skill: Skill
    #: How much the output depends on each head's result at each position. A head's sum to 1.
    importance: Float[Tensor, "layer head dest"]
    #: The second moment of the output's gradient in each head's result.
    sensitivity: Float[Tensor, "layer head d_head d_head"]


@torch.no_grad()
def survey(study: Study, sample: Sample) -> Survey:
    heads, even = heads_of(study.model), Formulas.even(study)
    episodes = concatenate([chunk.episodes for chunk in sample])
    prediction = study.predict(episodes)
    cost_of_even = float(study.output.distance(prediction, checked(study.at_queries(even.predict(episodes)))).mean())
    spread = float(study.output.distance(best_constant(prediction), prediction).mean())
    learned = skill(study, sample)
    # Random weights move the output a little, and formulas can follow that without there being anything to tell.
    negligible = NEGLIGIBLE + (
        NEGLIGIBLE_SHARE * spread if learned.beats_a_constant else _RANDOM_EFFECT * learned.constant_loss
    )

    mean_z = means(study, study.model.shape.sites("z"), sample.n)
    evening = _Trial(study, sample, "pattern", lambda some: even.edits(even.scene(some)))
    removal = _Trial(study, sample, "z", lambda some: constants(mean_z))
    if_even, if_removed = evening.alone(heads), removal.alone(heads)
    suspects = [head for head in heads if max(negligible, if_removed[head] / _SINK) < if_even[head]]
    sinks, cost_of_even = _sinks(partial(_cost_without, study, sample, mean_z), suspects, cost_of_even)

    threshold = max(HURTS * cost_of_even, negligible)
    evened = evening.hurting(if_even, threshold)
    others = [head for head in heads if head not in evened]
    backups = {head: others for head in evened if if_even[head] <= threshold}
    useful = {*evened, *removal.hurting({head: if_removed[head] for head in others}, threshold)}
    importance, sensitivity = head_sensitivities(study, sample)
    return Survey(
        cost_of_even, negligible, threshold, evened, backups, sinks, useful, mean_z, learned, importance, sensitivity
    )


def removing(heads: Sequence[Head], mean_z: Mapping[Site, Tensor]) -> Edits:
    return confined(constants(mean_z), [Region.of_head(Site("z", layer), head) for layer, head in heads])


def _sinks(
    cost_without: Callable[[Sequence[Head]], float], suspects: list[Head], cost_of_even: float
) -> tuple[list[Head], float]:
    """Those of the suspects that inflate the cost of even attention in every head, and that cost without them."""
    lowest = cost_without(suspects) if suspects else cost_of_even
    if lowest >= _FLATTERED * cost_of_even:
        return [], cost_of_even
    sinks, cost = suspects, lowest
    for head in suspects:
        rest = [other for other in sinks if other != head]
        if rest and (of_rest := cost_without(rest)) < min(lowest / _FLATTERED, _FLATTERED * cost_of_even):
            sinks, cost = rest, of_rest
    return sinks, cost


def _cost_without(study: Study, sample: Sample, mean_z: Mapping[Site, Tensor], sinks: Sequence[Head]) -> float:
    """With the sinks removed, and every other pattern even."""
    even, distances = Formulas.even(study), []
    for chunk in sample:
        base = study.reruns(chunk.episodes)
        changed = base.edited({**even.edits(even.scene(chunk.episodes)), **removing(sinks, mean_z)})
        distances.append(study.output.distance(checked(base.prediction), checked(changed)))
    return float(torch.cat(distances).mean())


def costs(
    study: Study, base: Reruns, groups: Sequence[Sequence[Head]], kind: str, edits: Edits
) -> Float[Tensor, "group episode query"]:
    """The distance from the model when only one group of heads takes the edits, for each group."""
    prediction = checked(base.prediction)
    distances = torch.zeros(len(groups), *prediction.shape[:2], dtype=torch.float64)
    patches = [[Region.of_head(Site(kind, layer), head) for layer, head in group] for group in groups]
    for indices, patched in base.patched(patches, edits):
        distances[indices] = study.output.distance(prediction, checked(patched))
    return distances


@dataclass(frozen=True)
class _Trial:
    """One kind of change to heads."""

    study: Study
    sample: Sample
    kind: str
    edits: Callable[[Episodes], Edits]

    def alone(self, heads: Sequence[Head]) -> dict[Head, float]:
        return dict(zip(heads, self._costs([[head] for head in heads]).tolist(), strict=True))

    def hurting(self, alone: Mapping[Head, float], threshold: float) -> dict[Head, float]:
        """The heads in which the change hurts, and by how much, given what it costs in each alone."""
        hurt = {head: cost for head, cost in alone.items() if cost > threshold}
        # Heads that back each other up cost nothing one by one, so the rest are changed one after another.
        while len(rest := sorted((head for head in alone if head not in hurt), key=alone.__getitem__)) > 1:
            added = self._costs([rest[: count + 1] for count in range(len(rest))]).diff(prepend=torch.zeros(1))
            backups = {head: cost for head, cost in zip(rest, added.tolist(), strict=True) if cost > 2 * threshold}
            if not backups:
                break
            hurt |= backups
        return hurt

    def _costs(self, groups: Sequence[Sequence[Head]]) -> Float[Tensor, " group"]:
        study, batches = self.study, (chunk.episodes for chunk in self.sample)
        if not groups:
            return torch.zeros(0)
        parts = study.workers.map(
            lambda some: costs(study, study.reruns(some), groups, self.kind, self.edits(some)), batches
        )
        return torch.cat(parts, 1).mean((1, 2))
