"""How does the model weigh simple against complex hypotheses, and under which prior would Bayes do so?"""

import math
from functools import cache
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from mechstat.analysis.behaviour.implied_prior import implied_prior
from mechstat.analysis.engine.grouping import By, Queries
from mechstat.analysis.engine.records import tidy
from mechstat.analysis.engine.study import Study
from mechstat.analysis.engine.tally import Tally
from mechstat.core.episodes import Episodes
from mechstat.core.errors import Unavailable, require
from mechstat.core.task import Mixture, Predictor, Task
from mechstat.results.chart import Chart
from mechstat.results.result import Result
from mechstat.stats.intervals import Smooth
from mechstat.subject.subject import Subject

Candidates = Float[Tensor, "episode query hypothesis out"]

_BINS = 10


def occam(
    model: Subject | Predictor,
    task: Task,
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
    `data["curve"]` repeats the fit within bins of the exact posterior.
    """
    study = Study("occam", model, task, n, seed, episodes, queries, by, default_n=8192)
    names, prior = _checked_mixture(task, study.example)[:2]
    if len(names) < 2:
        raise Unavailable(f"{task} has one hypothesis, so there is nothing to weigh. Pass a task that mixes several.")
    tally, curve, kept = Tally(study), Tally(study), []
    for chunk in study.chunks():
        mixture = _checked_mixture(task, chunk.episodes)
        candidates = task.output.expectation(study.select(mixture.predictions))
        observed, log_evidence = (
            task.output.expectation(study.predict(chunk.episodes)),
            study.select(mixture.log_evidence),
        )
        require(not observed.isnan().any(), "occam needs an answer to every query. Leave some out with queries=.")
        posterior = (prior.log() + log_evidence).softmax(-1)
        outputs = {"weight": observed, "bayes_weight": (posterior[..., None] * candidates).sum(2)}
        for metric, output in outputs.items():
            terms = _normal_equations(candidates, output)
            for index, name in enumerate(names):
                weight, bins = (_weight(index, len(names)), (posterior[..., index] * _BINS).long().clamp(max=_BINS - 1))
                tally.add(chunk, {"hypothesis": name}, metric, weight, terms)
                for bin_ in () if study.by_query else range(_BINS):
                    curve.add(
                        chunk, {"hypothesis": name, "bin": bin_}, metric, weight, terms * (bins == bin_)[..., None]
                    )
        kept.append((observed, candidates, log_evidence))

    rows: list[dict[str, Any]] = []
    observed, candidates, log_evidence = (torch.cat(parts) for parts in zip(*kept, strict=True))
    for group in study.groups():
        for query, chosen in study.query_groups():
            fitted = implied_prior(*(values[group.episodes, chosen] for values in (observed, candidates, log_evidence)))
            for name, (value, low, high), true in zip(names, fitted.tolist(), prior.tolist(), strict=True):
                at = {"hypothesis": name, **group.coordinates, **query}
                rows.append(at | {"metric": "prior", "value": value, "low": low, "high": high})
                rows.append(at | {"metric": "task_prior", "value": true})
    if any(math.isnan(row["value"]) for row in rows):
        study.notes.append("Where `prior` is NaN, the evidence is so strong that no prior would change the answer.")
    if any(row["metric"] == "prior" and math.isnan(row["low"]) and not math.isnan(row["value"]) for row in rows):
        study.notes.append("Where `prior` has no interval, the fit ran to its limit: read it as 0 or 1.")
    weights = tally.table()
    if not study.by and _is_lopsided(weights, (prior.log() + log_evidence).softmax(-1).mean((0, 1))):
        study.notes.append(
            "A few queries, where the hypotheses disagree most, set the pooled weights. Read the curve instead."
        )
    data = {} if study.by_query else {"curve": _against_posterior(curve.table())}
    return study.result(pd.concat([weights, tidy(rows)], ignore_index=True), _views("curve" in data), data)


def _is_lopsided(weights: pd.DataFrame, mean_posterior: Float[Tensor, " hypothesis"]) -> bool:
    fitted = weights.loc[weights["metric"] == "bayes_weight", "value"].to_numpy()
    return bool(abs(fitted - mean_posterior.numpy()).max() > 0.25)


def _checked_mixture(task: Task, episodes: Episodes) -> Mixture:
    names, *parts = task.mixture(episodes.copy())
    prior, predictions, log_evidence = (torch.as_tensor(part, dtype=torch.float64) for part in parts)
    shape = (*episodes.targets.shape, len(names))
    require(
        prior.shape == shape[2:] and predictions.shape == (*shape, task.output.width) and log_evidence.shape == shape,
        f"{type(task).__name__}.mixture must give a prior [hypothesis], predictions [episode, query, hypothesis, "
        "out] and log_evidence [episode, query, hypothesis].",
    )
    return Mixture(tuple(names), prior, predictions, log_evidence)


def _normal_equations(
    candidates: Candidates, output: Float[Tensor, "episode query out"]
) -> Float[Tensor, "episode query term"]:
    """The weights sum to 1, so regress on each hypothesis's difference from the last."""
    design = candidates[:, :, :-1] - candidates[:, :, -1:]
    both = torch.cat([design, (output - candidates[:, :, -1])[:, :, None]], 2)
    return (design @ both.mT).flatten(2)


@cache
def _weight(index: int, n_hypotheses: int) -> Smooth:
    def solve(totals: Float[Tensor, "*batch term"]) -> Float[Tensor, "*batch"]:
        equations = totals.unflatten(-1, (n_hypotheses - 1, n_hypotheses))
        gram = equations[..., :-1]
        # Where hypotheses agree but for rounding, any weights fit.
        determined = torch.linalg.eigvalsh(gram.detach())[..., 0] > 1e-6
        gram = gram.where(determined[..., None, None], torch.eye(n_hypotheses - 1, dtype=gram.dtype))
        weights = torch.linalg.solve(gram, equations[..., -1:])[..., 0]
        return (weights[..., index] if index < n_hypotheses - 1 else 1 - weights.sum(-1)).where(determined, math.nan)

    return Smooth(solve)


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
