"""What the patching methods share: a pair of runs, and how far a patch moves one towards the other."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from mechstat.analysis.engine.records import name_of
from mechstat.analysis.engine.scatter import Scatter
from mechstat.analysis.engine.study import Chunk, Source, Study
from mechstat.analysis.engine.tally import Coordinates, Tally
from mechstat.core.errors import choose
from mechstat.core.outputs import Prediction
from mechstat.core.task import predictors
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats import intervals
from mechstat.subject.sites import Site
from mechstat.transformer.reruns import Reruns, reruns

Direction = Literal["noising", "denoising"]

# A change of output this small, relative to the output, is float32 rounding.
_ROUNDING = 1e-5


def without_rounding(change: Prediction, output: Prediction) -> Prediction:
    """Where the output didn't move, its rounding must not count as a change to divide by."""
    rounding = _ROUNDING * output.nan_to_num(0, 0, 0).abs().max().item()
    return change.masked_fill(change.abs().amax(-1, keepdim=True) <= rounding, 0)


class Pair(NamedTuple):
    chunk: Chunk
    #: The run to patch.
    base: Reruns
    #: The other run's activations.
    replacements: Mapping[Site, Tensor]
    #: The other run's output less the base's.
    change: Prediction


class Contrast:
    def __init__(self, study: Study, counterfactual: Source, direction: Direction) -> None:
        self.study, self.name = study, name_of(counterfactual)
        self.direction = choose("direction", direction, ("noising", "denoising"))
        self.chunks = study.pairs(counterfactual)
        self._bayes = predictors(study.task).get("bayes")
        self.tally, self._effects, self._scatter = Tally(study), Tally(study), Scatter(study)

    @torch.no_grad()
    def run(self, chunk: Chunk, sites: Iterable[Site], base_sites: Iterable[Site] = ()) -> Pair:
        study = self.study
        patched, donor = (chunk.episodes, chunk.source)[:: 1 if self.direction == "noising" else -1]
        base = reruns(study.model, patched, base_sites)
        prediction, replacements = study.model.capture(donor, sites)
        before = self.centred(base.prediction)
        change = without_rounding(self.centred(prediction) - before, base.prediction)
        self._effects.rms(chunk, {"predictor": "model"}, "rms_change", change)
        if self._bayes is not None:
            answer = study.select(self._bayes(patched))
            ideal = study.output.centre(study.select(self._bayes(donor)) - answer)
            ideal = without_rounding(ideal.where(ideal.isfinite(), math.nan), answer)
            self._effects.rms(chunk, {"predictor": "bayes"}, "rms_change", ideal)
            self._effects.projection(chunk, {"predictor": "model"}, "slope_on_bayes", change, ideal)
            self._scatter.add("effect", chunk, ideal, change)
        return Pair(chunk, base, replacements, change)

    def centred(self, prediction: Prediction) -> Prediction:
        return self.study.output.centre(self.study.finite(self.study.select(prediction)))

    def record(self, pair: Pair, at: Coordinates, patched: Prediction) -> None:
        moved = self.centred(patched - pair.base.prediction)
        self.recovered(pair, at, "recovered", (moved * pair.change).sum(-1))
        self.tally.rms(pair.chunk, at, "rms_change", moved)

    def recovered(self, pair: Pair, at: Coordinates, metric: str, projected: Tensor) -> None:
        """`projected` is (p - b) · (s - b) per query, or summed over queries in its first column."""
        self.tally.add(
            pair.chunk, at, metric, intervals.ratio, torch.stack([projected, pair.change.square().sum(-1)], -1)
        )

    def result(self, views: dict[str, Chart], **meta: Any) -> Result:
        study, effect = self.study, self._effects.table()
        size = effect[effect["metric"] == "rms_change"].groupby("predictor")["value"].max()
        unmoved = bool(size["model"] == 0)
        if unmoved:
            study.notes.append(f"{self.name} leaves the model's output unmoved, so `recovered` is undefined.")
        elif "bayes" in size and not study.by:
            study.notes.append(
                f"{self.name} moves the model's {study.output.quantity} by {size['model']:.3g} "
                f"and Bayes's by {size['bayes']:.3g} (root mean square)."
            )
        points = self._scatter.tables()
        if points:
            quantity = study.output.quantity
            views["effect"] = Chart(
                kind="scatter",
                title=f"The effect of {self.name}",
                caption="A slope of 1 means that the model responds to the change as Bayes does.",
                source="scatter_effect",
                axes=("x", "y"),
                axis_titles=(f"change in Bayes ({quantity})", f"change in the model ({quantity})"),
            )
        meta |= {"counterfactual": self.name, "direction": self.direction, "unmoved": unmoved}
        return study.result(self.tally.table(), views, {"effect": effect, **points}, **meta)
