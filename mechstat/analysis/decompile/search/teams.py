"""Which heads matter, and which of them act as one. A *team* is the heads of one gather."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE
from mechstat.analysis.decompile.patterns import divergence, even_scores
from mechstat.analysis.decompile.runaway import Damping
from mechstat.analysis.decompile.search.expressions import Expr, at, depth_of, relation, score_of
from mechstat.analysis.decompile.search.settings import SearchSettings
from mechstat.analysis.decompile.units import Unit, swapped_model
from mechstat.analysis.engine.sample import independent
from mechstat.analysis.engine.sensitivity import head_sensitivities
from mechstat.analysis.engine.study import Study, checked
from mechstat.core.heads import Head
from mechstat.core.outputs import PerQuery
from mechstat.programs.signature import Signature
from mechstat.subject.edits import constants
from mechstat.subject.sites import Site

Heads = tuple[Head, ...]

_FEWEST_EPISODES, _MOST_EPISODES = 32, 256
_NEAREST_OFFSETS, _MOST_PEAKS, _LEAST_PEAK = 4, 16, 0.25
# The share of a head's sensitivity below which a direction of its result is taken to carry nothing.
_FAINT = 1e-4
# In nats. It keeps a pattern that is all but even from counting without limit.
_NEARLY_EVEN = 0.003


@dataclass(frozen=True, eq=False)
class Team:
    score: Expr
    heads: Heads
    #: Of swapping it, in the output's distance.
    effect: float
    #: Whether even attention serves for all its heads.
    is_even: bool
    #: What a unit of its pattern's error adds to the loss.
    pattern_weight: float
    #: How much the output depends on it at each destination.
    importance: Float[Tensor, " dest"]
    #: From its heads' joined results to the directions that the output depends on, each scaled by how much.
    directions: Float[Tensor, "result direction"]
    #: The relations and destinations at which its mean pattern peaks, which a score may single out.
    relations: tuple[Expr, ...]
    destinations: tuple[Expr, ...]

    @property
    def layer(self) -> int:
        return self.heads[0].layer


class Survey:
    """What the model does when heads are swapped, or made to attend alike."""

    @torch.no_grad()
    def __init__(self, study: Study, signature: Signature, settings: SearchSettings) -> None:
        self.study, self.signature, self._settings, shape = study, signature, settings, study.model.shape
        wanted = settings.queries_surveyed // len(study.grouping.queries)
        n_episodes = min(_MOST_EPISODES, max(_FEWEST_EPISODES, wanted))
        self._sample = study.sample.for_fitting(n_episodes, "survey")
        self._chunks = list(self._sample.paired(independent(study.task)))
        self._predictions = [study.predict(chunk.episodes) for chunk in self._chunks]
        whole = torch.cat(self._predictions)
        #: d(model, best constant).
        self.spread = float(study.output.distance(whole, study.output.pooled_mean(whole)).mean()) + NEGLIGIBLE
        self.linear = study.mixing.linear

        layers = [[Head(layer, head) for head in range(shape.n_heads)] for layer in range(shape.n_layers)]
        alone = [(head,) for heads in layers for head in heads]
        distances = self._swap_distances([*alone, *map(tuple, layers)])
        self.damping = Damping.of(distances.values(), self.spread)
        self._effects = {heads: self.damping.effect(each) for heads, each in distances.items()}
        self.layer_effects = [self._effects[tuple(heads)] for heads in layers]
        self.total_effect = sum(self._effects[heads] for heads in alone) + NEGLIGIBLE
        least = settings.least_effect * self.total_effect
        kept = ([head for head in heads if self._effects[head,] > least] for heads in layers)
        groups = [self._merged(heads) for heads in kept if heads]
        distances = self._swap_distances([heads for of_layer in groups for heads in of_layer if len(heads) > 1])
        self._effects |= {heads: self.damping.effect(each) for heads, each in distances.items()}
        #: The count of layers that have teams.
        self.n_depths = len(groups)
        self._sensitivities = head_sensitivities(study, self._sample)
        self.teams = list(self._teams(groups))

    @torch.no_grad()
    def split(self, loose: Sequence[Team]) -> None:
        """Each head of these teams becomes a team of its own."""
        groups: list[list[Heads]] = [[] for _ in range(self.n_depths)]
        for team in self.teams:
            groups[depth_of(team.score)] += [(head,) for head in team.heads] if team in loose else [team.heads]
        self.teams = list(self._teams(groups))

    def effect_of(self, head: Head) -> float:
        return self._effects[head,]

    def _swap_distances(self, groups: Sequence[Heads]) -> dict[Heads, PerQuery]:
        study, units, distances = self.study, [Unit("", heads, ()) for heads in groups], []
        for chunk, prediction in zip(self._chunks, self._predictions, strict=True):
            donated = constants(study.capture(chunk.partners, study.model.shape.sites("z")).activations)
            swapped = swapped_model(study.reruns(chunk.episodes), donated, units)
            distances.append(study.output.distance(swapped, prediction))
        return dict(zip(groups, torch.cat(distances, 1), strict=True))

    def _cost_of_sharing(self, heads: Heads, even: bool = False) -> float:
        """How far the output moves when the heads all take their mean pattern, or even attention."""
        study, distances = self.study, []
        shared = study.mixing.even(heads[0].layer, study.layout.n_positions) if even else None
        edits = {Site("pattern", heads[0].layer): partial(_sharing, [head.head for head in heads], shared)}
        for chunk, prediction in zip(self._chunks, self._predictions, strict=True):
            edited = checked(study.model.run(chunk.episodes, edits, queries=study.queries))
            distances.append(study.output.distance(prediction, edited))
        return self.damping.effect(torch.cat(distances))

    def _strain(self, heads: Heads, even: bool = False) -> float:
        """The cost of sharing, as a share of what is tolerated."""
        effect = sum(self._effects[head,] for head in heads)
        return self._cost_of_sharing(heads, even) / (self._settings.merge_tolerance * effect)

    def _merged(self, heads: list[Head]) -> list[Heads]:
        even: Heads = ()
        for head in heads:
            if not self.linear and self._strain((head,), even=True) < 1:
                even += (head,)
        if len(even) < 2 or self._strain(even, even=True) >= 1:
            even = ()
        groups: list[Heads] = [(head,) for head in heads if head not in even]
        strains = {both: self._strain(both) for both in combinations([group[0] for group in groups], 2)}
        for both in sorted((both for both in strains if strains[both] < 1), key=strains.__getitem__):
            apart = [group for group in groups if not set(group) & set(both)]
            together = tuple(sorted(head for group in groups if group not in apart for head in group))
            if len(together) == 2 or self._strain(together) < 1:
                groups = [*apart, together]
        return sorted([*groups, even] if even else groups)

    def _teams(self, groups: list[list[Heads]]) -> Iterator[Team]:
        study, number = self.study, 0
        importances, sensitivities = self._sensitivities
        for depth, of_layer in enumerate(groups):
            site = Site("pattern", of_layer[0][0].layer)
            patterns = study.capture(self._chunks[0].episodes, [site], trim=False).activations[site].cpu().float()
            for heads in of_layer:
                indices = [head.head for head in heads]
                pattern, importance = patterns[:, indices].mean(1), importances[site.layer, indices].mean(0) + 1e-9
                cost_of_even = self._cost_of_sharing(heads, even=True)
                yield Team(
                    score_of(depth, number),
                    heads,
                    self._effects[heads],
                    cost_of_even < self._settings.merge_tolerance * sum(self._effects[head,] for head in heads),
                    # The root gives a minor head a say too.
                    (cost_of_even / self.total_effect) ** 0.5 / self._unevenness(site.layer, pattern, importance),
                    importance,
                    torch.block_diag(*(_directions(sensitivities[site.layer, index]) for index in indices)),
                    *self._peaks(pattern.mean(0).abs(), importance),
                )
                number += 1

    def _unevenness(
        self, layer: int, pattern: Float[Tensor, "episode dest source"], importance: Float[Tensor, " dest"]
    ) -> float:
        """The pattern's error under an empty score."""
        if self.linear:
            return float(pattern.square().sum(-1).mean(0) @ importance) + NEGLIGIBLE
        even = even_scores(self.study.mixing.visible(layer, pattern.shape[-1])).float()
        return float(divergence(pattern, even).mean(0) @ importance) + _NEARLY_EVEN

    def _peaks(
        self, mean: Float[Tensor, "dest source"], importance: Float[Tensor, " dest"]
    ) -> tuple[tuple[Expr, ...], tuple[Expr, ...]]:
        n_positions = len(mean)
        weights, sources = mean.max(-1)
        peaked = [dest for dest in importance.argsort(descending=True).tolist() if weights[dest] > _LEAST_PEAK]
        peaked = [dest for dest in peaked if importance[dest] > 0.1 / n_positions][:_MOST_PEAKS]
        weighted = mean * importance[:, None]
        by_offset = {k: float(weighted.diagonal(-k).sum()) for k in range(1 - n_positions, n_positions)}
        offsets = sorted(by_offset, key=by_offset.__getitem__, reverse=True)[:_NEAREST_OFFSETS]
        offsets += [*range(_NEAREST_OFFSETS), *(dest - int(sources[dest]) for dest in peaked)]
        relations = [relation("back", k) for k in dict.fromkeys(offsets) if by_offset.get(k)]
        relations += [relation("distance"), relation("log distance")]
        totals = Counter(dest + int(sources[dest]) for dest in peaked)
        relations += [relation("mirror", total) for total, count in totals.most_common(1) if count > 1]
        return tuple(relations), tuple(at(dest) for dest in peaked)


def _sharing(heads: list[int], shared: Tensor | None, pattern: Float[Tensor, "episode head dest source"]) -> Tensor:
    edited = pattern.clone()
    edited[:, heads] = pattern[:, heads].mean(1, keepdim=True) if shared is None else shared.to(pattern)
    return edited


def _directions(sensitivity: Float[Tensor, "d_head d_head"]) -> Float[Tensor, "d_head direction"]:
    values, vectors = torch.linalg.eigh(sensitivity)
    kept = values >= _FAINT * values.max()
    return vectors[:, kept] * values[kept].sqrt()
