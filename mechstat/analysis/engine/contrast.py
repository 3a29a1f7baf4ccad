"""What the patching methods share: a pair of runs, and how far a patch moves one towards the other."""

import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from mechstat.analysis.engine.answers import largest
from mechstat.analysis.engine.sample import Chunk
from mechstat.analysis.engine.scatter import Scatter
from mechstat.analysis.engine.study import Predictions, Study, checked
from mechstat.analysis.engine.tally import Cells, Coordinates, Tally
from mechstat.analysis.engine.task_functions import offered
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose
from mechstat.core.outputs import Prediction
from mechstat.core.task import Counterfactual, predictors
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.metrics import Metric, root_mean_square
from mechstat.subject.edits import Edits, constants
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site

#: A name from `task.counterfactuals()`, such a function, or the episodes to pair with `episodes=`.
Partners = str | Counterfactual | Episodes | None
Direction = Literal["noising", "denoising"]

RECOVERED = Metric("recovered")
_RMS_CHANGE, _SLOPE_ON_BAYES = root_mean_square("rms_change"), Metric("slope_on_bayes")
_MODEL, _BAYES = [0], [1]
# A change of output this small, relative to the output, is float32 rounding.
_ROUNDING = 1e-5


def without_rounding(change: Prediction, output: Prediction) -> Prediction:
    """Where the output didn't move, its rounding must not count as a change to divide by."""
    change = change.where(change.isfinite(), math.nan)
    rounding = _ROUNDING * output.nan_to_num(0, 0, 0).abs().max().item()
    return change.masked_fill(change.abs().amax(-1, keepdim=True) <= rounding, 0)


class Pair(NamedTuple):
    chunk: Chunk
    #: The run to patch.
    base: Reruns
    #: The other run's activations.
    donated: dict[Site, Tensor]
    #: The other run's output less the base's.
    change: Prediction

    @property
    def replacements(self) -> Edits:
        return constants(self.donated)


class Contrast:
    """`cells` are the coordinates of the patches to be recorded."""

    def __init__(
        self, study: Study, cells: Sequence[Coordinates], counterfactual: Partners, direction: Direction
    ) -> None:
        self.study = study
        self.direction = choose("direction", direction, ("noising", "denoising"))
        self.name, partners = offered(study.task, "counterfactuals", counterfactual)
        self._sample = study.sample.paired(partners)
        self._bayes = predictors(study.task).get("bayes")
        self.tally = Tally(study, cells)
        self._effects = Tally(study, [{"predictor": "model"}, {"predictor": "bayes"}])
        self._scatter = Scatter(study)

    @torch.no_grad()
    def pairs(self, sites: Collection[Site], base_sites: Collection[Site] = ()) -> Iterator[Pair]:
        """Each chunk's two runs, with replacements at `sites` and the base's activations at `base_sites`."""
        study = self.study
        for chunk in self._sample:
            patched, donor = chunk.episodes, chunk.partners
            if self.direction == "denoising":
                patched, donor = donor, patched
            base, donated = study.reruns(patched, base_sites), study.capture(donor, sites)
            change = study.output.centre(checked(donated.prediction) - checked(base.prediction))
            change = without_rounding(change, base.prediction)
            self._effects.mean_square(chunk, _RMS_CHANGE, change[None], _MODEL)
            self._set_beside_bayes(chunk, patched, donor, change)
            yield Pair(chunk, base, donated.activations, change)

    def moved(self, pair: Pair, patched: Predictions) -> Predictions:
        return self.study.output.centre(checked(patched - pair.base.prediction))

    def record(self, pair: Pair, cells: Cells, patched: Predictions) -> None:
        moved = self.moved(pair, patched)
        self.tally.slope(pair.chunk, RECOVERED, moved, pair.change, cells)
        self.tally.mean_square(pair.chunk, _RMS_CHANGE, moved, cells)

    def _set_beside_bayes(self, chunk: Chunk, patched: Episodes, donor: Episodes, change: Prediction) -> None:
        if self._bayes is None:
            return
        before, after = self.study.at_queries(self._bayes(patched)), self.study.at_queries(self._bayes(donor))
        ideal = without_rounding(self.study.output.centre(after - before), before)
        self._effects.mean_square(chunk, _RMS_CHANGE, ideal[None], _BAYES)
        self._effects.slope(chunk, _SLOPE_ON_BAYES, change[None], ideal, _MODEL)
        self._scatter.add("effect", chunk, ideal, change)

    def result(self, views: dict[str, Chart], **meta: Any) -> Result:
        study, effect = self.study, self._effects.table()
        size = effect[effect["metric"] == "rms_change"].groupby("predictor")["value"].max()
        unmoved = bool(size["model"] == 0)
        if unmoved:
            study.note(f"{self.name} leaves the model's output unmoved, so `recovered` is undefined.")
        elif "bayes" in size and not study.grouping.by:
            study.note(
                f"{self.name} moves the model's {study.output.quantity} by {size['model']:.3g} "
                f"and Bayes's by {size['bayes']:.3g} (root mean square)."
            )
        points = self._scatter.tables()
        if points:
            quantity = study.output.quantity
            views["effect"] = Chart(
                kind="scatter",
                title=f"The effect of {self.name}",
                caption="On the dotted line, of slope 1, the model responds as Bayes does. The solid line is the fit.",
                diagonal=True,
                source="scatter_effect",
                axes=("x", "y"),
                axis_titles=(f"change in Bayes ({quantity})", f"change in the model ({quantity})"),
            )
        meta |= {"counterfactual": self.name, "direction": self.direction, "unmoved": unmoved}
        table = self.tally.table()
        return study.result(table, views, {"effect": effect, **points}, **meta, answer=largest(table, RECOVERED.name))
