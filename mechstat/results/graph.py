"""Draws a circuit as a layered graph, with its curve of faithfulness beside it."""

import re
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from mechstat.results import theme
from mechstat.results.text import figure_text, with_interval

ROW_HEIGHT = 105

#: For each input of a head, its name in the legend, its colour, and how far from the head's middle it enters.
_PORTS = {"q": ("query", 0, -1), "k": ("key", 1, 0), "v": ("value", 2, 1)}
BOX_HEIGHT, _WIDEST_BOX, _WIDEST_LINE = 0.12, 0.075, 7.0


class Box(NamedTuple):
    x: float
    y: int
    half_width: float


def circuit(table: pd.DataFrame) -> tuple[go.Figure, int]:
    """The figure, and the number of its rows of nodes."""
    edges, curve = (table[table["metric"] == metric] for metric in ("score", "faithfulness"))
    boxes = layout([*edges["source"], *(target.partition(".")[0] for target in edges["target"])])
    figure = make_subplots(1, 2, column_widths=[0.72, 0.28], horizontal_spacing=0.08)
    figure.add_traces(
        [*_edges(edges, boxes), *_nodes(boxes, dict(zip(edges["source"], edges["description"], strict=True)))]
    )
    n_rows = 1 + max(box.y for box in boxes.values())
    figure.update_xaxes(visible=False, range=[0, 1], col=1).update_yaxes(
        visible=False, range=[-0.3, n_rows - 0.7], col=1
    )
    figure.add_traces(list(_curve(curve)), rows=1, cols=2)
    share = min(1.0, 2.4 / n_rows)
    lowest = max(-0.5, min(0.0, curve["value"].min())) - 0.05
    figure.update_xaxes(title_text="edges kept", col=2)
    figure.update_yaxes(title_text="faithfulness", range=[lowest, 1.05], domain=[0, share], col=2)
    return figure.update_layout(meta="circuit"), n_rows


def _depth(name: str) -> tuple[float, int]:
    if place := re.fullmatch(r"L(\d+)(?:H(\d+)| MLP)", name):
        return (int(place[1]) + 0.5, 0) if place[2] is None else (int(place[1]), int(place[2]))
    return (-1 if name == "embedding" else np.inf), 0


def layout(names: list[str]) -> dict[str, Box]:
    rows: dict[float, list[str]] = {}
    for name in sorted({"embedding", "output", *names}, key=_depth):
        rows.setdefault(_depth(name)[0], []).append(name)
    boxes = {}
    for y, row in enumerate(rows.values()):
        # A lone node stands aside, so that the edges that pass its row don't run through it.
        aside = 0.27 * (-1) ** (y // 2 + y) if len(row) == 1 and 0 < y < len(rows) - 1 else 0
        for index, name in enumerate(row):
            boxes[name] = Box((index + 0.5) / len(row) + aside, y, min(_WIDEST_BOX, 0.4 / len(row)))
    return boxes


def _edges(edges: pd.DataFrame, boxes: Mapping[str, Box]) -> Iterator[go.Scatter]:
    sizes = edges["value"].abs().fillna(0)
    strengths = np.sqrt(sizes / max(sizes.max(), 1e-30))
    named = set()
    for strength, row in sorted(zip(strengths, edges.to_dict("records"), strict=True), key=lambda pair: pair[0]):
        port = row["target"].partition(".")[2]
        name, colour, offset = _PORTS.get(port, ("MLP or output", None, 0))
        x, y = edge_path(row["source"], row["target"], boxes)
        text = f"{row['source']} → {row['target']}<br>score {with_interval(row['value'], row['low'], row['high'])}"
        line = {
            "width": max(0.7, _WIDEST_LINE * strength),
            "color": theme.MUTED if colour is None else theme.colour(colour),
        }
        style: dict[str, Any] = {"mode": "lines", "line": line, "legendgroup": name, "name": name}
        yield go.Scatter(
            x=x, y=y, opacity=0.3 + 0.6 * strength, hovertext=text, hoverinfo="text", showlegend=False, **style
        )
        if name not in named:
            named.add(name)
            yield go.Scatter(
                x=[None], y=[None], legendrank=offset + 2 * (not port), **style | {"line": line | {"width": 3}}
            )


def edge_path(source: str, target: str, boxes: Mapping[str, Box]) -> tuple[np.ndarray, np.ndarray]:
    """It leaves and arrives upright, and passes each row in between beside that row's boxes."""
    owner, _, port = target.partition(".")
    start, end = boxes[source], boxes[owner]
    if port:
        end = end._replace(x=end.x + 0.6 * _PORTS[port][2] * end.half_width)
    xs = np.linspace(start.x, end.x, end.y - start.y + 1)
    for box in boxes.values():
        if start.y < box.y < end.y and abs(gap := xs[box.y - start.y] - box.x) < 1.2 * box.half_width:
            xs[box.y - start.y] = box.x + np.copysign(1.2 * box.half_width + 0.25 * abs(gap), gap)
    ys = np.arange(start.y, end.y + 1.0)
    ys[0], ys[-1] = ys[0] + BOX_HEIGHT, ys[-1] - BOX_HEIGHT
    steps = np.linspace(0, len(xs) - 1, 14 * (len(xs) - 1) + 1)
    eased = np.floor(steps) + (1 - np.cos(np.pi * (steps % 1))) / 2
    return np.interp(eased, range(len(xs)), xs).round(4), np.interp(steps, range(len(ys)), ys).round(4)


def _nodes(boxes: Mapping[str, Box], descriptions: Mapping[str, str]) -> Iterator[go.Scatter]:
    for name, (x, y, half_width) in boxes.items():
        words = [figure_text(line) for line in textwrap.wrap(descriptions.get(name, ""), 22)]
        low, high = y - BOX_HEIGHT, y + BOX_HEIGHT
        yield go.Scatter(
            x=[x - half_width, x + half_width, x + half_width, x - half_width, x - half_width],
            y=[low, low, high, high, low],
            mode="lines",
            fill="toself",
            fillcolor="white",
            line={"color": theme.MUTED, "width": 1},
            hoverinfo="skip",
            showlegend=False,
        )
        label: dict[str, Any] = {
            "mode": "text",
            "meta": name,
            "hoverinfo": "text",
            "hovertext": "<br>".join([name, *words]),
            "showlegend": False,
        }
        yield go.Scatter(x=[x], y=[y], text=[name], textfont={"color": "black"}, **label)
        if words:
            caption = "<br>".join(words[:2]) + "…" * (len(words) > 2)
            font = {"size": 10, "shadow": "auto"}
            yield go.Scatter(x=[x], y=[high + 0.02], text=[caption], textposition="top center", textfont=font, **label)


def _curve(curve: pd.DataFrame) -> Iterator[go.Scatter]:
    for rows, mode, size in ((curve, "lines+markers", 5), (curve[curve["chosen"] == 1], "markers", 12)):
        texts = [
            f"{row['edges']} edges<br>{with_interval(row['value'], row['low'], row['high'])}"
            for row in rows.to_dict("records")
        ]
        yield go.Scatter(
            x=rows["edges"].tolist(),
            y=rows["value"].tolist(),
            mode=mode,
            marker={"size": size, "color": theme.MUTED if "lines" in mode else theme.colour(3)},
            hovertext=texts,
            hoverinfo="text",
            name="this circuit",
            showlegend="lines" not in mode,
        )
