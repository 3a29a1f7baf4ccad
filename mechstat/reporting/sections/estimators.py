"""Which of the task's fixed estimators do the model's outputs resemble?"""

from collections.abc import Iterator

from mechstat.analysis.behaviour.compare import compare
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, rows_of
from mechstat.results.result import Result
from mechstat.results.text import first_value
from mechstat.subject.subject import Subject


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "compare",
        "The distance from each predictor's output to the model's: KL divergence, or squared error. Nothing is fitted "
        "here, so an estimator can rank far below the fitted family of the same name.",
        case.call(compare),
        lambda result: ["distance", "correlation", *_scatters(result)],
    )
    if len(case.queries) > 1:
        yield Step(
            "compare by query", "The same distance at each query, as the context grows.", case.call(_compare_by_query)
        )


def _scatters(comparison: Result) -> list[str]:
    """The first three predictors (the oracle, Bayes and an estimator), and the nearest estimator."""
    ranked = [name for name in comparison.data["ranking"]["estimator"] if name not in ("oracle", "bayes")]
    return [f"scatter_{name}" for name in (*comparison.table["estimator"].unique()[:3], *ranked[:1])]


def _compare_by_query(model: Subject, task: Task, n: int, seed: int, queries: list[int]) -> Result:
    """At most 32 queries and the 6 nearest predictors, which is what a figure can show."""
    ranking = compare(model, task, n=min(n, 32), seed=seed, queries=queries).data["ranking"]
    queries = queries[:: -(-len(queries) // 32)]
    by = [*_complexity(task, seed), "query"]
    return compare(model, task, list(ranking["estimator"][:6]), n=n, seed=seed, queries=queries, by=by)


def _complexity(task: Task, seed: int) -> list[str]:
    """The first latent, if any, that sorts the episodes into a few kinds."""
    latents = task.sample(256, seed).latents
    whole = [name for name, values in latents.items() if values.ndim == 1 and not values.is_floating_point()]
    return [name for name in whole if 2 <= len(latents[name].unique()) <= 4][:1]


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "compare" not in results:
        return
    comparison = results["compare"]
    yield from comparison.meta["verdicts"]
    ranked = list(comparison.data["ranking"]["estimator"])
    classical = next((name for name in ranked if name not in ("oracle", "bayes")), None)
    if classical is not None and comparison.meta["fits"]:
        distance, pearson = (first_value(rows_of(comparison, m, estimator=classical)) for m in ("distance", "pearson"))
        yield f"Of the task's own estimators {classical} comes first, at distance {distance} and correlation {pearson}."


SECTION = Section("estimators", "Which fixed estimator does it resemble?", ("compare",), _steps, _answer)
