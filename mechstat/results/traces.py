"""The marks and axes of each kind of chart."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechstat.results import theme
from mechstat.results.chart import MEAN_OVER_SEEDS, Chart
from mechstat.results.text import figure_text, label, with_interval

_MAX_CELLS_WITH_TEXT = 8
# With a format, plotly writes each tick in full, at any zoom.
_LOG_AXIS = {"type": "log", "tickformat": ".3~g"}
# More would bring a tick at every digit, or labels that meet on a phone.
_LOG_TICKS = {"x": 3, "y": 4}
# A scatter opens on all but this share of its points at each end, if those would otherwise squeeze the rest.
_OUTLYING = 0.005


class Series(NamedTuple):
    name: str
    number: int
    total: int


def _names(table: pd.DataFrame, columns: tuple[str, ...]) -> list[str]:
    return [figure_text(label({str(k): v for k, v in row.items()})) for row in table[list(columns)].to_dict("records")]


def _hover(table: pd.DataFrame, columns: tuple[str, ...], series: Series) -> dict[str, Any]:
    numbers = map(with_interval, table["value"], table["low"], table["high"])
    texts = [f"{series.name} {name}<br>{n}" for name, n in zip(_names(table, columns), numbers, strict=True)]
    return {"hovertext": texts, "hoverinfo": "text"}


def _finite(values: pd.Series) -> np.ndarray:
    return values.where(np.isfinite(values)).to_numpy(float)


def _error_bars(table: pd.DataFrame, series: Series) -> dict[str, Any]:
    above, below = _finite(table["high"] - table["value"]), _finite(table["value"] - table["low"])
    return {"array": above, "arrayminus": below, "color": theme.colour(series.number), "thickness": 1.5, "width": 3}


def _seeds(table: pd.DataFrame) -> Iterator[tuple[bool, pd.DataFrame]]:
    """Each seed's own rows, then their mean or the only rows there are, marked as the main ones."""
    if "seed" not in table or not (table["seed"] == MEAN_OVER_SEEDS).any():
        yield True, table
        return
    for seed, part in table.groupby("seed", sort=False):
        yield seed == MEAN_OVER_SEEDS, part


