"""The figures of `identify`."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mechstat.analysis.behaviour.families.batch import Convex
from mechstat.analysis.behaviour.families.search import Fit, Objective
from mechstat.core.family import Family
from mechstat.results.chart import Chart

# A profile's points, as offsets from the estimate in shares of the range.
_OFFSETS = np.array([-0.3, -0.15, -0.06, -0.02, 0, 0.02, 0.06, 0.15, 0.3])

Figure = tuple[str, Chart, pd.DataFrame]


def charts(unit: str, by_site: bool) -> dict[str, Chart]:
    layout: dict[str, Any] = {"kind": "dots", "axes": ("family",)}
    if by_site:
        layout = {"kind": "lines", "axes": ("site",), "series": "family"}
    views = {
        "distance": Chart(
            **layout,
            title="Distance from each family to the model",
            caption="Each family is at its best parameters, and is scored on episodes that it wasn't fitted to.",
            metrics=("distance",),
            value_title=f"distance ({unit})",
            log=True,
        ),
        "explained": Chart(
            **layout,
            title="How much of the model's output each family explains",
            caption="0 is the best constant, and 1 is the model itself. Short of the line, a family doesn't fit. "
            "One with no dot is below 0.",
            metrics=("explained",),
            value_title="share explained",
            baseline=(0.8, 0.8),
            window=(-0.02, 1.02),
        ),
    }
    return dict(reversed(views.items())) if by_site else views


def disagreement(best: str, unit: str) -> Chart:
    return Chart(
        kind="dots",
        title=f"{best} against its rivals, where they disagree most",
        caption=f"Each pair is scored on the tenth of episodes where the two differ most. Right of 0, {best} is the "
        "nearer to the model. The test decides nothing if the bar holds 0, or if the gap is tiny.",
        source="disagreement",
        metrics=("gap",),
        value_title=f"the rival's further distance ({unit})",
        axes=("family",),
        baseline=(0, 0),
    )


def profiles(objective: Objective, fits: Sequence[Fit], unit: str) -> Iterator[Figure]:
    """The distance along each parameter, on the episodes of the fit."""
    family, best = objective.family, fits[0]
    curves: dict[str, dict[float, float]] = {}
    for axis, (name, choices) in enumerate(family.choices.items()):
        # From the furthest, so that each value ends with its nearest fit.
        curves[name] = {choices[fit.setting[axis]]: fit.distance for fit in reversed(fits)}
    for axis, (name, span) in enumerate(family.spans.items() if not isinstance(family, Convex) else ()):
        curves[name] = {}
        for place in np.unique((best.places[axis] + _OFFSETS).clip(0, 1)):
            places = np.where(np.arange(len(best.places)) == axis, place, best.places)
            curves[name][span.at(place)] = float(objective.by_episode(best.setting, places).sum())
    for name, curve in curves.items():
        view, span_or_none = f"{family.name} {name}", family.spans.get(name)
        rows = [(x, "distance", y, np.nan, np.nan) for x, y in sorted(curve.items()) if y < 1e3 * best.distance + 1e3]
        highest = max(row[2] for row in rows)
        others = "held at their estimates" if span_or_none else "fitted again at each point"
        chart = Chart(
            kind="lines",
            title=f"Distance from {family.name}, along its {name}",
            caption=f"A flat stretch is one that the model doesn't pin down. Other parameters are {others}.",
            source=view,
            metrics=("distance",),
            value_title=f"distance ({unit})",
            axes=("at",),
            axis_titles=(name,),
            # From zero, so that a flat profile looks flat.
            window=(0, 1.1 * highest) if 0 < highest < 20 * best.distance else None,
            log=not highest < 20 * best.distance,
            log_x=span_or_none.logarithmic if span_or_none else min(curve) > 0 and max(curve) > 50,
        )
        yield view, chart, pd.DataFrame(rows, columns=["at", "metric", "value", "low", "high"])


def estimates_by_group(families: Sequence[Family], table: pd.DataFrame, groups: Sequence[str]) -> Iterator[Figure]:
    """Each parameter's estimate along the first of the columns that make the groups."""
    for family in families:
        for name in family.parameters:
            rows, view = table[(table["family"] == family.name) & (table["parameter"] == name)], f"{family.name} {name}"
            chart = Chart(
                kind="lines",
                title=f"The {name} of {family.name}, by {groups[0]}",
                caption="An estimate means something only where its family fits.",
                source=view,
                metrics=("estimate",),
                value_title=name,
                axes=(groups[0],),
                log=name in family.spans and family.spans[name].logarithmic,
            )
            yield view, chart, rows.drop(columns=["family", "parameter"]).reset_index(drop=True)
