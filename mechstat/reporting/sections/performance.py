"""How good is the model, beside Bayes?"""

from collections.abc import Iterator

from mechstat.analysis.behaviour.evaluate import evaluate
from mechstat.core.task import Task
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


SECTION = Section("performance", "How near the best possible is it?", ("evaluate",), _steps, _answer)
