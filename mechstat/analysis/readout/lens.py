"""Where in the model does the answer become readable?"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import pandas as pd
import torch

from mechstat.analysis.engine.bayes_checks import BayesChecks
from mechstat.analysis.engine.correlating import needs_probabilities
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.study import Request, Study, checked, task_of
from mechstat.analysis.engine.tally import ALL_CELLS, Tally
from mechstat.analysis.readout.translators import Translator, fit_translators, read
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose
from mechstat.core.queries import Queries
from mechstat.core.task import Task, predictors
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.results.text import first_value
from mechstat.stats.metrics import DISTANCE, LEFT_OUT
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject

# The lens is said to read the answer from the first site after which it keeps this share of its last value.
_READABLE = 0.9


@entry_point
def logit_lens(
    model: Subject,
    task: Task | None = None,
    reference: str | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Read the residual stream at each site through the model's own final norm and readout.

    Args:
        reference: What the readings are compared with: "oracle", "bayes" or "targets" (by default the first
            that the task has), an estimator's name, or "model" for the model's own output.
    """
    task = task_of(model, task)
    study = Study("logit_lens", model, task, Request(n, seed, episodes, queries, by), default_n=4096)
    return _lens(study, _reference(task, reference), {}, "Logit lens")


@entry_point
def tuned_lens(
    model: Subject,
    task: Task | None = None,
    reference: str | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The logit lens after an affine map per site, fitted on other episodes to match the model's output.

    `fitted[site]` is that site's map, and its `predict(episodes)` is the lens's reading there.
    """
    task = task_of(model, task)
    study = Study("tuned_lens", model, task, Request(n, seed, episodes, queries, by), default_n=4096)
    chosen = _reference(task, reference)
    return _lens(study, chosen, fit_translators(study, study.model.shape.residual_sites()), "Tuned lens")


def _reference(task: Task, wanted: str | None) -> str:
    names = [*predictors(task), "targets", "model"]
    default = next(name for name in ("oracle", "bayes", "targets") if name in names)
    return default if wanted is None else choose("reference", wanted, names)


@torch.no_grad()
def _lens(study: Study, reference: str, translators: Mapping[Site, Translator], title: str) -> Result:
    output, sites = study.output, study.model.shape.residual_sites()
    tally, predictor = Tally(study, [{"site": str(site)} for site in sites]), predictors(study.task).get(reference)
    unbounded = predictor is not None and needs_probabilities(study, reference, predictor)
    checks = BayesChecks(study)
    for chunk in study.sample:
        prediction, readings = read(study.model, chunk.episodes, study.queries, {s: translators.get(s) for s in sites})
        prediction, readings = checked(prediction), readings.cpu().double()
        if reference == "targets":
            truth = output.encode(study.at_queries(chunk.episodes.targets))
            distance = study.scores(readings, chunk.episodes)["loss"]
        else:
            truth = prediction if predictor is None else study.at_queries(predictor(chunk.episodes))
            distance = output.distance(truth, readings)
        checks.add(chunk, prediction, truth if reference == "bayes" else None)
        tally.correlations(chunk, truth, readings, on_probabilities=ALL_CELLS if unbounded else None)
        tally.mean(chunk, DISTANCE, distance)
        tally.count(chunk, LEFT_OUT, distance.isnan())
    checks.finish()

    line: dict[str, Any] = {"kind": "lines", "axes": ("site",), "axis_titles": ("residual stream, in forward order",)}
    views = {
        "correlation": Chart(
            **line,
            title=f"{title}: correlation with {reference}",
            caption="A site is before a layer (pre), after its attention (mid) or after all of it (post).",
            metrics=("pearson", "spearman"),
            value_title="correlation",
            baseline=(0, 0),
        ),
        "distance": Chart(
            **line,
            title=f"{title}: distance from {reference}",
            caption="Unlike a correlation, this also asks that the reading has the right scale.",
            metrics=("distance",),
            value_title=f"distance ({output.unit})",
        ),
    }
    fitted = {str(site): translator for site, translator in translators.items()}
    table = tally.table()
    answer = "" if study.grouping.by else " ".join(_where_readable(table[table["metric"] == "pearson"], reference))
    return study.result(table, views, fitted=fitted or None, reference=reference, answer=answer)


def _where_readable(correlations: pd.DataFrame, reference: str) -> Iterator[str]:
    values, last = correlations["value"], correlations["value"].iloc[-1]
    if math.isnan(last):
        yield f"The answer is readable nowhere: the output, or {reference}, doesn't vary."
        return
    if not correlations["low"].iloc[-1] > 0:
        at_the_output = first_value(correlations.tail(1))
        yield f"The answer is readable nowhere: even the output's correlation with {reference} is {at_the_output}."
        return
    short = (~(values >= _READABLE * last)).to_numpy().nonzero()[0]
    first = short[-1] + 1 if len(short) else 0
    before = values.iloc[first - 1]
    rise = f", from {before:z.2f} at the site before" if first and not math.isnan(before) else ""
    site, reached = correlations["site"].iloc[first], first_value(correlations[first:])
    if first == len(values) - 1:
        yield f"The lens reaches the output's correlation with {reference}, {reached}, only at the last site{rise}."
    else:
        yield f"The lens reads about all that the output has from {site} on, where its correlation with {reference}"
        yield f"reaches {reached}{rise}. From there it stays above {_READABLE:.0%} of its value at the output."
        yield f"At the output it is {last:.2f}."
    rises = values.diff().fillna(0).to_numpy()
    if (steepest := int(rises.argmax())) not in (0, first):
        yield f"It rises most at {correlations['site'].iloc[steepest]}, by {rises[steepest]:.2f}."
