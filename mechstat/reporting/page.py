"""Lays the findings out as HTML. Jinja escapes every value, so users' text stays text."""

from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from mechstat.core.task import Task
from mechstat.reporting.cards import Cards, file_stem
from mechstat.reporting.diagrams import circuit_diagram
from mechstat.reporting.example import Example
from mechstat.reporting.findings import SECTIONS, Exhibit, Findings
from mechstat.reporting.headline import numbers
from mechstat.reporting.inspector import heads_of
from mechstat.reporting.listing import program_view
from mechstat.reporting.provenance import versions
from mechstat.reporting.sections.program import has_program
from mechstat.reporting.sections.section import Case
from mechstat.reporting.words import task_in_words, yardsticks
from mechstat.results import theme

_SCRIPTS = ("figures.js", "patterns.js", "choices.js", "page.js")


class Chapter(NamedTuple):
    """What the page says of one model."""

    label: str
    case: Case
    facts: dict[str, str]
    findings: Findings
    attention: dict[str, Any] | None


class Heading(NamedTuple):
    """What holds for the whole page."""

    task: Task
    seed: int
    #: Which queries count, in words, unless all do.
    queries: str
    note: str
    command: str


def render(chapters: Sequence[Chapter], together: Mapping[str, Exhibit], heading: Heading) -> str:
    loader = PackageLoader("mechstat.reporting")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    task, side_by_side = heading.task, Cards(heading.task, None, len(chapters))
    return environment.get_template("page.html").render(
        **heading._asdict() | {"task": repr(task)},
        title=chapters[0].label if len(chapters) == 1 else f"{len(chapters)} models",
        task_in_words=task_in_words(task),
        yardsticks=yardsticks(task),
        unit=task.output.unit,
        chapters=[_chapter(chapter, Cards(task, chapter.label, len(chapters))) for chapter in chapters],
        together=[side_by_side.card(name, exhibit) for name, exhibit in together.items()],
        versions=versions(),
        today=date.today().isoformat(),
        look={"template": theme.TEMPLATE.to_plotly_json(), "scale": theme.SEQUENTIAL, "signed": theme.DIVERGING},
        style=Markup(_asset("page.css")),
        script=Markup("\n".join(map(_asset, _SCRIPTS))),
        plotly=Markup(get_plotlyjs()),
    )


def _asset(name: str) -> str:
    return (files("mechstat.reporting") / "templates" / name).read_text("utf-8")


def _chapter(chapter: Chapter, cards: Cards) -> dict[str, Any]:
    exhibits, sections = chapter.findings.exhibits, []
    for section in SECTIONS:
        if own := [cards.card(name, each) for name, each in exhibits.items() if each.section == section.anchor]:
            sections.append({**section._asdict(), "answer": chapter.findings.answers[section.anchor], "cards": own})
    parts = {"sections": sections, "stem": file_stem(chapter.label), **_inspectors(chapter.case, cards)}
    results, task = chapter.case.results, chapter.case.task
    return chapter._asdict() | parts | {"numbers": numbers(results, task), "has_program": has_program(results)}


def _inspectors(case: Case, cards: Cards) -> dict[str, Any]:
    """The parts in which a reader chooses a line, a head or a node."""
    parts: dict[str, Any] = dict.fromkeys(("program", "formulas", "circuit"))
    results, example = case.results, cache(partial(Example, case))
    if "decompile" in results:
        parts["program"] = program_view(results["decompile"], example())
    if "explain" in results:
        parts["formulas"] = {"heads": heads_of(results["explain"], example()), "mlps": results["explain"].meta["mlps"]}
    if "find_circuit" in results and (diagram := circuit_diagram(results["find_circuit"])):
        download = cards.download("circuit edges", results["find_circuit"].data["circuit"], "%.6g")
        parts["circuit"] = diagram | {"download": download}
    return parts
