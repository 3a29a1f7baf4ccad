"""A result for a paper: a figure at a column's width and under the author's names, or a LaTeX table."""

import re
from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import pandas as pd
import plotly.graph_objects as go

from mechstat.core.errors import MechstatError, require, unknown
from mechstat.results.latex import measure_cell, number_cell, text_cell
from mechstat.results.text import MEASURE_COLUMNS, figure_text, label

#: What to call each name that a figure or a table shows.
Labels = Mapping[str, str]

_PIXELS_PER_INCH, _PIXELS_PER_POINT, _DOTS_PER_INCH = 96, 4 / 3, 300
_TYPE_SIZE, _SCREEN_WIDTH = 8 * _PIXELS_PER_POINT, 760
# Narrower than this, a circuit has no room for its curve.
_ROOM_FOR_TWO = 5.0
_WITHOUT_KALEIDO = "An export to .html needs no kaleido."


class _Cells(NamedTuple):
    #: The names of the columns of words, and of those of numbers, which follow them.
    worded: list[str]
    numeric: list[str]
    rows: list[tuple[tuple[str, ...], list[str]]]


def sized(figure: go.Figure, inches: float) -> go.Figure:
    """With 8-point type, and without the title, for which a paper has its caption."""
    require(isinstance(inches, int | float) and 2 <= inches <= 20, f"width={inches!r} must be in inches, from 2 to 20.")
    font = {"size": _TYPE_SIZE}
    height = (figure.layout.height - 45) * min(1, 0.45 + inches / 13)
    figure.update_layout(width=inches * _PIXELS_PER_INCH, height=height, font=font, title_text="")
    # The bottom margin grows for ticks and a legend by itself, but not enough for the axis's title.
    figure.update_layout(margin={"t": 18, "l": 4, "r": 8, "b": 48}, legend={"font": font, "tracegroupgap": 0})
    figure.update_annotations(font=font).update_xaxes(title_font=font).update_yaxes(title_font=font)
    if figure.layout.meta == "circuit" and inches < _ROOM_FOR_TWO:
        figure.data = [trace for trace in figure.data if trace.xaxis != "x2"]
        figure.update_layout(xaxis_domain=[0, 1], xaxis2_visible=False, yaxis2_visible=False)
    return figure


def image(figure: go.Figure, file_type: str) -> bytes:
    require(find_spec("kaleido"), f"Writing {file_type.upper()} needs kaleido. Install mechstat's `export` extra.")
    import kaleido

    scale = 2 if figure.layout.width is None else _DOTS_PER_INCH / _PIXELS_PER_INCH
    size = {"width": figure.layout.width or _SCREEN_WIDTH, "height": figure.layout.height}
    options = {"format": file_type, "scale": scale if file_type == "png" else 1, **size}
    try:
        # MathJax would be fetched from the network, and no label is LaTeX.
        return bytes(kaleido.calc_fig_sync(figure.to_dict(), opts=options, kopts={"mathjax": False}))
    except TimeoutError as error:
        raise MechstatError(f"kaleido ran out of time while drawing the figure. {_WITHOUT_KALEIDO}") from error
    except Exception as error:  # its errors, and those of its browser, share no other base
        cause = f"{type(error).__name__}: {error}".rstrip(". :")
        raise MechstatError(
            f"kaleido, which needs Chrome or Chromium, couldn't draw the figure: {cause}. {_WITHOUT_KALEIDO}"
        ) from error


def renamed_figure(figure: go.Figure, labels: Labels) -> go.Figure:
    rename, check = _renamer(labels, figure_text)
    for trace in figure.data:
        for field in (field for field in ("name", "x", "y", "text") if field in trace):
            trace[field] = rename(trace[field])
    for axis in (*figure.select_xaxes(), *figure.select_yaxes()):
        axis.update(ticktext=rename(axis.ticktext), title_text=rename(axis.title.text))
    for titled in (figure.layout.title, figure.layout.coloraxis.colorbar.title, *figure.layout.annotations):
        titled.text = rename(titled.text)
    check()
    return figure


def renamed_table(table: pd.DataFrame, labels: Labels) -> pd.DataFrame:
    rename, check = _renamer(labels, str)
    worded = {name: table[name].map(rename) for name in table.columns if not pd.api.types.is_numeric_dtype(table[name])}
    renamed = table.assign(**worded).rename(columns=rename)
    check()
    return renamed


def latex(table: pd.DataFrame, labels: Labels) -> str:
    """It needs the booktabs package. A table that isn't of measures, such as a scatter's points, keeps its rows."""
    coordinates = [name for name in table.columns if name not in MEASURE_COLUMNS]
    is_of_measures = set(MEASURE_COLUMNS) <= set(table.columns) and not table.duplicated([*coordinates, "metric"]).any()
    worded, numeric, rows = _by_metric(table, coordinates) if is_of_measures else _as_it_stands(table)
    rename, check = _renamer(labels, str)

    def line(words: Sequence[str], numbers: Sequence[str]) -> str:
        return " & ".join([*(text_cell(rename(word)) for word in words), *numbers]) + r" \\"

    header, body = line([*worded, *numeric], []), [line(*row) for row in rows]
    check()
    begin = rf"\begin{{tabular}}{{{'l' * len(worded)}{'r' * len(numeric)}}}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def _by_metric(table: pd.DataFrame, coordinates: list[str]) -> _Cells:
    """A row for each combination of coordinates, and a column for each metric."""
    rows: dict[tuple[str, ...], dict[str, str]] = {}
    for row in table.to_dict("records"):
        cell = measure_cell(row["value"], row["low"], row["high"])
        rows.setdefault(_words(row, coordinates), {})[row["metric"]] = cell
    metrics = list(table["metric"].unique())
    return _Cells(coordinates, metrics, [(place, [own.get(m, "") for m in metrics]) for place, own in rows.items()])


def _as_it_stands(table: pd.DataFrame) -> _Cells:
    numeric = [name for name in table.columns if pd.api.types.is_numeric_dtype(table[name])]
    worded = [name for name in table.columns if name not in numeric]
    rows = [(_words(row, worded), [number_cell(row[name]) for name in numeric]) for row in table.to_dict("records")]
    return _Cells(worded, numeric, rows)


def _words(row: Mapping[Any, Any], columns: Sequence[str]) -> tuple[str, ...]:
    return tuple("" if pd.isna(row[name]) else str(row[name]) for name in columns)


def _renamer(labels: Labels, escape: Callable[[str], str]) -> tuple[Callable[[Any], Any], Callable[[], None]]:
    """A function that renames a text or a tuple of them, and one that then refuses any label that matched nothing."""
    require(isinstance(labels, Mapping), "labels= takes a dict from each name to what it should be called.")
    # A site may be named as its table has it or as a figure shortens it.
    keys = {escape(spelling): key for key in labels for spelling in (str(key), label({"name": str(key)}))}
    seen: set[str] = set()

    def rename(text: Any) -> Any:
        if isinstance(text, tuple):
            return tuple(map(rename, text))
        if not isinstance(text, str):
            return text
        parts = [text] if text in keys else re.split(r"(, | (?=\(skips))", text)
        seen.update(parts)
        return "".join(escape(str(labels[keys[part]])) if part in keys else part for part in parts)

    def check() -> None:
        for key in labels.keys() - {keys[text] for text in seen & keys.keys()}:
            raise unknown("label to rename", key, sorted(text for text in seen if text.strip(", ")))

    return rename, check
