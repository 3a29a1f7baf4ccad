"""How does the model weigh simple against complex hypotheses, and under which prior would Bayes do so?"""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.behaviour.adequacy import FITS, how_little
from mechstat.analysis.behaviour.implied_prior import implied_prior
from mechstat.analysis.engine.bayes_checks import BayesChecks
from mechstat.analysis.engine.entry_point import entry_point
from mechstat.analysis.engine.grouping import By
from mechstat.analysis.engine.records import tidy
from mechstat.analysis.engine.study import Request, Study, task_of
from mechstat.analysis.engine.tally import Tally
from mechstat.analysis.engine.task_functions import checked_mixture
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, require
from mechstat.core.queries import Queries
from mechstat.core.task import Predictor, Task, log_posterior
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.results.text import label
from mechstat.stats.intervals import Smooth
from mechstat.stats.metrics import SHARE, Metric
from mechstat.subject.subject import Subject

Candidates = Float[Tensor, "episode query hypothesis out"]

_BINS = 10


@entry_point
def occam(
    model: Subject | Predictor,
    task: Task | None = None,
    *,
    n: int | None = None,
    seed: int = 0,
    episodes: Episodes | None = None,
    queries: Queries = None,
    by: By = None,
) -> Result:
    """Fit the model's prediction as a weighted mean of the hypotheses' own predictions.

    `weight` is the least-squares weight on each hypothesis, and `bayes_weight` the same fit to exact Bayes.
    `prior` is the prior under which Bayes comes nearest to the model, beside the `task_prior`.
    `data["curve"]` repeats the fit within bins of the exact posterior. `meta["verdicts"]` says if no prior fits.
    """
    task = task_of(model, task)
    study = Study("occam", model, task, Request(n, seed, episodes, queries, by), default_n=8192)
    names, prior = checked_mixture(task, study.example)[:2]
    if len(names) < 2:
        raise Unavailable(f"{task} has one hypothesis, so there is nothing to weigh. Pass a task that mixes several.")
    tally = Tally(study, [{"hypothesis": name} for name in names])
    curve = Tally(study, [{"hypothesis": name, "bin": index} for name in names for index in range(_BINS)])
    kept, checks, mean_posterior = [], BayesChecks(study), torch.zeros_like(prior)
    for chunk in study.sample:
        mixture = checked_mixture(task, chunk.episodes)
        candidates = task.output.expectation(study.at_queries(mixture.predictions))
        log_evidence = study.at_queries(mixture.log_evidence)
        prediction = study.predict(chunk.episodes)
        observed = task.output.expectation(prediction)
        require(not observed.isnan().any(), "occam needs an answer to every query. Leave some out with queries=.")
        checks.add(chunk, prediction)
        posterior = study.at_queries(log_posterior(mixture)).exp()
        mean_posterior = mean_posterior + posterior.mean(1).sum(0) / study.sample.n
        bayes = (posterior[..., None] * candidates).sum(2)
        bins = (posterior * _BINS).long().clamp(max=_BINS - 1)
        for name, output in {"weight": observed, "bayes_weight": bayes}.items():
            metric, terms = _weight(name, len(names)), _normal_equations(candidates, output)
            tally.add(chunk, metric, terms)
            if not study.grouping.by_query:
                binned = einsum(terms, F.one_hot(bins, _BINS).double(), "h e q term, e q h bin -> h bin e term")
                curve.add(chunk, metric, binned.flatten(0, 1)[:, :, None])
        kept.append((observed, candidates, log_evidence))

    observed, candidates, log_evidence = (torch.cat(parts) for parts in zip(*kept, strict=True))
    checks.finish()
    rows: list[dict[str, Any]] = []
    doubts, verdicts = [], []
    for group in tally.groups():
        chosen = group.episodes, group.queries
        fit = implied_prior(observed[chosen], candidates[chosen], log_evidence[chosen])
        if fit.explained < FITS and "query" not in group.coordinates:
            opening = f"For {label(group.coordinates)}, none" if group.coordinates else "None"
            verdicts.append(f"{opening} fits: under the nearest prior, Bayes {how_little(fit.explained)}.")
        for index, (name, (value, low, high)) in enumerate(zip(names, fit.estimates.tolist(), strict=True)):
            at = {"hypothesis": name, **group.coordinates}
            rows.append(at | {"metric": "prior", "value": value, "low": low, "high": high})
            rows.append(at | {"metric": "task_prior", "value": float(prior[index])})
            doubts += [fit.doubts[index], ""]
    weights, priors = tally.table(), tidy(rows)
    study.metrics.append(Metric("prior", bounds=SHARE))
    study.doubt(priors, doubts)
    study.notes += verdicts
    study.notes += _limits(priors[priors["metric"] == "prior"])
    if not study.grouping.by and _is_lopsided(weights, mean_posterior):
        study.note("A few queries, where the hypotheses disagree most, set the pooled weights. Read the curve instead.")
    data = {} if study.grouping.by_query else {"curve": _against_posterior(curve.table())}
    table = pd.concat([weights, priors], ignore_index=True)
    return study.result(table, _views("curve" in data), data, verdicts=verdicts)


