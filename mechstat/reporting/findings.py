"""Runs the chosen sections on one model, and words their answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from mechstat.core.arguments import as_list
from mechstat.core.errors import Unavailable, choose, require
from mechstat.reporting.sections import (
    algorithm,
    causes,
    circuit,
    complexity,
    estimators,
    formulas,
    heads,
    limits,
    performance,
    program,
    readout,
    training,
)
from mechstat.reporting.sections.section import Case
from mechstat.results.doubts import marked
from mechstat.results.result import Result

#: In the page's order: the explanations, and then the evidence.
SECTIONS = [
    module.SECTION
    for module in (
        program,
        algorithm,
        formulas,
        circuit,
        limits,
        performance,
        estimators,
        complexity,
        readout,
        causes,
        heads,
        training,
    )
]
#: The viewer, which runs no analysis.
ATTENTION = "attention"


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
    #: For each section, the sentences that answer its question.
    answers: dict[str, list[str]] = field(default_factory=dict)


def chosen_sections(wanted: str | Sequence[str] | None) -> set[str]:
    """A section may also be named by an analysis that it runs."""
    anchors = {name: each.anchor for each in SECTIONS for name in (each.anchor, *each.analyses)} | {
        ATTENTION: ATTENTION
    }
    names = list(anchors) if wanted is None else as_list(wanted)
    require(names, "sections= is empty. Name at least one.")
    chosen = {anchors[choose("section", name, anchors)] for name in names}
    # Scripts ask for the heads' formulas under this name too.
    return chosen | {formulas.SECTION.anchor} if "program" in names else chosen


def investigate(case: Case, anchors: set[str], brief: bool) -> Findings:
    """If `brief`, the slow steps are left out."""
    findings, sections = Findings(), [section for section in SECTIONS if section.anchor in anchors]
    for section in sections:
        for step in section.steps(case):
            if brief and step.slow:
                findings.skipped[step.name] = (
                    f"It takes minutes on a model this large. To run it, name the section {section.anchor!r}."
                )
                continue
            try:
                result = case.results[step.name] = step.run()
            except Unavailable as reason:
                findings.skipped[step.name] = str(reason)
            else:
                views = [view for view in dict.fromkeys(step.views(result)) if view in result.views]
                findings.exhibits[step.name] = Exhibit(section.anchor, step.method, result, views)
    for section in sections:
        doubtful = _doubted_in(section.anchor, findings)
        findings.answers[section.anchor] = [marked(each, doubtful) for each in section.answer(case.results, case.task)]
    return findings


def _doubted_in(anchor: str, findings: Findings) -> pd.DataFrame | None:
    results = [exhibit.result for exhibit in findings.exhibits.values() if exhibit.section == anchor]
    doubted = [result.data["doubtful"][["value", "low", "high"]] for result in results if "doubtful" in result.data]
    return pd.concat(doubted) if doubted else None
