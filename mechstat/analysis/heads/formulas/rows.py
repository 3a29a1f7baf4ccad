"""A sample of the rows of a layer's patterns, with every relation's value along them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechstat.analysis.engine.sample import Chunk, Sample
from mechstat.analysis.engine.study import Study
from mechstat.analysis.heads.formulas.formula import Formulas, Term
from mechstat.analysis.heads.formulas.relations import Relation
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.heads import Head
from mechstat.core.randomness import rng_for
from mechstat.stats.row_regression import LinearRegression, RowRegression, SoftmaxRegression
from mechstat.subject.sites import Site

# The numbers in one relation's rows set the cost of a fit. There is a budget for one head, and one for all.
_MOST_NUMBERS, _NUMBERS_IN_ALL, _FEWEST_ROWS = 100_000, 900_000, 512


@dataclass(frozen=True)
class Rows:
    relations: dict[Relation, Float[Tensor, "row source"]]
    patterns: Float[Tensor, "row head source"]
    allowed: Bool[Tensor, "row source"]
    #: Each row's importance to each head, over its chance of being drawn.
    weights: Float[Tensor, "row head"]
    episodes: Int[Tensor, " row"]
    linear: bool

    def regression(self, head: Head) -> RowRegression:
        kind = LinearRegression if self.linear else SoftmaxRegression
        return kind(self.patterns[:, head.head].contiguous(), self.allowed, self.weights[:, head.head])

    def terms(self, terms: Sequence[Term]) -> Float[Tensor, "term row source"]:
        values = self.patterns.new_empty(len(terms), *self.allowed.shape)
        for product, (first, *others) in zip(values, terms, strict=True):
            product.copy_(self.relations[first])
            for factor in others:
                product *= self.relations[factor]
        return values


@torch.no_grad()
def draw_rows(
    study: Study, sample: Sample, surveyed: Survey, formulas: Formulas, wanted: Mapping[int, Sequence[Relation]]
) -> dict[int, Rows]:
    """For each layer in `wanted`, with those relations. Rows are drawn as often as they matter."""
    numbers = min(_MOST_NUMBERS, _NUMBERS_IN_ALL // len(surveyed.costs))
    n_rows = max(_FEWEST_ROWS, numbers // study.layout.n_positions)
    chances = {layer: _chances(surveyed, layer) for layer in wanted}
    needed = {relation for relations in wanted.values() for relation in relations}

    def of(chunk: Chunk) -> dict[int, Rows]:
        scene, rng = formulas.scene(chunk.episodes), rng_for(sample.seed, f"{sample.purpose} rows", chunk.span.start)
        captured = study.activations(chunk.episodes, [Site("pattern", layer) for layer in wanted])
        earlier = formulas.by_layer(scene, max(wanted)) if any(relation.via for relation in needed) else []
        values = {relation: relation.values(scene, earlier) for relation in needed}
        whole, by_layer = (len(scene), *scene.distance.shape), {}
        for layer, chance in chances.items():
            per_episode = min(math.ceil(n_rows / sample.n), math.ceil(1 / chance.square().sum()))
            episode = torch.arange(len(scene)).repeat_interleave(per_episode)
            dest = torch.from_numpy(rng.choice(len(chance), len(episode), p=chance.numpy()))
            relations = {relation: values[relation].expand(whole)[episode, dest].float() for relation in wanted[layer]}
            patterns = captured[Site("pattern", layer)].cpu().float()[episode, :, dest]
            weights = (surveyed.importance[layer].T[dest] / chance[dest, None]).float()
            allowed, indices = scene.visible(layer)[dest], episode + chunk.span.start
            by_layer[layer] = Rows(relations, patterns, allowed, weights, indices, study.mixing.linear)
        return by_layer

    parts = study.workers.map(of, sample)
    return {layer: _joined([part[layer] for part in parts]) for layer in wanted}


def _chances(surveyed: Survey, layer: int) -> Float[Tensor, " dest"]:
    importance = (
        surveyed.importance[layer, [head.head for head in surveyed.costs if head.layer == layer]].double().sum(0)
    )
    # A saturated output has no gradient, and then every row is as good as another.
    importance = importance if importance.any() else torch.ones_like(importance)
    return importance / importance.sum()


def _joined(parts: Sequence[Rows]) -> Rows:
    relations = {relation: torch.cat([part.relations[relation] for part in parts]) for relation in parts[0].relations}
    names = ("patterns", "allowed", "weights", "episodes")
    others = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
    return Rows(relations, **others, linear=parts[0].linear)
