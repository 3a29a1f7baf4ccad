"""mechstat.crossing: when does a metric pass a level?"""

import math
from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import pandas as pd

from mechstat.analysis.engine.records import tidy
from mechstat.analysis.grid.points import MOMENT
from mechstat.analysis.grid.steps import NEVER, When, between, rows_with_mean
from mechstat.core.errors import choose, require
from mechstat.results.chart import MEAN_OVER_SEEDS, Chart
from mechstat.results.result import Result


def crossing(result: Result, metric: str, level: float, *, along: str = "step") -> Result:
    """The step at which a metric passes `level` for the last time, in each run of a result of `across`.

    The column `ends` says whether it then stays "above" or "below". The step lies on the line between two
    snapshots, which are its interval, and is NaN where the metric never crosses. Rows whose `seed` is "mean" have
    Student's t interval over seeds, widened to the snapshots, and are NaN unless every seed crosses that way.
    The result's notes are kept.

    Args:
        along: Another column of numbers to follow in the place of `step`, such as a key of the grid.
    """
    require(isinstance(result, Result) and "seed" in result.table, "crossing takes a result of mechstat.across.")
    require(isinstance(level, Real) and math.isfinite(level), f"level must be a finite number, not {level!r}.")
    require(along != "step" or "step" in result.table, "This result has no steps. Call across with snapshots=True.")
    table, along = result.table, choose("coordinate", along, result.coordinates)
    require(pd.api.types.is_numeric_dtype(table[along]), f"The values of {along} are not all numbers.")
    chosen = table["metric"] == choose("metric", metric, table["metric"].unique())
    table = table[chosen & (table["seed"] != MEAN_OVER_SEEDS)]
    moving = {along, "episodes_seen", *(MOMENT if along in MOMENT else ())}
    keys = [name for name in result.coordinates if name not in (*moving, "seed")]
    found = tidy([row for cell, rows in _cells(table, keys) for row in _rows(cell, rows, float(level), along)])

    # Whatever qualifies the curves also qualifies the place where they cross.
    notes = list(result.meta.get("notes", []))
    if found["value"].isna().any():
        notes.append(f"Where {along} is NaN, {metric} doesn't cross {level:g}, or not on every seed.")
    data = {"doubtful": result.data["doubtful"]} if "doubtful" in result.data else {}
    if data:
        notes.append("Some intervals of the result that this rests on are in doubt. data['doubtful'] lists them.")
    meta: dict[str, Any] = {key: result.meta[key] for key in ("model", "task", "n", "seeds") if key in result.meta}
    meta |= {"analysis": "crossing", "metric": metric, "level": float(level), "along": along}
    chart = Chart(
        kind="dots",
        title=f"Where {metric} crosses {level:g}",
        metrics=(along,),
        value_title=along,
        axes=(*keys, "ends"),
    )
    return Result(found, meta | {"notes": notes}, {"crossing": chart}, data)


def _cells(table: pd.DataFrame, keys: list[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    for _, rows in table.groupby([*keys, "metric"], sort=False, dropna=False):
        first = rows.to_dict("records")[0]
        yield {key: first[key] for key in keys if not pd.isna(first[key])}, rows


def _rows(cell: dict[str, Any], rows: pd.DataFrame, level: float, along: str) -> Iterator[dict[str, Any]]:
    found: dict[str, dict[str, When]] = defaultdict(dict)
    for seed, curve in rows.dropna(subset=["value", along]).sort_values(along).groupby("seed"):
        places, margins = curve[along].tolist(), (curve["value"] - level).tolist()
        ends_above = margins[-1] > 0
        last = max((index for index, margin in enumerate(margins) if (margin > 0) != ends_above), default=None)
        when = NEVER if last is None else between(*places[last : last + 2], *margins[last : last + 2])
        found["above" if ends_above else "below"][str(seed)] = when
    for ends, by_seed in found.items():
        yield from (cell | {"ends": ends} | row for row in rows_with_mean(by_seed, list(rows["seed"].unique()), along))
