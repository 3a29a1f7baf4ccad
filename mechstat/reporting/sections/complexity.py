"""How does the model weigh simple hypotheses against complex ones?"""

from collections.abc import Iterator

from mechstat.analysis.behaviour.occam import occam
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step, named, rows_of
from mechstat.results.text import first_value


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "occam",
        "The model's prediction, fitted as a weighted mean of the predictions under each hypothesis.",
        case.call(occam),
        named("curve", "prior"),
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "occam" not in results:
        return
    if verdicts := results["occam"].meta["verdicts"]:
        yield from verdicts
        return
    fitted, true = (rows_of(results["occam"], metric) for metric in ("prior", "task_prior"))
    if fitted["value"].isna().any():
        return
    if fitted["low"].isna().any():
        yield f"None in between: the fit puts all its prior on {fitted['hypothesis'].iloc[fitted['value'].argmax()]}."
    else:
        yield (
            f"It is nearest to Bayes with a prior of {first_value(fitted)} on {fitted['hypothesis'].iloc[0]}, "
            f"where the task's is {true['value'].iloc[0]:.2g}."
        )


SECTION = Section("complexity", "Which prior does it act on?", ("occam",), _steps, _answer)
