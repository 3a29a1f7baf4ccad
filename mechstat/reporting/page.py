"""Lays the findings out as HTML. Jinja escapes every value, so users' text stays text."""

import base64
import json
from collections.abc import Mapping, Sequence
from datetime import date
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from mechstat.core.task import Task
from mechstat.reporting.findings import SECTIONS, Answer, Exhibit, Findings
from mechstat.reporting.provenance import versions
from mechstat.results import theme
from mechstat.results.text import to_csv


class Chapter(NamedTuple):
    """What the page says of one model."""

    label: str
    facts: dict[str, str]
    answers: list[Answer]
    findings: Findings
    attention: dict[str, Any] | None


def render(
    chapters: Sequence[Chapter], together: Mapping[str, Exhibit], task: Task, seed: int, note: str, command: str
) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(_asset("page.html")).render(
        title=chapters[0].label if len(chapters) == 1 else f"{len(chapters)} models",
        chapters=[{**chapter._asdict(), "sections": _sections(chapter.findings)} for chapter in chapters],
        together=[_card(name, exhibit) for name, exhibit in together.items()],
        task=repr(task),
        seed=seed,
        note=note,
        command=command,
        versions=versions(),
        today=date.today().isoformat(),
        look={"template": theme.TEMPLATE.to_plotly_json(), "scale": theme.SEQUENTIAL},
        style=Markup(_asset("page.css")),
        script=Markup(_asset("page.js")),
        plotly=Markup(get_plotlyjs()),
    )


def _asset(name: str) -> str:
    return (files("mechstat.reporting") / "templates" / name).read_text("utf-8")


def _sections(findings: Findings) -> list[dict[str, Any]]:
    sections = []
    for anchor, heading, *_ in SECTIONS:
        cards = [_card(name, exhibit) for name, exhibit in findings.exhibits.items() if exhibit.section == anchor]
        if cards:
            sections.append({"anchor": anchor, "question": heading, "cards": cards})
    return sections


def _card(name: str, exhibit: Exhibit) -> dict[str, Any]:
    result, figures = exhibit.result, []
    for view in exhibit.views:
        chart, figure = result.views[view], result.plot(view)
        # The title moves out into the page, where it can wrap.
        figure.update_layout(title_text="", margin_t=26, height=figure.layout.height - 30)
        wide = chart.kind == "heatmap" and result.table[chart.axes[0]].nunique() > 12
        figures.append({"chart": chart, "wide": wide, "spec": json.loads(figure.to_json())})
    return {
        "name": name,
        "method": exhibit.method,
        "n": result.meta.get("n"),
        "notes": result.meta["notes"],
        "csv": base64.b64encode(to_csv(result.table).encode(errors="replace")).decode(),
        "figures": figures,
    }
