"""The scores of a program against a model: on its output, under swaps, and on its patterns."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE
from mechstat.analysis.decompile.baseline import BestConstants
from mechstat.analysis.decompile.patterns import HeadPatterns, divergence, weights_of
from mechstat.analysis.decompile.units import layers_of, swapped_model, units_of
from mechstat.analysis.engine.sample import Chunk, independent
from mechstat.analysis.engine.study import Study, checked
from mechstat.analysis.engine.tally import Tally
from mechstat.core.outputs import Prediction
from mechstat.core.task import predictors
from mechstat.programs.listing import Listing
from mechstat.programs.running import EVERY_EPISODE, Run, Setting
from mechstat.stats import intervals
from mechstat.stats.metrics import AT_MOST_ONE, NON_NEGATIVE, Metric, share_of_baseline
from mechstat.subject.edits import constants
from mechstat.subject.sites import Site

EXPLAINED, INTERCHANGE, BY_LAYER = map(share_of_baseline, ("explained", "interchange", "interchange_by_layer"))
SHARE = share_of_baseline("share")
EFFECT = Metric("effect", bounds=NON_NEGATIVE, description="How far swapping this unit moves the model's output.")
MISSED = Metric(
    "missed",
    bounds=NON_NEGATIVE,
    description="What is left of that, once the program's change is added. It is larger if that change is astray.",
)
FROM_BAYES = Metric("distance_from_bayes", bounds=NON_NEGATIVE)
MODEL_FROM_BAYES = Metric("model_distance_from_bayes", bounds=NON_NEGATIVE)
PATTERN = share_of_baseline("pattern_explained")
#: Of the terms (real · own, real · real, own · own): the share explained at the best scale.
_SIGNED_PATTERN = Metric(
    PATTERN.name, intervals.Smooth(lambda totals: totals[..., 0] ** 2 / (totals[..., 1] * totals[..., 2])), AT_MOST_ONE
)
# In nats. A pattern this near to even attention has nothing to explain.
_NEARLY_EVEN = 1e-5

PerUnit = Float[Tensor, "unit episode query"]


class Proof:
    """The first cell of `tally` is the whole program, and the others are its units."""

    def __init__(self, study: Study, listing: Listing, patterns: HeadPatterns | None) -> None:
        self._study, self._listing, self._patterns = study, listing, patterns
        self.units, self._layers = units_of(listing, study.model.shape), layers_of(listing, study.model.shape)
        cells: list[dict[str, Any]] = [{}, *({"unit": unit.name} for unit in self.units)]
        self.tally = Tally(study, cells)
        self.by_layer = Tally(study, [{"layer": layer} for layer in range(len(self._layers))])
        #: `explained` against the one constant of the whole sample, which no sum over groups gives.
        self.overall = Tally(study, [{}])
        #: d(model, best constant).
        self.spread = 0.0
        self._bayes = predictors(study.task).get("bayes")

    @torch.no_grad()
    def run(self) -> None:
        study, patterns = self._study, self._patterns
        best, results = BestConstants(study), study.model.shape.sites("z")
        for chunk in study.sample.paired(independent(study.task)):
            base = study.reruns(chunk.episodes, patterns.sites if patterns else ())
            donated = constants(study.capture(chunk.partners, results).activations)
            run = Run.of(Setting.of(self._listing, chunk.episodes, study.queries), keep_scores=bool(patterns))
            donor = Run.of(Setting.of(self._listing, chunk.partners, study.queries))
            model = checked(base.prediction)

            self.spread += float(study.output.distance(model, best.overall).mean(1).sum()) / study.sample.n
            self._add_outputs(chunk, model, run.checked_output(), best)
            swapped = swapped_model(base, donated, [*self.units, *self._layers])
            self._add_swaps(chunk, model, swapped, self._changes(run, donor))
            if patterns:
                self._add_patterns(chunk, patterns, run, base.activations)

    def _add_outputs(self, chunk: Chunk, model: Prediction, program: Prediction, best: BestConstants) -> None:
        study, distance = self._study, self._study.output.distance
        missed = distance(model, program)[None]
        self.tally.against(chunk, EXPLAINED, missed, distance(model, best.of_groups(chunk.episodes)), NEGLIGIBLE, [0])
        self.overall.against(chunk, EXPLAINED, missed, distance(model, best.overall), NEGLIGIBLE)
        if self._bayes is not None:
            bayes = study.at_queries(self._bayes(chunk.episodes))
            self.tally.mean(chunk, FROM_BAYES, distance(bayes, program)[None], [0])
            self.tally.mean(chunk, MODEL_FROM_BAYES, distance(bayes, model)[None], [0])

    def _changes(self, run: Run, donor: Run) -> Float[Tensor, "unit episode query out"]:
        """What swapping does to the program's output, for each unit and then each layer."""
        swaps = [unit.gathers for unit in (*self.units, *self._layers)]
        outputs = {
            gathers: run.swapped(donor, dict.fromkeys(gathers, EVERY_EPISODE)).checked_output()
            for gathers in set(swaps)
        }
        return torch.stack([outputs[gathers] for gathers in swaps]) - run.output

    def _add_swaps(self, chunk: Chunk, model: Prediction, swapped: Tensor, changes: Tensor) -> None:
        distance, sizes = self._study.output.distance, [len(self.units), len(self._layers)]
        effect_of_units, effect_of_layers = distance(swapped, model).split(sizes)
        missed_of_units, missed_of_layers = distance(swapped, model + changes).split(sizes)
        for metric, missed, effect in (
            (INTERCHANGE, missed_of_units, effect_of_units),
            (BY_LAYER, missed_of_layers, effect_of_layers),
        ):
            self.tally.against(chunk, metric, missed.sum(0, keepdim=True), effect.sum(0), NEGLIGIBLE, [0])
        _add_each(self.tally, chunk, missed_of_units, effect_of_units, slice(1, None))
        _add_each(self.by_layer, chunk, missed_of_layers, effect_of_layers, slice(None))

    def _add_patterns(self, chunk: Chunk, patterns: HeadPatterns, run: Run, activations: Mapping[Site, Tensor]) -> None:
        """They are of whole episodes, and so are shared out evenly among the queries."""
        setting, shape = run.setting, (1, len(chunk.episodes), len(self._study.grouping.queries))
        for cell, unit in enumerate(self.units, 1):
            for gather in unit.gathers:
                real, scores = patterns.mean(gather, setting, activations).double(), run.scores[gather]
                weights = patterns.row_weights(gather, setting)
                if patterns.by_cosine(gather):
                    own = weights_of(gather, scores).expand_as(real)
                    terms = torch.stack([real * own, real * real, own * own], -1).sum(2).mT @ weights
                    self.tally.add(chunk, _SIGNED_PATTERN, terms[None, :, None].expand(*shape, -1), [cell])
                    continue
                missed, whole = (
                    (divergence(real, each) @ weights)[None, :, None].expand(shape)
                    for each in (scores, patterns.even(gather, setting))
                )
                self.tally.against(chunk, PATTERN, missed, whole, _NEARLY_EVEN, [cell])


def _add_each(tally: Tally, chunk: Chunk, missed: PerUnit, effect: PerUnit, cells: slice) -> None:
    tally.mean(chunk, EFFECT, effect, cells)
    tally.mean(chunk, MISSED, missed, cells)
    tally.against(chunk, SHARE, missed, effect, NEGLIGIBLE, cells)
