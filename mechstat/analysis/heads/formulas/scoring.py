"""Proof by substitution: what the model's output loses, on held-out episodes, when formulas take its heads' places."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.replacements import means
from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.study import Study, checked
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.heads.formulas import values
from mechstat.analysis.heads.formulas.formula import Formulas, Patterns, as_edits, heads_of, term_name
from mechstat.analysis.heads.formulas.mlps import Mlps
from mechstat.analysis.heads.formulas.selection import Selection
from mechstat.analysis.heads.formulas.survey import Survey, costs, removing
from mechstat.core.heads import Head
from mechstat.stats.metrics import DISTANCE, FAITHFULNESS, NON_NEGATIVE, Metric, share_of_baseline
from mechstat.subject.edits import Edits, constants
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site

_FORMULA = replace(DISTANCE, description="How far the output moves when this head alone takes its formula.")
# Formulas miss on rare episodes, which a sample may lack.
_FAITHFULNESS = replace(FAITHFULNESS, doubts_each_term=True)
_UNIFORM = Metric("distance_uniform", bounds=NON_NEGATIVE, description="The control: the same with even attention.")
_MEAN = Metric("distance_mean", bounds=NON_NEGATIVE)
_PATTERN, _VALUE, _WITH_VALUES = map(
    share_of_baseline, ("pattern_explained", "value_explained", "faithfulness_with_values")
)
_WITHOUT_SINKS = replace(
    share_of_baseline("faithfulness_without_sinks"),
    description="Faithfulness against a baseline in which the sinks are removed, and only the other patterns even.",
)
IMPORTANCE = Metric("importance")

PerHead = Float[Tensor, "head episode"]


class Scoring:
    """The tally's cells are the heads, then each layer's terms, and last the model."""

    def __init__(
        self,
        study: Study,
        surveyed: Survey,
        selections: Mapping[Head, Selection],
        formulas: Formulas,
        maps: Mapping[Head, values.ValueMap] | None,
    ) -> None:
        self._study, self._surveyed, self._formulas, self._maps = study, surveyed, formulas, maps
        self._heads = heads_of(study.model)
        terms, self._shares = _shares_by_term(selections, self._heads)
        cells: list[dict[str, Any]] = [*(head._asdict() for head in self._heads), *terms, {}]
        self._of_heads, self._of_terms, self._of_model = slice(len(self._heads)), slice(len(self._heads), -1), [-1]
        self._mean_values = self._means_of_values() if maps else []
        self.tally = Tally(study, cells)
        longest = max((len(selection.nested) for selection in selections.values()), default=0)
        self._shorter = [_with_at_most(count, formulas, selections) for count in range(1, longest)]
        self.curve = Tally(study, [{"terms": count} for count in range(longest + 1)])

    @torch.no_grad()
    def run(self, mlps: Mlps) -> None:
        for chunk, activations in self._study.workers.stream(partial(self._add, mlps.sites), self._study.sample):
            mlps.add(chunk, activations)

    def _add(self, wanted: Sequence[Site], chunk: Chunk) -> tuple[Chunk, dict[Site, Tensor]]:
        """It returns the model's activations at the wanted sites, which spares the caller a run."""
        study, shape = self._study, self._study.model.shape
        sites = [*shape.sites("pattern"), *(shape.sites("v") if self._maps else ()), *wanted]
        base, scene = study.reruns(chunk.episodes, sites), self._formulas.scene(chunk.episodes)
        patterns, even = self._formulas.by_layer(scene), Formulas.even(study).by_layer(scene)
        edits, evened = (as_edits(study.model, "pattern", each) for each in (patterns, even))
        self._add_patterns(chunk, base, patterns, even)
        self._add_costs(chunk, base, edits, evened)
        baseline = self._distance(base, evened)
        shorter = [self._distance(base, each.edits(scene)) for each in self._shorter]
        curve = torch.stack([baseline, *shorter, self._distance(base, edits)] if self._formulas.by_head else [baseline])
        self.curve.against(chunk, _FAITHFULNESS, curve, baseline, self._surveyed.negligible)
        self.tally.against(chunk, _FAITHFULNESS, curve[-1:], baseline, self._surveyed.negligible, self._of_model)
        if self._surveyed.sinks:
            lower = self._distance(base, {**evened, **removing(self._surveyed.sinks, self._surveyed.means)})
            self.tally.against(chunk, _WITHOUT_SINKS, curve[-1:], lower, self._surveyed.negligible, self._of_model)
        if self._maps:
            computed = values.compute(self._maps, scene, patterns)
            self._add_values(chunk, base, computed.values, patterns)
            missed = self._distance(base, as_edits(study.model, "z", computed.results))[None]
            self.tally.against(chunk, _WITH_VALUES, missed, baseline, self._surveyed.negligible, self._of_model)
        return chunk, {site: base.activations[site] for site in wanted}

    def _distance(self, base: Reruns, edits: Edits) -> Float[Tensor, "episode query"]:
        return self._study.output.distance(checked(base.prediction), checked(base.edited(edits)))

    def _add_costs(self, chunk: Chunk, base: Reruns, edits: Edits, evened: Edits) -> None:
        study, alone = self._study, [[head] for head in self._heads]
        uniform = costs(study, base, alone, "pattern", evened)
        own = uniform.clone()
        # A head with no terms has even attention for its formula.
        fitted = [self._heads.index(head) for head in self._formulas.by_head]
        own[fitted] = costs(study, base, [alone[index] for index in fitted], "pattern", edits)
        self.tally.mean(chunk, _FORMULA, own, self._of_heads)
        self.tally.mean(chunk, _UNIFORM, uniform, self._of_heads)
        self.tally.mean(chunk, _MEAN, costs(study, base, alone, "z", constants(self._surveyed.means)), self._of_heads)
        if len(self._shares):
            self.tally.mean(chunk, IMPORTANCE, torch.tensordot(self._shares, uniform - own, 1), self._of_terms)

    def _add_patterns(self, chunk: Chunk, base: Reruns, patterns: Sequence[Patterns], even: Sequence[Patterns]) -> None:
        def divergence(layer: int, other: Patterns) -> PerHead:
            real = base.activations[Site("pattern", layer)].cpu().float()
            if self._study.mixing.linear:
                by_row = (real - other).square().sum(-1)
            else:
                by_row = (real * (real.clamp_min(1e-30).log() - other.clamp_min(1e-30).log())).sum(-1)
            return (by_row * self._surveyed.importance[layer]).sum(-1).T

        missed, whole = (torch.cat([divergence(*pair) for pair in enumerate(each)]) for each in (patterns, even))
        self._add_per_episode(chunk, _PATTERN, missed, whole, 1e-12 if self._study.mixing.linear else 1e-5)

    def _add_values(self, chunk: Chunk, base: Reruns, fitted: Sequence[Tensor], patterns: Sequence[Patterns]) -> None:
        def error(layer: int, other: Tensor) -> PerHead:
            real = base.activations[Site("v", layer)].cpu().float()
            importance = self._surveyed.importance[layer]
            weights = values.attention_received(importance, patterns[layer], self._study.mixing.linear)
            return ((real - other).square().sum(-1).mT * weights).sum(-1).T

        missed, whole = (torch.cat([error(*pair) for pair in enumerate(each)]) for each in (fitted, self._mean_values))
        self._add_per_episode(chunk, _VALUE, missed, whole, 1e-10)

    def _means_of_values(self) -> list[Float[Tensor, "1 1 head d_head"]]:
        """For each layer. Under a softmax, a head's mean result is the mean of the values that it attends to."""
        study, surveyed = self._study, self._surveyed
        if study.mixing.linear:
            by_site = means(study, study.model.shape.sites("v"), study.sample.n)
            return [by_site[site].cpu().float().mean(1, keepdim=True) for site in sorted(by_site)]
        results = (surveyed.means[site].cpu().float() for site in study.model.shape.sites("z"))
        pairs = zip(results, surveyed.importance, strict=True)
        return [(result * importance.T[..., None]).sum(1, keepdim=True) for result, importance in pairs]

    def _add_per_episode(
        self, chunk: Chunk, metric: Metric, missed: PerHead, whole: PerHead, negligible: float
    ) -> None:
        """These belong to a whole episode, and so are the same at each of its queries."""
        shape = (*missed.shape, len(self._study.grouping.queries))
        missed, whole = (each.double()[..., None].expand(shape) for each in (missed, whole))
        self.tally.against(chunk, metric, missed, whole, negligible, self._of_heads)


def _shares_by_term(
    selections: Mapping[Head, Selection], heads: Sequence[Head]
) -> tuple[list[dict[str, Any]], Float[Tensor, "term head"]]:
    """Each layer's terms, whichever heads have them, and their share in each head's formula."""
    shares: dict[tuple[int, str], Tensor] = defaultdict(lambda: torch.zeros(len(heads), dtype=torch.float64))
    for head, selection in selections.items():
        for term, share in zip(selection.nested[-1].terms, selection.shares, strict=True):
            shares[head.layer, term_name(term)][heads.index(head)] = share
    cells = [{"layer": layer, "term": name} for layer, name in shares]
    return cells, torch.stack(list(shares.values())) if shares else torch.zeros(0, len(heads))


def _with_at_most(count: int, formulas: Formulas, selections: Mapping[Head, Selection]) -> Formulas:
    shortened = {
        head: formula if len(formula.terms) <= count else selections[head].nested[count - 1]
        for head, formula in formulas.by_head.items()
    }
    return replace(formulas, by_head=shortened)
