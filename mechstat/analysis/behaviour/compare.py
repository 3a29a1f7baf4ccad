"""Which known algorithm does the model's output resemble?"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import FITS, explained, how_little
from mechstat.analysis.engine.answering import require_answers
from mechstat.analysis.engine.bayes_checks import BayesChecks
from mechstat.analysis.engine.correlating import needs_probabilities
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By, Group
from mechstat.analysis.engine.records import tidy
from mechstat.analysis.engine.scatter import Scatter
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, choose, require
from mechstat.core.outputs import Prediction
from mechstat.core.queries import Queries
from mechstat.core.task import Predictor, Task, predictors, shape_checked
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.results.text import label
from mechstat.stats.metrics import DISTANCE, GAP, LEFT_OUT
from mechstat.subject.subject import Subject

_NEARER_IN_PART = "nearer where it answers"
_MOST_KEPT = 2**22


@entry_point
def compare(
    model: Subject | Predictor,
    task: Task | None = None,
    estimators: str | Sequence[str] | Mapping[str, Predictor] | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The `distance` from each estimator to the model, and their `pearson` and `spearman` correlations.

    The distance is KL(estimator, model) in nats, or the squared error. `gap` is its excess over the nearest
    estimator's, with a paired interval, and `data["ranking"]` says which gaps are real. `meta["verdicts"]` names
    the nearest, or says that none fits.

    Args:
        estimators: Names from the task (by default the oracle, Bayes and all its estimators), or a dict of
            your own functions from episodes to predictions. Where the output has classes, "uniform" is a name too.
    """
    task = task_of(model, task)
    study = Study("compare", model, task, Request(n, seed, episodes, queries, by), default_n=4096)
    rivals = _rivals(task, estimators)
    if isinstance(estimators, Mapping):
        for name, estimator in estimators.items():
            require_answers(f"The estimator {name}", estimator, task, study.grouping.queries)
    uses_bayes = "bayes" in rivals and not isinstance(estimators, Mapping)
    tally, scatter = Tally(study, [{"estimator": name} for name in rivals]), Scatter(study)
    distances = torch.empty(len(rivals), study.sample.n, len(study.grouping.queries))
    exact = [(index, name) for index, name in enumerate(rivals) if name in ("oracle", "bayes")]
    unbounded = [index for index, name in exact if needs_probabilities(study, name, rivals[name])]
    checks, bayes = BayesChecks(study), list(rivals).index("bayes") if uses_bayes else None
    # Enough of the model's predictions to tell whether any estimator fits.
    shape = (len(study.grouping.queries), task.output.width)
    kept = torch.empty(min(study.sample.n, max(256, _MOST_KEPT // math.prod(shape))), *shape, dtype=torch.float64)
    for chunk in study.sample:
        prediction = study.predict(chunk.episodes)
        answers = torch.stack([study.at_queries(predict(chunk.episodes)) for predict in rivals.values()])
        distance = task.output.distance(answers, prediction)
        distances[:, chunk.span] = distance
        tally.mean(chunk, DISTANCE, distance)
        kept[chunk.span] = prediction[: len(kept[chunk.span])]
        checks.add(chunk, prediction, None if bayes is None else answers[bayes])
        tally.correlations(chunk, answers, prediction, on_probabilities=unbounded)
        tally.count(chunk, LEFT_OUT, distance.isnan())
        for name, answer in zip(rivals, answers, strict=True):
            scatter.add(name, chunk, *task.output.paired(answer, prediction))

    checks.finish()
    ranking, verdicts, fits = _ranking(study, tally.groups(), dict(zip(rivals, distances, strict=True)), kept)
    table = pd.concat([tally.table(), ranking.drop(columns=["rank", "verdict"])], ignore_index=True)
    points = scatter.tables()
    return study.result(table, _views(task, points), {"ranking": ranking, **points}, verdicts=verdicts, fits=fits)


def _rivals(task: Task, wanted: str | Sequence[str] | Mapping[str, Predictor] | None) -> dict[str, Predictor]:
    require(not callable(wanted), "Name your own estimator in a dict, as in {'mine': function}.")
    if isinstance(wanted, Mapping):
        rivals = {name: shape_checked(task, name, function) for name, function in wanted.items()}
    else:
        rivals = predictors(task)
        if wanted is not None:
            if task.output.has_logits:
                rivals = {"uniform": partial(_uniform, task), **rivals}
            names = [choose("estimator", name, rivals) for name in ([wanted] if isinstance(wanted, str) else wanted)]
            rivals = {name: rivals[name] for name in names}
    if not rivals:
        raise Unavailable(
            f"There is nothing to compare with. Give {type(task).__name__} an oracle, bayes or estimators."
        )
    return rivals


def _uniform(task: Task, episodes: Episodes) -> Prediction:
    """Every outcome is equally likely, whatever the context."""
    return torch.zeros(*episodes.targets.shape, task.output.width, dtype=torch.float64)


def _ranking(
    study: Study, groups: Sequence[Group], distances: Mapping[str, Tensor], predictions: Prediction
) -> tuple[pd.DataFrame, list[str], bool]:
    """The estimators in order within each group, a sentence on each that pools its queries, and whether all fit."""
    rows, verdicts, fits = [], [], True
    for group in groups:
        ranked = _ranked({name: values[group.episodes, group.queries].double() for name, values in distances.items()})
        rows += [{"estimator": row["estimator"], **group.coordinates, **row} for row in ranked]
        answering = [row for row in ranked if row["verdict"] != "no answer"]
        if len(answering) > 1 and "query" not in group.coordinates:
            place, nearest = label(group.coordinates), ranked[0]["estimator"]
            first = group.episodes[group.episodes < len(predictions)]
            share = explained(study.output, distances[nearest][first].double(), predictions[first])
            verdict = _verdict(answering, place)
            study.note(verdict)
            if share < FITS:
                fits = False
                verdict = (
                    f"{f'For {place}, none' if place else 'None'} fits: the nearest, {nearest}, {how_little(share)}."
                )
                study.note(verdict)
            verdicts.append(verdict)
    doubts = [row.pop("doubt") for row in rows]
    ranking = tidy(rows)
    study.doubt(ranking.drop(columns=["rank", "verdict"]), doubts)
    return ranking, verdicts, fits


def _ranked(distances: Mapping[str, Tensor]) -> list[dict[str, Any]]:
    """Two estimators are compared on the queries that both answer, so skipping hard ones gains nothing."""
    nearest = min(distances, key=lambda name: (_worst_gap(name, distances), int(distances[name].isnan().sum())))
    gaps = torch.stack([distance - distances[nearest] for distance in distances.values()], 1)
    terms = torch.stack([gaps.nansum(-1), (~gaps.isnan()).sum(-1)], -1)
    rows = []
    for name, (value, low, high), doubt in zip(distances, GAP.estimate(terms).tolist(), GAP.doubts(terms), strict=True):
        if name == nearest:
            verdict = "nearest"
        elif math.isnan(value):
            verdict = "no answer"
        elif value < 0:
            verdict = _NEARER_IN_PART
        else:
            verdict = "further" if low > 0 or value == math.inf else "indistinguishable"
        measures = {"metric": "gap", "value": value, "low": low, "high": high}
        rows.append({"estimator": name, "verdict": verdict, **measures, "doubt": "" if name == nearest else doubt})
    rows.sort(key=lambda row: (row["verdict"] != "nearest", row["verdict"] == "no answer", row["value"]))
    return [{"rank": rank, **row} for rank, row in enumerate(rows, 1)]


def _worst_gap(name: str, distances: Mapping[str, Tensor]) -> float:
    """0 if no rival is nearer. On different queries, estimators can beat each other in a circle, and then none is 0."""
    gaps = [float((distances[name] - other).nanmean()) for other in distances.values()]
    return max((gap for gap in gaps if not math.isnan(gap)), default=math.inf)


def _verdict(ranked: Sequence[Mapping[str, Any]], group: str) -> str:
    if partly := [row["estimator"] for row in ranked if row["verdict"] == _NEARER_IN_PART]:
        opening = f"For {group}, no" if group else "No"
        return (
            f"{opening} estimator is nearest throughout. {ranked[0]['estimator']} loses least, but is behind "
            f"{', '.join(partly)} on the queries that both answer."
        )
    tied = [row["estimator"] for row in ranked if row["verdict"] == "indistinguishable"]
    rest = f"indistinguishable from {', '.join(tied)}" if tied else f"clearly ahead of {ranked[1]['estimator']}"
    opening = f"For {group}, the" if group else "The"
    return f"{opening} nearest estimator is {ranked[0]['estimator']}, {rest}."


def _views(task: Task, points: Mapping[str, pd.DataFrame]) -> dict[str, Chart]:
    quantity = task.output.quantity
    views = {
        "distance": Chart(
            kind="dots",
            title="Distance from each estimator",
            caption="Smaller means that the model's predictions are more like this estimator's.",
            metrics=("distance",),
            value_title=f"distance ({task.output.unit})",
            axes=("estimator",),
            log=True,
        ),
        "correlation": Chart(
            kind="dots",
            title="Correlation with each estimator",
            caption="Spearman near 1 with a lower Pearson means the same ordering on a different scale.",
            metrics=("pearson", "spearman"),
            value_title="correlation",
            axes=("estimator",),
        ),
    }
    for source in points:
        name = source.removeprefix("scatter_")
        views[source] = Chart(
            kind="scatter",
            title=f"The model against {name}",
            caption="A dot per output, with their least-squares line. A tight cloud means the same statistic.",
            source=source,
            axes=("x", "y"),
            axis_titles=(f"{name} ({quantity})", f"model ({quantity})"),
        )
    return views
