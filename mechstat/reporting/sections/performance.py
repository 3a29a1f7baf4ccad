"""How good is the model, beside Bayes?"""

from collections.abc import Iterator

from mechstat.analysis.behaviour.evaluate import evaluate
from mechstat.core.descriptions import description_of
from mechstat.core.task import Task, has
from mechstat.reporting.sections.section import Case, Results, Section, Step, named


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "evaluate",
        "The model and each reference predictor, scored on the same fresh episodes.",
        case.call(evaluate),
        named("accuracy", "cost", "loss"),
    )


def _answer(results: Results, task: Task) -> Iterator[str]:
    yield results["evaluate"].meta["answer"]
    if has(task, "bayes") and (rule := description_of(task.bayes)):
        yield rule


SECTION = Section("performance", "How near the best possible is it?", ("evaluate",), _steps, _answer)
