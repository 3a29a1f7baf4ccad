"""What the report says about one model: which analyses run, under which question, with which figures."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from mechstat.analysis.behaviour.compare import compare
from mechstat.analysis.behaviour.evaluate import evaluate
from mechstat.analysis.behaviour.occam import occam
from mechstat.analysis.causal.ablate import ablate
from mechstat.analysis.causal.direct_attribution import direct_attribution
from mechstat.analysis.causal.patch import patch
from mechstat.analysis.heads.head_scores import head_scores
from mechstat.analysis.heads.weights import ov_alignment
from mechstat.analysis.readout.lens import logit_lens
from mechstat.analysis.readout.probe import probe
from mechstat.core.errors import Unavailable
from mechstat.core.task import Task
from mechstat.reporting.history import history
from mechstat.results.result import Result
from mechstat.subject.subject import Subject

# Long sequences get fewer episodes, so that a report takes about as long on any task.
_MOST_EPISODES, _POSITIONS_IN_ALL, _FEWEST_EPISODES = 2048, 68_000, 16
_MOST_PATCHED_POSITIONS, _MOST_PROBES = 40, 3

#: Each section's question, by its anchor.
QUESTIONS = {
    "performance": "How good is it?",
    "algorithm": "Which algorithm?",
    "complexity": "Which complexity?",
    "lens": "Where is it readable?",
    "causes": "What causes it?",
    "heads": "What do the heads do?",
    "training": "How did it train?",
}


class Exhibit(NamedTuple):
    """One analysis on the page."""

    section: str
    method: str
    result: Result
    views: list[str]


@dataclass
class Findings:
    exhibits: dict[str, Exhibit] = field(default_factory=dict)
    #: For each analysis that couldn't run, why, and what would enable it.
    skipped: dict[str, str] = field(default_factory=dict)


class _Step(NamedTuple):
    name: str
    section: str
    method: str
    run: Callable[[], Result]
    views: Callable[[Result], list[str]] = lambda result: list(result.views)[:1]


def investigate(model: Subject, task: Task, n: int | None, seed: int, on_step: Callable[[str], None]) -> Findings:
    findings = Findings()
    for step in _steps(model, task, n, seed):
        on_step(step.name)
        try:
            result = step.run()
        except Unavailable as reason:
            findings.skipped[step.name] = str(reason)
        else:
            views = [view for view in dict.fromkeys(step.views(result)) if view in result.views]
            findings.exhibits[step.name] = Exhibit(step.section, step.method, result, views)
    return findings


def _steps(model: Subject, task: Task, n: int | None, seed: int) -> Iterator[_Step]:
    layout = model.layout(task.sample(1, seed))
    n = n or min(_MOST_EPISODES, _POSITIONS_IN_ALL // layout.n_positions + 1)

    def call(analysis: Callable[..., Result], share: int, *args: Any, **kwargs: Any) -> Callable[[], Result]:
        return partial(analysis, model, task, *args, n=max(_FEWEST_EPISODES, n // share), seed=seed, **kwargs)

    def named(*views: str) -> Callable[[Result], list[str]]:
        return lambda result: list(views)

    yield _Step(
        "evaluate",
        "performance",
        "The model and each reference predictor, scored on the same fresh episodes.",
        call(evaluate, 1),
        named("accuracy", "cost", "loss"),
    )
    yield _Step(
        "compare",
        "algorithm",
        "The distance from each predictor's output to the model's: KL divergence, or squared error.",
        call(compare, 1),
        lambda result: ["distance", "correlation", *_scatters(result)],
    )
    if task.form.n_queries > 1:
        yield _Step(
            "compare by query",
            "algorithm",
            "The same distance at each query, as the context grows.",
            call(_compare_by_query, 1),
        )
    yield _Step(
        "occam",
        "complexity",
        "The model's prediction, fitted as a weighted mean of the predictions under each hypothesis.",
        call(occam, 1),
        named("curve", "prior"),
    )
    yield _Step(
        "logit_lens",
        "lens",
        "The residual stream at each site, read through the model's own final norm and readout.",
        call(logit_lens, 2),
        named("correlation", "distance"),
    )
    statistics = list(task.statistics())[:_MOST_PROBES] or [""]
    yield _Step(
        "probe",
        "lens",
        "Ridge regression from the stream at the query to a statistic of the episode, on held-out episodes.",
        call(probe, 2, statistics if len(statistics) > 1 else statistics[0]),
        named("r2", "simplex"),
    )
    counterfactual = next(iter(task.counterfactuals()), "")
    yield _Step(
        "patch heads",
        "causes",
        f"One head's output at a time, taken from the episode under the counterfactual {counterfactual}.",
        call(patch, 8, counterfactual),
        named("dots", "effect"),
    )
    few = layout.n_positions <= _MOST_PATCHED_POSITIONS
    yield _Step(
        "patch layers",
        "causes",
        "The same for the stream and for what each layer writes, "
        + ("one position at a time." if few else "at the last query, which alone is scored, or before it."),
        call(
            patch,
            32 if few else 4,
            counterfactual,
            [kind for kind in ("resid_pre", "attn_out", "mlp_out") if kind in model.shape.site_kinds()],
            **({} if few else {"positions": ["context", "query"], "queries": -1}),
        ),
    )
    yield _Step(
        "ablate",
        "causes",
        "One head's output at a time, replaced by its mean over other episodes.",
        call(ablate, 8),
        named("dots"),
    )
    yield _Step(
        "direct_attribution",
        "causes",
        "The output split into what each component wrote straight into it.",
        call(direct_attribution, 8),
    )
    yield _Step(
        "ov_alignment",
        "heads",
        "From the weights alone: the label's embedding through each head's OV matrix, against the readout.",
        partial(ov_alignment, model, task, seed=seed),
        named("dots"),
    )
    yield _Step(
        "head_scores", "heads", "The share of attention that goes to each kind of target.", call(head_scores, 16)
    )
    yield _Step("history", "training", "Validation on fixed episodes during training.", partial(history, model, task))


def _scatters(comparison: Result) -> list[str]:
    """The first three predictors (the oracle, Bayes and an estimator), and the nearest estimator."""
    ranked = [name for name in comparison.data["ranking"]["estimator"] if name not in ("oracle", "bayes")]
    return [f"scatter_{name}" for name in (*comparison.table["estimator"].unique()[:3], *ranked[:1])]


def _compare_by_query(model: Subject, task: Task, n: int, seed: int) -> Result:
    """At most 32 queries and the 6 nearest predictors, which is what a figure can show."""
    queries = slice(None, None, -(-task.form.n_queries // 32))
    ranking = compare(model, task, n=min(n, 32), seed=seed).data["ranking"]
    by = [*_complexity(task, seed), "query"]
    return compare(model, task, list(ranking["estimator"][:6]), n=n, seed=seed, queries=queries, by=by)


def _complexity(task: Task, seed: int) -> list[str]:
    """The first latent, if any, that sorts the episodes into a few kinds."""
    latents = task.sample(256, seed).latents
    whole = [name for name, values in latents.items() if values.ndim == 1 and not values.is_floating_point()]
    return [name for name in whole if 2 <= len(latents[name].unique()) <= 4][:1]
