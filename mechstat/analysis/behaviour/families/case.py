"""One verdict: every family fitted to one site's predictions in one group, and then judged."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from mechstat.analysis.behaviour.families import scaling, wording
from mechstat.analysis.behaviour.families.batch import Batch, Convex, Member, Unscaled, n_free
from mechstat.analysis.behaviour.families.context import CONTEXT, Swaps, are_unlike
from mechstat.analysis.behaviour.families.judging import Measure, judge
from mechstat.analysis.behaviour.families.scaling import SCALE, Scaled
from mechstat.analysis.behaviour.families.search import Objective
from mechstat.analysis.behaviour.families.uncertainty import estimates
from mechstat.core.errors import require
from mechstat.core.family import Family
from mechstat.core.outputs import Prediction
from mechstat.core.task import Task
from mechstat.subject.sites import Site


class Evidence(NamedTuple):
    batch: Batch
    predictions: Prediction


class Case:
    def __init__(
        self,
        task: Task,
        families: Sequence[Family],
        place: dict[str, Any],
        evidence: tuple[Evidence, Evidence],
        swaps: Swaps,
        site: Site | None,
    ) -> None:
        """`evidence` is that to fit on, and that to score on."""
        #: The site and the group, as columns of the table.
        self.place = place
        fitting, scoring = evidence
        found = {
            f.name: scaling.fitted(Objective(f, fitting.batch, task.output, fitting.predictions)) for f in families
        }
        self.objectives = {name: each.objective for name, each in found.items()}
        self.fits = {name: each.fits for name, each in found.items()}
        self.estimates = {name: estimates(*each) for name, each in found.items()}
        families = [objective.family for objective in self.objectives.values()]
        self.members, answers, parts = {}, {}, {}
        for family in families:
            values = {estimate.parameter: estimate.value for estimate in self.estimates[family.name]}
            self.members[family.name] = Member(task, family, values)
            answers[family.name] = scoring.batch.predict(family, values)
            require(not answers[family.name].isnan().any(), f"The family {family.name} gives NaN at {values}.")
            if isinstance(family, Convex):
                corners = (dict.fromkeys(values, 0.0) | {name: 1.0} for name in values if values[name] > 0)
                parts[family.name] = [scoring.batch.predict(family, corner) for corner in corners]
        # Of two with as many parameters, one that is an algorithm as it stands beats one that needs a factor.
        sizes = {family.name: (n_free(family), isinstance(family, Scaled)) for family in families}
        self.judgement = judge(task.output, scoring.predictions, answers, sizes, parts)

        #: How much of the output depends on the context: the model's, and that of each family that fits.
        self.context = swaps.share_of_model(site)
        fitting_members = {name: self.members[name] for name in self.judgement.fitting}
        self.contexts = swaps.shares_of_families(site, fitting_members, answers)
        unlike = {name: share for name, share in self.contexts.items() if are_unlike(share, self.context)}
        if unlike:
            self.judgement = judge(task.output, scoring.predictions, answers, sizes, parts, barred=unlike)
        self.descriptions = {family.name: wording.member(family, self.estimates[family.name]) for family in families}
        self.verdict = wording.verdict(self.judgement, self.descriptions, self.context, unlike)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Each has a `doubt` beside the table's columns."""
        for name, estimated in self.estimates.items():
            for metric, measure in self.judgement.measures[name].items():
                yield {"family": name, **self.place, "metric": metric, **measure._asdict()}
            family = self.members[name].family
            own = estimated[:-1] if isinstance(family, Scaled) else estimated
            for parameter, value, low, high, _ in own:
                measures = {"metric": "estimate", "value": value, "low": low, "high": high, "doubt": ""}
                yield {"family": name, "parameter": parameter, **self.place, **measures}
            if isinstance(family, Scaled | Unscaled):
                value, low, high = estimated[-1][1:4] if isinstance(family, Scaled) else (1.0, math.nan, math.nan)
                yield {"family": name, **self.place, "metric": SCALE.name, **Measure(value, low, high, "")._asdict()}
        yield {**self.place, "metric": CONTEXT.name, **self.context._asdict()}

    def context_rows(self) -> Iterator[dict[str, Any]]:
        for name, (value, low, high, _) in self.contexts.items():
            yield {"family": name, **self.place, "metric": CONTEXT.name, "value": value, "low": low, "high": high}

    def caveats(self) -> Iterator[dict[str, Any]]:
        for name, estimated in self.estimates.items():
            for each in (each for each in estimated if each.caveat):
                yield {"family": name, "parameter": each.parameter, **self.place, "caveat": each.caveat}

    def contests(self) -> Iterator[dict[str, Any]]:
        for rival, gap, _ in self.judgement.contests:
            measures = {"metric": "gap", "value": gap.value, "low": gap.low, "high": gap.high}
            yield {"family": rival, "best": self.judgement.best, **self.place, **measures}
