"""Where in the model does the answer become readable?"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.study import Study
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.readout.translators import fit_translators
from mechstat.core.episodes import Episodes
from mechstat.core.errors import choose
from mechstat.core.task import Task, predictors
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.subject.sites import Site
from mechstat.subject.subject import Subject


def logit_lens(
    model: Subject,
    task: Task,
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
    study = Study("logit_lens", model, task, n, seed, episodes, queries, by, default_n=4096)
    return _lens(study, _reference(task, reference), {}, "Logit lens")


def tuned_lens(
    model: Subject,
    task: Task,
    reference: str | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """The logit lens after an affine map per site, fitted on other episodes to match the model's output."""
    study = Study("tuned_lens", model, task, n, seed, episodes, queries, by, default_n=4096)
    return _lens(study, _reference(task, reference), fit_translators(study), "Tuned lens")


def _reference(task: Task, wanted: str | None) -> str:
    names = [*predictors(task), "targets", "model"]
    default = next(name for name in ("oracle", "bayes", "targets") if name in names)
    return default if wanted is None else choose("reference", wanted, names)


@torch.no_grad()
def _lens(study: Study, reference: str, translators: Mapping[Site, Callable[[Tensor], Tensor]], title: str) -> Result:
    model, output, tally = study.model, study.output, Tally(study)
    predictor = predictors(study.task).get(reference)
    for chunk in study.chunks():
        prediction, streams = model.capture(chunk.episodes, model.residual_sites())
        prediction, targets = study.finite(study.select(prediction)), study.select(chunk.episodes.targets)
        if predictor is None:
            truth = prediction if reference == "model" else output.encode(targets)
        else:
            truth = study.select(predictor(chunk.episodes))
        for site in model.residual_sites():
            resid = streams[site][:, study.layout.queries]
            reading = study.select(model.read_out(translators[site](resid) if site in translators else resid))
            distance = output.loss(reading, targets) if reference == "targets" else output.distance(truth, reading)
            at = {"site": str(site)}
            tally.correlations(chunk, at, truth, reading)
            tally.mean(chunk, at, "distance", distance)
            tally.count(chunk, at, "left_out", distance.isnan())

    line: dict[str, Any] = {"kind": "lines", "axes": ("site",), "axis_titles": ("residual stream, in forward order",)}
    views = {
        "correlation": Chart(
            **line,
            title=f"{title}: correlation with {reference}",
            caption="A rise marks the layer after which the readout can see the answer.",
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
    return study.result(tally.table(), views, reference=reference)
