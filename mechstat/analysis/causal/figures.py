"""The figures of a sweep of interventions."""

from collections.abc import Sequence
from typing import Any

from mechstat.analysis.engine.tally import Coordinates
from mechstat.results.chart import Chart

_FINEST_FIRST = ("position", "receiver", "head", "layer", "sender")
_MOST_DOTS = 48


def sweep_views(
    cells: Sequence[Coordinates], metrics: tuple[str, ...], title: str, value_title: str, caption: str
) -> dict[str, Chart]:
    """A heatmap of the first metric where there is a grid, and dots with intervals where there are few."""
    first = cells[0]
    shared: dict[str, Any] = {"title": title, "value_title": value_title, "caption": caption}
    by_position = isinstance(first.get("position"), int)
    # The two finest coordinates make the grid, and any others make panels.
    finest = [name for name in _FINEST_FIRST if name in first and (by_position or name != "position")]
    views = {}
    if len(finest) > 1:
        views["heatmap"] = Chart(kind="heatmap", axes=tuple(finest[:2]), metrics=metrics[:1], **shared)
    if len(cells) <= _MOST_DOTS or not (views and finest[0] in ("position", "receiver")):
        views["dots"] = Chart(kind="dots", axes=tuple(first), metrics=metrics, baseline=(0, 0), **shared)
    return views
