"""Which known algorithm gives the model's outputs?"""

import re
from collections.abc import Iterator

from mechstat.analysis.behaviour.identify import identify
from mechstat.core.descriptions import description_of
from mechstat.core.task import Task
from mechstat.reporting.sections.section import Case, Results, Section, Step
from mechstat.results.result import Result
from mechstat.results.text import listed


def _steps(case: Case) -> Iterator[Step]:
    yield Step(
        "identify",
        "Each family of algorithms is fitted to the model's output on some episodes, and scored on as many others. "
        "It explains 0 if it is no nearer than a constant, and 1 if it is the model. Each query is also asked in "
        "another episode's context, to tell learning in context from answering by heart: a ratio near 0 means by "
        "heart, and one near 1 or above means from the context. None of this looks inside the model.",
        case.call(identify, cost=4 if case.task.form.n_queries > 32 else 1),
        _views,
    )


def _views(result: Result) -> list[str]:
    """The ranking, the test where the leaders disagree, and the winner's profile along its first parameter."""
    return [
        "explained",
        "disagreement",
        *[view for view in result.views if view.startswith(f"{result.meta['best']} ")][:1],
    ]


def _answer(results: Results, task: Task) -> Iterator[str]:
    if "identify" not in results:
        return
    result = results["identify"]
    best = result.meta["best"]
    if best is None:
        yield "No known algorithm gives its output."
    else:
        share = result.value("explained", family=best)
        gives = f"gives {'over 99%' if share > 0.99 else f'{share:.0%}'} of its output"
        if tied := result.data["verdicts"]["tied"].item():
            gives += f" (as {'do' if ',' in tied else 'does'} {listed(tied.split(', '))}, on average)"
        if best == "bayes_refitted":
            yield f"Bayes, with its parameters refitted, {gives}{_as_a_clause(description_of(task.bayes))}."
        else:
            yield f"A known algorithm {gives}{_as_a_clause(result.meta['terms'].get(best) or best)}."
    yield from result.meta["verdicts"]


def _as_a_clause(sentence: str) -> str:
    """What follows a colon. Only an article loses its capital, since the first word may be a name."""
    clause = re.sub(r"^(A|An|The|Some)\b", lambda match: match[0].lower(), sentence.rstrip("."))
    return f": {clause}" if clause else ""


SECTION = Section("algorithm", "Which algorithm do its outputs match?", ("identify",), _steps, _answer, leads=True)