def _limits(priors: pd.DataFrame) -> Iterator[str]:
    if priors["value"].isna().any():
        yield "Where `prior` is NaN, the evidence is so strong that no prior would change the answer."
    if (priors["low"].isna() & priors["value"].notna()).any():
        yield "Where `prior` has no interval, the fit ran to its limit: read it as 0 or 1."


def _is_lopsided(weights: pd.DataFrame, mean_posterior: Float[Tensor, " hypothesis"]) -> bool:
    fitted = weights.loc[weights["metric"] == "bayes_weight", "value"].to_numpy()
    return bool(abs(fitted - mean_posterior.numpy()).max() > 0.25)


def _normal_equations(
    candidates: Candidates, output: Float[Tensor, "episode query out"]
) -> Float[Tensor, "hypothesis episode query term"]:
    """The weights sum to 1, so regress on each hypothesis's difference from the last.

    Each hypothesis gets the equations with the list rotated to put it first, so one rule serves them all.
    """
    equations = []
    for first in range(candidates.shape[2]):
        rotated = candidates.roll(-first, 2)
        design = rotated[:, :, :-1] - rotated[:, :, -1:]
        both = torch.cat([design, (output - rotated[:, :, -1])[:, :, None]], 2)
        equations.append((design @ both.mT).flatten(2))
    return torch.stack(equations)


@cache
def _weight(name: str, n_hypotheses: int) -> Metric:
    def first_weight(totals: Float[Tensor, "*batch term"]) -> Float[Tensor, "*batch"]:
        equations = totals.unflatten(-1, (n_hypotheses - 1, n_hypotheses))
        gram = equations[..., :-1]
        # Where hypotheses agree but for rounding, any weights fit.
        determined = torch.linalg.eigvalsh(gram.detach())[..., 0] > 1e-6
        gram = gram.where(determined[..., None, None], torch.eye(n_hypotheses - 1, dtype=gram.dtype))
        return torch.linalg.solve(gram, equations[..., -1:])[..., 0, 0].where(determined, math.nan)

    return Metric(name, Smooth(first_weight))


def _against_posterior(table: pd.DataFrame) -> pd.DataFrame:
    """Each bin's weight beside Bayes's in that bin, which is its posterior, averaged as the fit averages."""
    weights, bayes = (table[table["metric"] == metric].drop(columns="bin") for metric in ("weight", "bayes_weight"))
    weights.insert(1, "posterior", bayes["value"].to_numpy())
    return weights.dropna(subset=["posterior"]).reset_index(drop=True)


def _views(with_curve: bool) -> dict[str, Chart]:
    curve = Chart(
        kind="lines",
        title="The model's weight against the posterior",
        caption="Bayes lies on the diagonal. Above it, the model favours that hypothesis more than Bayes does.",
        source="curve",
        metrics=("weight",),
        value_title="weight in the model's prediction",
        axes=("posterior",),
        axis_titles=("exact posterior probability",),
        series="hypothesis",
        diagonal=True,
    )
    dots: dict[str, Any] = {"kind": "dots", "axes": ("hypothesis",)}
    return ({"curve": curve} if with_curve else {}) | {
        "weight": Chart(
            **dots,
            title="Weight on each hypothesis",
            caption="The mix of the hypotheses' predictions that is nearest to the model's, and to Bayes's.",
            metrics=("weight", "bayes_weight"),
            value_title="weight",
        ),
        "prior": Chart(
            **dots,
            title="The prior that the model acts on",
            caption="The prior under which exact Bayes is nearest to the model, beside the task's own.",
            metrics=("prior", "task_prior"),
            value_title="prior probability",
        ),
    }
