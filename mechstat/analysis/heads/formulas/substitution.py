"""What becomes of the model's output when one head takes some formula."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.engine.sample import Sample
from mechstat.analysis.engine.study import Study, checked
from mechstat.analysis.heads.formulas.formula import Formula, Formulas, Patterns, as_edits
from mechstat.analysis.heads.formulas.scene import Scene
from mechstat.analysis.heads.formulas.survey import Survey
from mechstat.core.heads import Head
from mechstat.core.outputs import Prediction
from mechstat.subject.edits import Region, constants
from mechstat.subject.reruns import Reruns
from mechstat.subject.sites import Site

# A close call is decided on this many times the episodes.
_CLOSER_LOOK = 4


class Trial(NamedTuple):
    head: Head
    formula: Formula


class _Comparison(NamedTuple):
    #: None stands for the model as it is.
    before: Trial | None
    after: Trial


class _Batch(NamedTuple):
    base: Reruns
    scene: Scene
    #: Of the formulas that a trial may build on.
    patterns: list[Patterns]


@dataclass(frozen=True)
class Substitution:
    """Trials on one sample.

    A head is tried *alone*, with the others as they are but for any that back it up, or *together* with the others'
    formulas. It takes both to see a term's worth, since a head that only steers later patterns does nothing together.
    """

    study: Study
    surveyed: Survey
    sample: Sample
    _recent: dict[Formulas, list[_Batch]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def even_costs(self) -> dict[Head, Float[Tensor, " episode"]]:
        return self.costs(Formulas.even(self.study), dict.fromkeys(self.surveyed.costs, Formula()))

    @torch.no_grad()
    def costs(self, formulas: Formulas, tried: Mapping[Head, Formula]) -> dict[Head, Float[Tensor, " episode"]]:
        """The distance from the model, with each of these heads tried alone."""
        comparisons = [_Comparison(None, Trial(head, formula)) for head, formula in tried.items()]
        return dict(zip(tried, self._distances(formulas, comparisons, self._alone), strict=True))

    @torch.no_grad()
    def changes_alone(self, formulas: Formulas, trials: Sequence[Trial]) -> list[float]:
        """How far the output moves when each trial takes the place of its head's formula."""
        comparisons = [_Comparison(Trial(trial.head, formulas.by_head[trial.head]), trial) for trial in trials]
        return [float(each.mean()) for each in self._distances(formulas, comparisons, self._alone)]

    @torch.no_grad()
    def changes_together(self, formulas: Formulas, trials: Sequence[Trial]) -> list[float]:
        if not trials:
            return []
        unchanged = Trial(trials[0].head, formulas.by_head[trials[0].head])
        comparisons = [_Comparison(unchanged, trial) for trial in trials]
        distances = self._distances(formulas, comparisons, partial(self._together, formulas))
        return [float(each.mean()) for each in distances]

    def _distances(
        self, formulas: Formulas, comparisons: Sequence[_Comparison], run: Callable[[_Batch, Trial], Prediction]
    ) -> list[Float[Tensor, " episode"]]:
        if not comparisons:
            return []
        workers, distance = self.study.workers, self.study.output.distance
        references = list(dict.fromkeys(each.before for each in comparisons if each.before))

        def on(batch: _Batch) -> list[Float[Tensor, " episode"]]:
            predictions = workers.map(partial(run, batch), references)
            before: dict[Trial | None, Prediction] = dict(zip(references, predictions, strict=True))
            before[None] = checked(batch.base.prediction)
            return workers.map(lambda each: distance(before[each.before], run(batch, each.after)).mean(1), comparisons)

        by_batch = [on(batch) for batch in self._batches(formulas)]
        return [torch.cat(parts) for parts in zip(*by_batch, strict=True)]

    def _batches(self, formulas: Formulas) -> list[_Batch]:
        """Several trials in a row build on the same formulas, so the last ones' patterns are kept."""

        def batch(run: tuple[Reruns, Scene]) -> _Batch:
            return _Batch(*run, formulas.by_layer(run[1]))

        if formulas not in self._recent:
            self._recent.clear()
            self._recent[formulas] = self.study.workers.map(batch, self._clean_runs)
        return self._recent[formulas]

    @cached_property
    def _clean_runs(self) -> list[tuple[Reruns, Scene]]:
        scene_of = Formulas.even(self.study).scene
        return [(self.study.reruns(chunk.episodes), scene_of(chunk.episodes)) for chunk in self.sample]

    @cached_property
    def closer_look(self) -> "Substitution":
        """The same on more episodes."""
        return replace(self, sample=self.sample.for_fitting(_CLOSER_LOOK * self.sample.n, "close calls"))

    def _alone(self, batch: _Batch, trial: Trial) -> Prediction:
        # The heads that back this one up have no formulas, so their patterns in the batch are even.
        heads = [trial.head, *self.surveyed.backups.get(trial.head, ())]
        if len(heads) > 1:
            patterns = dict(enumerate(_with_trial(batch, trial)))
        else:
            # Every head is given it, which takes no copy, and the region keeps it to this one.
            patterns = {trial.head.layer: trial.formula.pattern(batch.scene, trial.head.layer, batch.patterns)[:, None]}
        like = self.study.model.backend.parameter
        edits = constants({Site("pattern", head.layer): patterns[head.layer].to(like) for head in heads})
        regions = [Region.of_head(Site("pattern", layer), head) for layer, head in heads]
        (patched,) = batch.base.patched([regions], edits)
        return checked(patched.predictions[0])

    def _together(self, formulas: Formulas, batch: _Batch, trial: Trial) -> Prediction:
        if any(relation.via == trial.head for formula in formulas.by_head.values() for relation in formula.relations):
            edits = formulas.changed({trial.head: trial.formula}).edits(batch.scene)
        else:
            edits = as_edits(self.study.model, "pattern", _with_trial(batch, trial))
        return checked(batch.base.edited(edits))


def _with_trial(batch: _Batch, trial: Trial) -> list[Patterns]:
    patterns, (layer, head) = list(batch.patterns), trial.head
    patterns[layer] = patterns[layer].clone()
    patterns[layer][:, head] = trial.formula.pattern(batch.scene, layer, batch.patterns)
    return patterns
