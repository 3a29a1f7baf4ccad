"""Draws a program as a flow, from its inputs at the top to its output at the bottom."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from mechstat.results import theme
from mechstat.results.text import figure_text

ROW_HEIGHT = 72

_FILLS = {"input": theme.GRID, "map": "white", "gather": "#D6E9F5"}
# Widths are in characters of a label.
_PADDING, _LANE, _GAP, _NARROWEST_FIGURE = 3.0, 0.5, 1.5, 60.0
_HALF_HEIGHT = 0.25
_SWEEPS = 4


@dataclass(eq=False)
class Stop:
    """A box or, with no row of the table, a point on the lane by which a variable passes a level."""

    level: int
    row: Mapping[Any, Any] | None = None
    #: The stops one level up that lead here, each with whether it enters a score.
    feeds: list[tuple["Stop", bool]] = field(default_factory=list)
    x: float = 0.0

    @property
    def labels(self) -> list[str]:
        if self.row is None:
            return []
        return [
            text.replace(" ", ", ") for text in (self.row.get("label", self.row["defines"]), self.row["heads"]) if text
        ]

    @property
    def width(self) -> float:
        return _LANE if self.row is None else max(map(len, self.labels)) + _PADDING


def arranged(table: pd.DataFrame) -> tuple[list[list[Stop]], float]:
    """The stops of each level, with their places, and the width of the widest level."""
    levels = _levels(table.to_dict("records"))
    return levels, max(_arrange(levels))


def diagram(table: pd.DataFrame) -> tuple[go.Figure, int]:
    """The figure, and the number of its levels."""
    levels, width = arranged(table)
    half_width = max(_NARROWEST_FIGURE, width) / 2
    stops = [stop for level in levels for stop in level]
    boxes = [trace for stop in stops if stop.row is not None for trace in _box(stop, stop.row)]
    figure = go.Figure([_edges(stops, into_scores=False), _edges(stops, into_scores=True), *boxes])
    figure.update_xaxes(visible=False, range=[-half_width, half_width])
    figure.update_yaxes(visible=False, range=[len(levels) - 0.6, -0.4])
    return figure, len(levels)


def _levels(rows: Sequence[Mapping[Any, Any]]) -> list[list[Stop]]:
    """Each box is one level below the lowest that it reads. A variable has one lane, however often it is read."""
    lanes: dict[str, list[Stop]] = {}
    stops: list[Stop] = []
    for row in rows:
        reads = [
            (lanes[name], column == "score_reads")
            for column in ("reads", "score_reads")
            for name in row[column].split()
        ]
        box = Stop(1 + max((lane[0].level for lane, _ in reads), default=-1), row)
        for lane, into_score in reads:
            while lane[-1].level < box.level - 1:
                lane.append(Stop(lane[-1].level + 1, feeds=[(lane[-1], False)]))
                stops.append(lane[-1])
            feed = (lane[box.level - 1 - lane[0].level], into_score)
            if feed not in box.feeds:
                box.feeds.append(feed)
        stops.append(box)
        lanes |= dict.fromkeys(row["defines"].split(), [box])  # noqa: RUF024 (a gather's variables share a lane)
    return [[stop for stop in stops if stop.level == level] for level in range(1 + max(stop.level for stop in stops))]


def _arrange(levels: list[list[Stop]]) -> list[float]:
    """Order each level by where its neighbours are, so that few edges cross. Returns the levels' widths."""
    above = {stop: [feed for feed, _ in stop.feeds] for level in levels for stop in level}
    below: dict[Stop, list[Stop]] = {stop: [] for stop in above}
    for stop, feeds in above.items():
        for feed in feeds:
            below[feed].append(stop)
    widths = [_place(level) for level in levels]
    for neighbours, ordered in [(below, levels[::-1]), (above, levels)] * _SWEEPS:
        for level in ordered:
            pulls = {stop: fmean(other.x for other in neighbours[stop] or [stop]) for stop in level}
            level.sort(key=pulls.__getitem__)
            _place(level)
    return widths


def _place(level: Sequence[Stop]) -> float:
    width = sum(stop.width + _GAP for stop in level)
    left = -width / 2
    for stop in level:
        stop.x = left + (stop.width + _GAP) / 2
        left += stop.width + _GAP
    return width


def _edges(stops: Sequence[Stop], into_scores: bool) -> go.Scatter:
    """Each leaves and arrives upright. A score enters its box to the right of the values."""
    xs: list[float | None] = []
    ys: list[float | None] = []
    steps = np.linspace(0, 1, 12)
    for stop in stops:
        for feed in (feed for feed, into_score in stop.feeds if into_score == into_scores):
            end = stop.x + into_scores * stop.width / 4
            xs += [*(feed.x + (end - feed.x) * (1 - np.cos(np.pi * steps)) / 2).round(3), end, None]
            ys += [
                *(feed.level + _HALF_HEIGHT + (1 - 2 * _HALF_HEIGHT) * steps).round(3),
                stop.level + _HALF_HEIGHT,
                None,
            ]
    line = {"color": theme.colour(1), "dash": "dash"} if into_scores else {"color": theme.MUTED}
    name = "into a score" if into_scores else "into a value or a map"
    return go.Scatter(x=xs, y=ys, mode="lines", line=line | {"width": 1.3}, name=name, hoverinfo="skip")


def _box(stop: Stop, row: Mapping[Any, Any]) -> Iterator[go.Scatter]:
    left, right = stop.x - stop.width / 2, stop.x + stop.width / 2
    top, bottom = stop.level - _HALF_HEIGHT, stop.level + _HALF_HEIGHT
    yield go.Scatter(
        x=[left, right, right, left, left],
        y=[top, top, bottom, bottom, top],
        mode="lines",
        fill="toself",
        fillcolor=_FILLS[row["kind"]],
        line={"color": theme.colour(0) if row["kind"] == "gather" else theme.MUTED, "width": 1},
        hoverinfo="skip",
        showlegend=False,
    )
    names, *heads = map(figure_text, stop.labels)
    details = [*textwrap.wrap(row["text"] or "an input", 70), *textwrap.wrap(row["comment"], 70)]
    yield go.Scatter(
        x=[stop.x],
        y=[stop.level],
        mode="text",
        text=["<br>".join([names, *(f"<b>{text}</b>" for text in heads)])],
        textfont={"color": theme.INK, "size": 11},
        hovertext="<br>".join(map(figure_text, details)),
        hoverinfo="text",
        meta=row["defines"],
        showlegend=False,
    )