def _style(series: Series, main: bool) -> dict[str, Any]:
    colour = theme.colour(series.number, 1 if main else 0.35)
    return {
        "name": series.name,
        "legendgroup": series.name,
        "showlegend": main,
        "marker": {"color": colour, "size": 7 if main else 5, "symbol": theme.SYMBOLS[series.number % 7]},
        "line": {"color": colour, "width": 2 if main else 1, "dash": theme.DASHES[series.number // 7 % 4]},
    }


def _dots(chart: Chart, table: pd.DataFrame, series: Series, whole: pd.DataFrame) -> list[go.Scatter]:
    rows = list(dict.fromkeys(_names(whole, chart.axes)))
    offset = 0.6 * ((series.number + 0.5) / series.total - 0.5)
    marks = []
    for main, part in _seeds(table):
        y = np.array([rows.index(name) + offset for name in _names(part, chart.axes)])
        errors = _error_bars(part, series) if main else None
        style = _style(series, main) | _hover(part, chart.axes, series)
        marks.append(go.Scatter(x=_finite(part["value"]), y=y, mode="markers", error_x=errors, **style))
    return marks


def _lines(chart: Chart, table: pd.DataFrame, series: Series, whole: pd.DataFrame) -> list[go.Scatter]:
    numeric = pd.api.types.is_numeric_dtype(table[chart.axes[0]])
    marks = []
    for main, part in _seeds(table):
        x = part[chart.axes[0]].tolist() if numeric else _names(part, chart.axes)
        style = _style(series, main) | _hover(part, chart.axes, series)
        few = len(part) <= 16
        if main and not few:
            band = {
                "mode": "lines",
                "line_width": 0,
                "hoverinfo": "skip",
                "showlegend": False,
                "legendgroup": series.name,
            }
            fill = theme.colour(series.number, 0.18)
            marks.append(go.Scatter(x=x, y=_finite(part["low"]), **band))
            marks.append(go.Scatter(x=x, y=_finite(part["high"]), fill="tonexty", fillcolor=fill, **band))
        errors = _error_bars(part, series) if main and few else None
        mode = "lines+markers" if few else "lines"
        marks.append(go.Scatter(x=x, y=_finite(part["value"]), mode=mode, error_y=errors, **style))
    return marks


def _heatmap(chart: Chart, table: pd.DataFrame, series: Series, whole: pd.DataFrame) -> list[go.Heatmap]:
    x, y = (
        table[name].tolist() if pd.api.types.is_numeric_dtype(table[name]) else list(map(figure_text, table[name]))
        for name in chart.axes
    )
    text = "%{z:.2f}" if len(set(x)) <= _MAX_CELLS_WITH_TEXT else None
    gap = 1 if len(set(x)) <= 64 else 0
    hover = _hover(table, chart.axes, series)
    z = _finite(table["value"])
    return [go.Heatmap(x=x, y=y, z=z, coloraxis="coloraxis", texttemplate=text, xgap=gap, ygap=1, **hover)]


def _scatter(chart: Chart, table: pd.DataFrame, series: Series, whole: pd.DataFrame) -> list[go.Scatter]:
    x, y = (table[name].to_numpy(np.float32) for name in chart.axes)
    marker = {"color": theme.colour(0, 0.35), "size": 4}
    marks = [go.Scatter(x=x, y=y, mode="markers", marker=marker, showlegend=False, hoverinfo="x+y")]
    if "fitted" in table:
        ends = table.iloc[[int(x.argmin()), int(x.argmax())]]
        line = {"color": theme.colour(1), "width": 2}
        marks.append(go.Scatter(x=ends[chart.axes[0]], y=ends["fitted"], mode="lines", line=line, showlegend=False))
    return marks


def simplex(chart: Chart, table: pd.DataFrame) -> go.Figure:
    """Points at their decoded probabilities, coloured by their true ones."""
    corners = np.array([[0, 0], [1, 0], [0.5, np.sqrt(0.75)]])
    palette = np.array([[0, 114, 178], [213, 94, 0], [0, 158, 115]])
    x, y = (table[list(chart.axes)].to_numpy() @ corners).T.astype(np.float32)
    mixed = (table[[f"true_{name}" for name in chart.axes]].to_numpy() @ palette).round().astype(int)
    marker = {"size": 3, "color": [f"rgb({r},{g},{b})" for r, g, b in mixed]}
    outline = go.Scatter(
        x=corners[[0, 1, 2, 0], 0],
        y=corners[[0, 1, 2, 0], 1],
        mode="lines+text",
        line={"color": theme.MUTED, "width": 1},
        text=[*map(figure_text, chart.axis_titles), ""],
        textposition=["bottom right", "bottom left", "top center", "top center"],
        cliponaxis=False,
    )
    figure = go.Figure([outline, go.Scatter(x=x, y=y, mode="markers", marker=marker)])
    figure.update_traces(hoverinfo="skip", showlegend=False)
    return figure.update_xaxes(visible=False).update_yaxes(visible=False, scaleanchor="x")


def _axis_title(chart: Chart, index: int) -> str:
    return figure_text(chart.axis_titles[index] if chart.axis_titles else chart.axes[index].replace("_", " "))


def _value_axis(figure: go.Figure, chart: Chart, table: pd.DataFrame, axis: str) -> None:
    update = figure.update_xaxes if axis == "x" else figure.update_yaxes
    update(title_text=figure_text(chart.value_title), range=chart.window)
    positive = table.loc[(table["value"] > 0) & np.isfinite(table["value"]), "value"]
    if chart.log and positive.max() > 20 * positive.min():
        update(**_LOG_AXIS, nticks=_LOG_TICKS[axis])
    if chart.baseline is not None:
        low, high = chart.baseline
        line = {"color": theme.MUTED, "width": 1 if low == high else 0}
        layer = "above" if low == high else "below"  # or a line of the grid would hide it
        mark = figure.add_vrect if axis == "x" else figure.add_hrect
        mark(low, high, line=line, fillcolor="rgba(123,135,148,0.15)", layer=layer)


def _dots_axes(figure: go.Figure, chart: Chart, table: pd.DataFrame) -> None:
    rows = list(dict.fromkeys(_names(table, chart.axes)))
    figure.update_yaxes(tickvals=list(range(len(rows))), ticktext=rows, range=[len(rows) - 0.5, -0.5])
    _value_axis(figure, chart, table, "x")


def _lines_axes(figure: go.Figure, chart: Chart, table: pd.DataFrame) -> None:
    figure.update_xaxes(title_text=_axis_title(chart, 0))
    if chart.log_x:
        figure.update_xaxes(**_LOG_AXIS, nticks=_LOG_TICKS["x"])
    _value_axis(figure, chart, table, "y")
    if chart.diagonal:
        line = {"color": theme.MUTED, "width": 1, "dash": "dot"}
        figure.add_shape(type="line", x0=0, y0=0, x1=1, y1=1, line=line, layer="below", row="all", col=1)


def _heatmap_axes(figure: go.Figure, chart: Chart, table: pd.DataFrame) -> None:
    limit = float(np.nanmax(np.abs(_finite(table["value"])), initial=1e-6))
    bar = {"title": {"text": figure_text(chart.value_title), "side": "right"}, "thickness": 10}
    figure.update_layout(coloraxis={"colorscale": theme.DIVERGING, "cmin": -limit, "cmax": limit, "colorbar": bar})
    for index, update in enumerate((figure.update_xaxes, figure.update_yaxes)):
        ticks = {"dtick": 1} if table[chart.axes[index]].nunique() <= 12 else {}
        update(title_text=_axis_title(chart, index), showgrid=False, **ticks)
    figure.update_yaxes(autorange="reversed")


def _scatter_axes(figure: go.Figure, chart: Chart, table: pd.DataFrame) -> None:
    figure.update_xaxes(title_text=_axis_title(chart, 0)).update_yaxes(title_text=_axis_title(chart, 1))
    x, y = (table[name] for name in chart.axes)
    across, upward = _window(x), _window(y)
    figure.update_xaxes(range=across).update_yaxes(range=upward)
    remarks = []
    if "fitted" in table:
        rise = table["fitted"].iloc[x.argmax()] - table["fitted"].iloc[x.argmin()]
        remarks.append(f"slope {rise / (x.max() - x.min()):z.2f}")
    if n_outside := int((~x.between(*across) | ~y.between(*upward)).sum()):
        remarks.append(f"{n_outside} of {len(table):,} points lie outside")
    place = {"x": 0.02, "y": 1, "xref": "x domain", "yref": "y domain", "xanchor": "left", "yanchor": "top"}
    figure.add_annotation(text="; ".join(remarks), showarrow=False, **place)
    if chart.diagonal:
        line = {"color": theme.MUTED, "width": 1, "dash": "dot"}
        figure.add_shape(type="line", x0=across[0], y0=across[0], x1=across[1], y1=across[1], line=line)


def _window(values: pd.Series) -> tuple[float, float]:
    low, high = values.quantile([_OUTLYING, 1 - _OUTLYING])
    if not 0 < 2 * (high - low) < values.max() - values.min():
        low, high = values.min(), values.max()
    margin = 0.06 * (high - low) or 1
    return float(low - margin), float(high + margin)


DRAW: Mapping[str, Callable[[Chart, pd.DataFrame, Series, pd.DataFrame], list[Any]]] = {
    "dots": _dots,
    "lines": _lines,
    "heatmap": _heatmap,
    "scatter": _scatter,
}
AXES = {"dots": _dots_axes, "lines": _lines_axes, "heatmap": _heatmap_axes, "scatter": _scatter_axes}
