"""One analysis as the page shows it: its method, its new terms, and each figure with the numbers behind it."""

import base64
import json
import re
from dataclasses import replace
from typing import Any

import pandas as pd

from mechstat.core.task import Task
from mechstat.reporting.findings import Exhibit
from mechstat.reporting.words import Glossary
from mechstat.results.doubts import is_about_doubts, row_name
from mechstat.results.result import Result
from mechstat.results.text import to_csv

# The points of one scatter, shared among a page's models to keep it small.
_POINTS_IN_ALL = 2000


class Cards:
    """Those of one model, in the page's order. Where all the models stand side by side, there is no `label`."""

    def __init__(self, task: Task, label: str | None, n_models: int) -> None:
        self._glossary, self._label, self._n_points = Glossary(task), label, _POINTS_IN_ALL // n_models

    def card(self, name: str, exhibit: Exhibit) -> dict[str, Any]:
        result = exhibit.result
        doubtful = _doubted_in_figures(result, exhibit.views)
        return {
            "name": name,
            "method": exhibit.method,
            "n": result.meta.get("n"),
            "notes": [note for note in result.meta["notes"] if not is_about_doubts(note)],
            "doubtful": None if doubtful.empty else self.download(f"{name} doubtful", doubtful, "%.6g"),
            "doubted_names": [row_name(row) for row in doubtful.to_dict("records")],
            "terms": self._glossary.new_terms(result, exhibit.views),
            "download": self.download(name, result.table, None),
            "figures": [self._figure(name, result, view) for view in exhibit.views],
        }

    def _figure(self, name: str, result: Result, view: str) -> dict[str, Any]:
        chart = result.views[view]
        if chart.kind in ("scatter", "simplex"):
            points = result.data[chart.source]
            result = replace(result, data={chart.source: points[:: -(-len(points) // self._n_points)]})
        figure = result.plot(view)
        # The title moves out into the page, where it can wrap.
        figure.update_layout(title_text="", margin_t=26, height=figure.layout.height - 30)
        wide = chart.kind == "heatmap" and result.table[chart.axes[0]].nunique() > 12
        # A figure with no source of its own is drawn from the card's table.
        download = self.download(f"{name} {view}", result.data[chart.source], "%.6g") if chart.source else None
        return {"chart": chart, "wide": wide, "spec": json.loads(figure.to_json()), "download": download}

    def download(self, name: str, table: pd.DataFrame, float_format: str | None) -> dict[str, str]:
        if self._label is not None:
            table = table.assign(model=self._label)[["model", *(column for column in table if column != "model")]]
        contents = base64.b64encode(to_csv(table, float_format).encode(errors="replace")).decode()
        return {"name": f"{file_stem(self._label or 'all models')}-{file_stem(name)}.csv", "contents": contents}


def _doubted_in_figures(result: Result, views: list[str]) -> pd.DataFrame:
    """Only dots and lines draw intervals."""
    doubtful = result.data.get("doubtful", pd.DataFrame(columns=["metric"]))
    charts = [result.views[view] for view in views]
    drawn = [
        metric for chart in charts if chart.kind in ("dots", "lines") and not chart.source for metric in chart.metrics
    ]
    return doubtful[doubtful["metric"].isin(drawn)]


def file_stem(words: str) -> str:
    return re.sub(r"\W+", "-", words).strip("-")
