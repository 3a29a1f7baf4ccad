"""Runs every section on one model, and words the answers at the top of its page."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from mechstat.core.errors import Unavailable
from mechstat.core.task import Task
from mechstat.reporting.sections import algorithm, causes, complexity, heads, performance, readout, training
from mechstat.reporting.sections.section import Case
from mechstat.results.result import Result

#: In the page's order.
SECTIONS = [module.SECTION for module in (performance, algorithm, complexity, readout, causes, heads, training)]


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


class Answer(NamedTuple):
    section: str
    question: str
    text: str


def investigate(case: Case, on_step: Callable[[str], None]) -> Findings:
    findings = Findings()
    for section in SECTIONS:
        for step in section.steps(case):
            on_step(step.name)
            try:
                result = step.run()
            except Unavailable as reason:
                findings.skipped[step.name] = str(reason)
            else:
                views = [view for view in dict.fromkeys(step.views(result)) if view in result.views]
                findings.exhibits[step.name] = Exhibit(section.anchor, step.method, result, views)
    return findings


def answers(findings: Findings, task: Task) -> list[Answer]:
    results = {name: exhibit.result for name, exhibit in findings.exhibits.items()}
    found = [Answer(each.anchor, each.question, " ".join(each.answer(results, task))) for each in SECTIONS]
    return [answer for answer in found if answer.text]
