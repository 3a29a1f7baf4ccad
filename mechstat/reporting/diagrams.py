"""The geometry of a program's flow and of a circuit. The page draws them as SVG, where a whole box can be a link."""

import math
from collections.abc import Mapping
from typing import Any

from mechstat.analysis.circuits import route
from mechstat.programs.figures import flow_table
from mechstat.programs.listing import Listing
from mechstat.results import flow, graph
from mechstat.results.result import Result

# In pixels.
_CHARACTER, _FLOW_ROW, _TEXT_LINE, _NARROWEST_FLOW = 6.2, 46, 12, 360
_CIRCUIT_WIDTH, _CIRCUIT_ROW, _WIDEST_EDGE = 480, 80, 6
_MOST_EDGES, _EDGES_AT_FIRST = 300, 12
_SCORES = {
    "exact": "A score is the faithfulness that the whole model loses when that edge alone is cut.",
    "integrated": "A score is the edge's share of the faithfulness, as all edges fade in together.",
}
_SIGNS = {1: "+", -1: "\N{MINUS SIGN}", 0: "?"}


def flow_diagram(listing: Listing) -> dict[str, Any]:
    table = flow_table(listing)
    names = table["defines"].str.split()
    table["label"] = [first + " …" * bool(others) for first, *others in names]
    levels, n_characters = flow.arranged(table)
    width = max(_NARROWEST_FLOW, _CHARACTER * n_characters)
    indices = {" ".join(line.names): index for index, line in enumerate(listing.lines)}

    def place(stop: flow.Stop) -> tuple[float, float, float]:
        """Its middle, and half its height."""
        half_height = (_TEXT_LINE * len(stop.labels) + 6) / 2 if stop.row else 0
        return width / 2 + _CHARACTER * stop.x, _FLOW_ROW * (stop.level + 0.5), half_height

    boxes, edges = [], []
    for stop in (stop for level in levels for stop in level):
        x, y, half_height = place(stop)
        for feed, into_score in stop.feeds:
            start_x, start_y, start_half = place(feed)
            end_x = x + into_score * _CHARACTER * stop.width / 4
            edges.append({"path": _curve(start_x, start_y + start_half, end_x, y - half_height), "score": into_score})
        if stop.row:
            box = {"x": x, "y": y, "width": _CHARACTER * stop.width, "height": 2 * half_height}
            boxes.append(
                box | {"labels": stop.labels, "kind": stop.row["kind"], "line": indices.get(stop.row["defines"])}
            )
    return {"width": width, "height": _FLOW_ROW * len(levels), "boxes": boxes, "edges": edges}


def _curve(x0: float, y0: float, x1: float, y1: float) -> str:
    middle = (y0 + y1) / 2
    return f"M{x0:.1f} {y0:.1f}C{x0:.1f} {middle:.1f} {x1:.1f} {middle:.1f} {x1:.1f} {y1:.1f}"


def circuit_diagram(result: Result) -> dict[str, Any] | None:
    """Its edges come with the main route first, and then from the strongest."""
    circuit = route.strongest_first(result.data["circuit"].fillna({"score": 0}))
    if circuit.empty:
        return None
    main, records = route.main_route(circuit), circuit.to_dict("records")
    ordered = [*main, *(edge for edge in records if edge not in main)][:_MOST_EDGES]
    boxes = graph.layout([name for edge in ordered for name in (edge["source"], route.owner_of(edge["target"]))])
    n_rows, strongest = 1 + max(box.y for box in boxes.values()), max(abs(records[0]["score"]), 1e-30)

    def pixels(x: float, y: float) -> tuple[float, float]:
        return _CIRCUIT_WIDTH * x, _CIRCUIT_ROW * (n_rows - 0.75 - y)

    def drawn(edge: Mapping[Any, Any]) -> dict[str, Any]:
        points = (pixels(x, y) for x, y in zip(*graph.edge_path(edge["source"], edge["target"], boxes), strict=True))
        return {
            **edge,
            "owner": route.owner_of(edge["target"]),
            "port": edge["target"].partition(".")[2],
            "sign": _SIGNS[edge["sign"]],
            "is_against": edge["sign"] < 0,
            "is_main": edge in main,
            "points": " ".join(f"{x:.0f},{y:.0f}" for x, y in points),
            "width": max(0.8, _WIDEST_EDGE * math.sqrt(abs(edge["score"]) / strongest)),
        }

    nodes = []
    for name, box in boxes.items():
        x, y = pixels(box.x, box.y)
        size = {"width": 2 * _CIRCUIT_WIDTH * box.half_width, "height": 2 * _CIRCUIT_ROW * graph.BOX_HEIGHT + 4}
        nodes.append({"name": name, "key": name.replace(" ", "_"), "x": x, "y": y, **size})
    return {
        "width": _CIRCUIT_WIDTH,
        "height": _CIRCUIT_ROW * (n_rows - 0.5),
        "boxes": nodes,
        "edges": [drawn(edge) for edge in ordered],
        "n_at_first": min(len(ordered), max(len(main), _EDGES_AT_FIRST)),
        "size": len(circuit),
        "score_meaning": _SCORES[result.meta["score"]],
    }
