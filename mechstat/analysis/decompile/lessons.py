"""What the model does on some episodes, clean and swapped, kept so that a fit need not run it again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import NEGLIGIBLE, NEGLIGIBLE_SHARE
from mechstat.analysis.decompile.patterns import HeadPatterns
from mechstat.analysis.decompile.runaway import Damping
from mechstat.analysis.decompile.settings import TuningSettings
from mechstat.analysis.decompile.units import Unit, layers_of, swapped_model, units_of
from mechstat.analysis.engine.sample import Chunk, Sample, independent
from mechstat.analysis.engine.study import Study, checked
from mechstat.core.episodes import Episodes
from mechstat.core.outputs import Prediction
from mechstat.core.randomness import rng_for
from mechstat.programs.listing import Gather, Listing
from mechstat.programs.running import Setting, Swaps
from mechstat.subject.edits import constants
from mechstat.subject.sites import Site

_EPISODES_SURVEYED = 128
# Shared out evenly, so that a unit with no effect is swapped too: its gather must have none either.
_ODDS_OF_ALL_ALIKE = 0.1


class SwappedOutput(NamedTuple):
    """Each episode has had a unit of its own swapped."""

    swaps: Swaps
    output: Prediction
    #: Under these, the mean distance estimates what the two interchange scores miss, added together.
    weights: Float[Tensor, " episode"]


class PatternRows(NamedTuple):
    #: Among the rows at which the program computes the gather.
    rows: Int[Tensor, "episode row"]
    real: Float[Tensor, "episode row source"]
    by_cosine: bool


@dataclass(frozen=True)
class Lesson:
    episodes: Episodes
    donors: Episodes
    output: Prediction
    #: Under it, the mean distance estimates what `explained` misses.
    weight: float
    swapped: Sequence[SwappedOutput]
    patterns: Mapping[Gather, PatternRows]


class Teacher:
    """Makes lessons. It first surveys the model, so that units with larger effects are swapped more often."""

    @torch.no_grad()
    def __init__(self, study: Study, listing: Listing, patterns: HeadPatterns | None, settings: TuningSettings) -> None:
        self._study, self._listing, self._patterns, self._settings = study, listing, patterns, settings
        shape = study.model.shape
        units, layers = units_of(listing, shape), layers_of(listing, shape)
        candidates = [*units, *layers]
        self._spread, distances = _survey(study, candidates)
        self._damping = Damping.of(distances, self._spread)
        effects = torch.tensor([self._damping.effect(each) for each in distances], dtype=torch.float64)
        # Each effect counts against the sum of its own kind, which is its score's denominator.
        floor = NEGLIGIBLE_SHARE * self._spread
        by_kind = effects.split([len(units), len(layers)])
        denominators = torch.cat([(each.sum() + floor).expand_as(each) for each in by_kind])
        # No constant bears on a unit with no gather, so only the others are swapped.
        bound = [index for index, unit in enumerate(candidates) if unit.gathers]
        odds = (effects / denominators)[bound].sqrt() + _ODDS_OF_ALL_ALIKE / len(candidates)
        self._units, self._chances = [candidates[index] for index in bound], odds / odds.sum()
        self._weights = 1 / (denominators[bound] * self._chances * settings.swaps_per_episode)

    @torch.no_grad()
    def lessons(self, sample: Sample) -> Iterator[Lesson]:
        study, results = self._study, self._study.model.shape.sites("z")
        for chunk in sample.paired(independent(study.task)):
            rng = rng_for(sample.seed, f"{sample.purpose} swaps", chunk.span.start)
            output, activations = study.capture(chunk.episodes, self._patterns.sites if self._patterns else ())
            swapped = []
            if self._units:
                donated = study.capture(chunk.partners, results).activations
                swapped = [self._swapped(chunk, output, donated, rng) for _ in range(self._settings.swaps_per_episode)]
            rows = dict(self._pattern_rows(chunk, activations, rng))
            yield Lesson(chunk.episodes, chunk.partners, checked(output).float(), 1 / self._spread, swapped, rows)

    def _swapped(
        self, chunk: Chunk, clean: Prediction, donated: Mapping[Site, Tensor], rng: np.random.Generator
    ) -> SwappedOutput:
        study, n = self._study, len(chunk.episodes)
        drawn = torch.from_numpy(rng.choice(len(self._units), n, p=self._chances.numpy()))
        chosen = torch.zeros(study.model.shape.n_layers, n, study.model.shape.n_heads, dtype=torch.bool)
        for index, unit in enumerate(self._units):
            for layer, head in unit.heads:
                chosen[layer, :, head] |= drawn == index
        edits = {site: Taking(z, chosen[site.layer]) for site, z in donated.items()}
        output = checked(study.model.run(chunk.episodes, edits, queries=study.queries, trim=True))
        weights = self._weights[drawn] * self._damping.weights(study.output.distance(output, checked(clean)))
        swaps = {gather: chosen[gather.heads[0].layer, :, gather.heads[0].head] for gather in self._listing.bound}
        return SwappedOutput(swaps, output.float(), weights.float())

    def _pattern_rows(
        self, chunk: Chunk, activations: Mapping[Site, Tensor], rng: np.random.Generator
    ) -> Iterator[tuple[Gather, PatternRows]]:
        if self._patterns is None:
            return
        setting = Setting.of(self._listing, chunk.episodes[:1], self._study.queries)
        for gather in self._listing.bound:
            weights = self._patterns.row_weights(gather, setting)
            shape = (len(chunk.episodes), min(self._settings.rows_per_pattern, len(weights)))
            rows = torch.from_numpy(rng.choice(len(weights), shape, p=weights.numpy()))
            real = self._patterns.mean(gather, setting, activations).take_along_dim(rows[..., None], 1)
            yield gather, PatternRows(rows, real.float(), self._patterns.by_cosine(gather))


@dataclass(frozen=True, eq=False)
class Taking:
    """An edit of `z` in which each episode takes other heads from its donor."""

    donated: Float[Tensor, "episode position head d_head"]
    chosen: Bool[Tensor, "episode head"]

    def __call__(self, z: Tensor) -> Tensor:
        return self.donated.where(self.chosen[:, None, :, None].to(z.device), z)


def _survey(study: Study, units: Sequence[Unit]) -> tuple[float, Float[Tensor, "unit episode query"]]:
    """d(model, best constant), and how far swapping each unit moves the output."""
    output, predictions, effects = study.output, [], []
    for chunk in study.sample.for_fitting(_EPISODES_SURVEYED, "effects").paired(independent(study.task)):
        base = study.reruns(chunk.episodes)
        donated = constants(study.capture(chunk.partners, study.model.shape.sites("z")).activations)
        predictions.append(checked(base.prediction))
        effects.append(output.distance(swapped_model(base, donated, units), predictions[-1]))
    whole = torch.cat(predictions)
    spread = output.distance(whole, output.pooled_mean(whole)).mean()
    return float(spread) + NEGLIGIBLE, torch.cat(effects, 1)
