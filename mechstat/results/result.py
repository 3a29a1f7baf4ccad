"""What every analysis returns."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from mechstat.core.errors import MechstatError, choose, require
from mechstat.core.files import StrPath, check_format, check_writable, read_bytes, write_atomically
from mechstat.results import paper, plots, storage
from mechstat.results.chart import Chart
from mechstat.results.display import display
from mechstat.results.text import MEASURE_COLUMNS, to_csv

FORMAT = 1
_EXPORTS = (".csv", ".tex", ".html", ".pdf", ".svg", ".png")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    #: Coordinate columns, then `metric`, `value`, and `low` and `high` for a 95% interval.
    table: pd.DataFrame
    #: How the result was made. `meta["notes"]` holds what a reader should know, in sentences. A printed result
    #: opens with `meta["answer"]` or `meta["verdicts"]`. A `meta["summary"]` takes the place of those and of the table.
    meta: dict[str, Any]
    #: The figures that `plot` can draw, by name. The first is the default.
    views: Mapping[str, Chart] = field(default_factory=dict)
    #: Further tables, such as the points of a scatter.
    data: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    #: What the analysis fitted, ready for other episodes. None if it fitted nothing, and in a saved or pickled copy.
    fitted: Any = None

    def __getstate__(self) -> dict[str, Any]:
        # What was fitted holds the live model, which may not survive pickling.
        return vars(self) | {"fitted": None}

    @property
    def coordinates(self) -> list[str]:
        """The columns of `table` that say what a row is about."""
        return [name for name in self.table.columns if name not in MEASURE_COLUMNS]

    def value(self, metric: str, **coordinates: Any) -> float:
        """One number, as in `result.value("accuracy", predictor="model")`."""
        rows = self.table[self.table["metric"] == choose("metric", metric, self.table["metric"].unique())]
        for name, wanted in coordinates.items():
            column = rows[choose("coordinate", name, self.coordinates)]
            # Seeds share a column with "mean", so they are text.
            rows = rows[column == (wanted if pd.api.types.is_numeric_dtype(column) else str(wanted))]
        varying = [name for name in self.coordinates if rows[name].nunique() > 1]
        require(len(rows), f"No row has {metric} at {coordinates}. See .table for those there are.")
        require(len(rows) == 1, f"{len(rows)} rows match. Also give {', '.join(varying)}.")
        return float(rows["value"].iloc[0])

    def plot(self, view: str | None = None) -> go.Figure:
        return plots.draw(*self._view(view))

    def _view(self, name: str | None) -> tuple[Chart, pd.DataFrame]:
        require(self.views, "This result has no figure.")
        chart = self.views[next(iter(self.views)) if name is None else choose("view", name, self.views)]
        return chart, self.data[chart.source] if chart.source else self.table

    def _rows_of(self, view: str | None) -> pd.DataFrame:
        """Those that the view draws, with any count of what they leave out. With no view, the whole table."""
        if view is None:
            return self.table
        chart, table = self._view(view)
        if not chart.metrics or "metric" not in table:
            return table
        return table[table["metric"].isin([*chart.metrics, "left_out"])]

    def save(self, path: StrPath) -> Path:
        """Write everything but `fitted`, as versioned JSON that `Result.load` opens."""
        path = check_writable(path)
        require(
            path.suffix.lower() not in _EXPORTS,
            f"save writes JSON. For a {path.suffix} file, use export.",
        )
        contents = {
            "format": FORMAT,
            "meta": self.meta,
            "table": storage.pack(self.table),
            "views": {name: chart.model_dump(mode="json") for name, chart in self.views.items()},
            "data": {name: storage.pack(table) for name, table in self.data.items()},
        }
        write_atomically(path, json.dumps(contents).encode())
        return path

    @classmethod
    def load(cls, path: StrPath) -> "Result":
        path = Path(path).expanduser()
        try:
            contents = json.loads(read_bytes(path))
            check_format(f"The result {path}", contents["format"], FORMAT)
            return cls(
                storage.unpack(contents["table"]),
                contents["meta"],
                {name: Chart.parse(chart, f"A view in {path}") for name, chart in contents["views"].items()},
                {name: storage.unpack(table) for name, table in contents["data"].items()},
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise MechstatError(f"{path} is damaged, or is not a saved mechstat result: {error!r}.") from error

    def export(
        self, path: StrPath, view: str | None = None, *, width: float | None = None, labels: paper.Labels | None = None
    ) -> Path:
        """Write the table as .csv or .tex, or a figure as .html or, with the `export` extra, .pdf, .svg or .png.

        Args:
            view: Which figure. As a table, it is the rows that the figure draws.
            width: Of a figure for a paper, in inches. It gets 8-point type and no title.
            labels: What to call any name that the figure or the table shows, as in {"lda": "LDA"}.
        """
        suffix = choose("file type", Path(path).suffix, _EXPORTS)
        path, labels = check_writable(path), {} if labels is None else labels
        require(width is None or suffix not in (".csv", ".tex"), "A table has no width. Leave out width=.")
        if suffix == ".csv":
            table = self._rows_of(view)
            contents = to_csv(paper.renamed_table(table, labels) if labels else table).encode()
        elif suffix == ".tex":
            contents = paper.latex(self._rows_of(view), labels).encode()
        else:
            figure = paper.renamed_figure(self.plot(view), labels) if labels else self.plot(view)
            figure = figure if width is None else paper.sized(figure, width)
            contents = _page(figure) if suffix == ".html" else paper.image(figure, suffix[1:])
        write_atomically(path, contents)
        return path

    def __repr__(self) -> str:
        return display(self.table, self.meta, self.data.get("doubtful")).as_text()

    def _repr_html_(self) -> str:
        return display(self.table, self.meta, self.data.get("doubtful")).as_html()


def _page(figure: go.Figure) -> bytes:
    return str(figure.to_html(include_plotlyjs=True, config={"displaylogo": False})).encode()
